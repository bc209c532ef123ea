"""Attention with dropout or sigmoid weights, in NumPy. FAULT names a fault to plant."""

import os
from typing import Any

import numpy as np

FAULT = os.environ.get("FAULT")


def _scores_and_values(q: Any, k: Any, v: Any) -> tuple[Any, Any]:
    k, v = (x.astype(np.float64).repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]), v


def _softmax(scores: Any) -> Any:
    terms = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    return terms / terms.sum(-1, keepdims=True)


def given(q: Any, k: Any, v: Any, dropout_p: float, keep: Any) -> Any:
    scores, v = _scores_and_values(q, k, v)
    weights = _softmax(scores) * (1 if keep is None else keep)
    gain = 1 if FAULT == "no gain" else 1 / (1 - dropout_p)
    return (gain * weights @ v).astype(q.dtype)


def seeded(q: Any, k: Any, v: Any, dropout_p: float, dropout_seed: int) -> Any:
    generator = np.random.default_rng(None if FAULT == "unseeded" else dropout_seed)
    heads = 1 if FAULT == "one head" else q.shape[1]
    draws = generator.random((len(q), heads, q.shape[2], k.shape[2]))
    return given(q, k, v, dropout_p, draws >= dropout_p)


def older(q: Any, k: Any, v: Any, dropout_p: float = 0.0) -> Any:
    """It has no seed, so it must get no dropout."""
    assert dropout_p == 0
    return given(q, k, v, 0, None)


def either_weight(q: Any, k: Any, v: Any, weight: str, out: Any, lse: Any) -> None:
    scores, v = _scores_and_values(q, k, v)
    if weight == "sigmoid":
        assert lse is None
        out[...] = np.exp(-np.logaddexp(0, -scores)) @ v
    else:
        out[...] = _softmax(scores) @ v
        lse[...] = np.logaddexp.reduce(scores, -1, initial=-np.inf)
