"""The two PyTorch forms of Qwen3-Next's gated delta rule in transformers.

python transformers_gated_delta.py
"""

import inspect
import sys
from typing import Any

import attncheck
from torch import Tensor
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

# Where flash-linear-attention is installed, the wrappers call its GPU kernels instead.
CHUNKED = inspect.unwrap(qwen.torch_chunk_gated_delta_rule)
RECURRENT = inspect.unwrap(qwen.torch_recurrent_gated_delta_rule)


def check(rule: Any, **options: Any) -> attncheck.Report:
    def gated_delta(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        state_s: Tensor | None,
        qk_norm: bool,
    ) -> dict[str, Tensor]:
        out, final_s = rule(
            *(q, k, v, log_decay, beta),
            initial_state=state_s,
            output_final_state=True,
            use_qk_l2norm_in_kernel=qk_norm,
        )
        return {"out": out, "final_s": final_s}

    return attncheck.check(
        gated_delta,
        variant="gated_delta",
        always=["qk_norm", "value_heads", "wide_beta", "log_decay"],
        without=["channel-decay"],
        dims={"B": "1n", "L": "1n", "Hq": "H"},
        layout="bshd",
        **options,
    )


if __name__ == "__main__":
    reports = [check(rule, dtype="bf16") for rule in (CHUNKED, RECURRENT)]
    print(*reports, sep="\n\n")
    sys.exit(0 if all(reports) else 1)
