"""Differential attention, checked from its definition: one softmax less λ times another."""

import attncheck
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa


def definition(q, k, v, lam):
    future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    first, second = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(future, -torch.inf).softmax(-1)
    return (first - lam * second) @ v


def inputs(seed):
    q, k = torch.randn(2, 2, 1, 4, 50 + seed % 50, 32).bfloat16()
    return {"q": q, "k": k, "v": torch.randn(*q.shape[1:-1], 64).bfloat16(), "lam": 0.8}


def kernel(q, k, v, lam):
    first, second = (sdpa(q[i], k[i], v, is_causal=True).float() for i in (0, 1))
    return (first - lam * second).to(v.dtype)


def test_it_passes_and_a_lambda_that_is_2_percent_off_fails():
    case = {"reference": definition, "inputs": inputs, "cases": 10}
    assert attncheck.check(kernel, **case).passed
    report = attncheck.check(lambda q, k, v, lam: kernel(q, k, v, 1.02 * lam), **case)
    assert report.verdict == "fail"
