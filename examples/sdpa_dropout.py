"""PyTorch's scaled_dot_product_attention with dropout, forward and backward.

python sdpa_dropout.py
"""

import sys

import attncheck
import torch
from torch import Tensor


def sdpa(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, dropout_p: float, dropout_seed: int
) -> Tensor:
    # One seed has to give one pattern, which the gate reads out over several calls.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(dropout_seed)
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, dropout_p=dropout_p, is_causal=causal, scale=scale, enable_gqa=True
        )


def check(dtype: str = "bf16", cases: int = 200) -> attncheck.Report:
    return attncheck.check(
        sdpa,
        variant="softmax",
        dtype=dtype,
        params={"align": "top_left"},
        gradients=True,
        cases=cases,
    )


if __name__ == "__main__":
    print(report := check())
    sys.exit(0 if report.passed else 1)
