"""jax.nn.dot_product_attention, compiled by XLA for each shape."""

from typing import Any

import jax

_compiled = jax.jit(jax.nn.dot_product_attention, static_argnames=("scale", "is_causal"))


def attention(q: Any, k: Any, v: Any, causal: bool, scale: float) -> Any:
    return _compiled(q, k, v, scale=scale, is_causal=causal)
