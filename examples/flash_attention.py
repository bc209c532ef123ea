"""FlashAttention 2. It needs an NVIDIA GPU, and has NOT BEEN RUN on one.

python flash_attention.py
"""

import sys

import attncheck
from flash_attn import flash_attn_func
from torch import Tensor


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    alibi_slopes: Tensor | None,
    causal: bool,
    scale: float,
    softcap: float,
    window_left: int | None,
    window_right: int | None,
) -> Tensor:
    return flash_attn_func(
        q,
        k,
        v,
        softmax_scale=scale,
        causal=causal,
        window_size=tuple(-1 if side is None else side for side in (window_left, window_right)),
        softcap=softcap,
        alibi_slopes=alibi_slopes,
    )


def check(device: str = "cuda", cases: int | None = None) -> attncheck.Report:
    return attncheck.check(
        flash_attention,
        variant="softmax",
        dtype=["f16", "bf16"],
        params={"align": "bottom_right"},
        dims={"D": "1..256", "Dv": "D", "B": "1n", "Lq": "1n", "Lk": "1n"},
        layout="bshd",
        device=device,
        cases=cases,
    )


if __name__ == "__main__":
    print(report := check())
    sys.exit(0 if report.passed else 1)
