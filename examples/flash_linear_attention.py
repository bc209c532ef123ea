"""Two kernels of flash-linear-attention. They need a GPU, and have NOT BEEN RUN on one.

python flash_linear_attention.py
"""

import sys
from typing import Any

import attncheck
import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.linear_attn import chunk_linear_attn
from torch import Tensor


def linear(
    q: Tensor, k: Tensor, v: Tensor, state_s: Tensor | None, scale: float
) -> dict[str, Tensor]:
    out, final_s = chunk_linear_attn(
        q, k, v, scale=scale, initial_state=state_s, output_final_state=True, normalize=False
    )
    return {"out": out, "final_s": final_s}


def gated_delta(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None,
    beta: Tensor | None,
    state_s: Tensor | None,
    scale: float,
) -> dict[str, Tensor]:
    if beta is None:
        raise attncheck.Unsupported("it needs a beta")
    if log_decay is None:
        log_decay = torch.zeros_like(beta)
    out, final_s = chunk_gated_delta_rule(
        q, k, v, g=log_decay, beta=beta, scale=scale, initial_state=state_s, output_final_state=True
    )
    return {"out": out, "final_s": final_s}


def check_linear(**options: Any) -> attncheck.Report:
    return attncheck.check(
        linear,
        variant="linear",
        params={"feature_map": "identity", "normalize": "none"},
        dims={"B": "1n", "L": "1n"},
        layout="bshd",
        **options,
    )


def check_gated_delta(**options: Any) -> attncheck.Report:
    return attncheck.check(
        gated_delta,
        variant="gated_delta",
        dims={"B": "1n", "L": "1n", "Hq": "H"},
        without="channel-decay",
        layout="bshd",
        **options,
    )


if __name__ == "__main__":
    reports = [check(dtype="bf16", device="cuda") for check in (check_linear, check_gated_delta)]
    print(*reports, sep="\n\n")
    sys.exit(0 if all(reports) else 1)
