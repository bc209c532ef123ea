"""FlashAttention 2. It needs an NVIDIA GPU, and has NOT BEEN RUN on one.

python flash_attention.py
"""

import math
import sys

import attncheck
from flash_attn import flash_attn_func
from torch import Tensor


def right_window_in_effect(left: int | None, right: int | None, keys: int) -> float:
    """FlashAttention 2 drops a side of `keys` or more, and sets a missing one beside another to
    `keys`. That shows only with more queries than keys."""
    if right is not None and right < keys:
        return right
    return keys if left is not None and left < keys else math.inf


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
    queries, keys = q.shape[1], k.shape[1]
    wanted = math.inf if window_right is None else window_right
    used = right_window_in_effect(window_left, window_right, keys)
    # A window of queries - 1 shows every key even to the first query.
    if not causal and min(used, queries - 1) != min(wanted, queries - 1):
        raise attncheck.Unsupported("it clamps the right window to the number of keys")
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
