"""Log-linear attention, checked from its definition: a key's level in a Fenwick tree weighs it."""

import attncheck
import torch


def definition(q, k, v, lam):
    t = torch.arange(q.shape[-2])
    level = ((t[:, None] ^ t)[..., None] >= 2 ** torch.arange(lam.shape[-1])).sum(-1)
    return (q @ k.mT * lam[..., t[:, None], level]).tril() @ v


def inputs(seed):
    return {name: torch.randn(2, 64, 16) for name in "qkv"} | {"lam": torch.rand(2, 64, 7)}


def kernel(q, k, v, lam):
    out = lam[..., :1] * (q * k).sum(-1, keepdim=True) * v
    for n in range(lam.shape[-1] - 1):  # each odd block of 2^n tokens reads the one before it
        Q, K, V, L, Y = (x.unflatten(-2, (-1, 2, 2**n)).unbind(-3) for x in (q, k, v, lam, out))
        Y[1].add_(L[1][..., n + 1, None] * (Q[1] @ (K[0].mT @ V[0])))
    return out


def test_it_passes_and_a_missing_top_level_fails():
    case = {"reference": definition, "inputs": inputs, "cases": 10}
    assert attncheck.check(kernel, **case).passed
    report = attncheck.check(lambda q, k, v, lam: kernel(q, k, v, lam[..., :-1]), **case)
    assert report.verdict == "fail"
