"""jax.nn.dot_product_attention, with its XLA implementation."""

import attncheck
import numpy as np
import pytest

pytestmark = pytest.mark.peer
OPTIONS = {"arrays": "jax", "layout": "bshd", "dims": {"Dv": "D"}, "cases": 40}


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def attention_of(function):
    def attention(q, k, v, mask, bias, kv_len, causal, scale, window_left):
        tensors = {"q": q, "k": k, "v": v, "mask": mask, "bias": bias, "kv_len": kv_len}
        params = {"causal": causal, "window_left": window_left, "align": "top_left"}
        if np.isneginf(attncheck.run("softmax", tensors, params, layout="bshd")["lse"]).any():
            raise attncheck.Unsupported("a row sees no key")
        return function(
            *(q, k, v, bias, mask),
            scale=scale,
            is_causal=causal,
            key_value_seq_lengths=kv_len,
            local_window_size=None if window_left is None else (window_left, k.shape[1]),
        )

    return attention


def jitted(jax):
    static = ("scale", "is_causal", "local_window_size")
    return jax.jit(jax.nn.dot_product_attention, static_argnames=static)


def test_it_passes_where_every_row_sees_a_key(gate, jax):
    assert gate(attention_of(jitted(jax)), dtype=["f32", "bf16"], **OPTIONS).passed


def test_a_row_that_sees_no_key_gets_the_mean_of_the_hidden_values_or_nan(jax):
    zeros = jax.numpy.zeros((1, 2, 1, 1))
    v = jax.numpy.array([4.0, 8.0]).reshape(zeros.shape)
    hidden = jax.numpy.zeros((2, 2), bool)
    assert (jax.nn.dot_product_attention(zeros, zeros, v, mask=hidden) == 6).all()
    assert np.isnan(jax.nn.dot_product_attention(zeros, zeros, v, bias=hidden - np.inf)).all()


def test_f16_does_not_compile_on_the_cpu(jax):
    one = jax.numpy.ones((1, 1, 1, 1), "float16")
    assert jax.nn.dot_product_attention(one, one, one) == 1
    with pytest.raises(ValueError, match="F16_F16_F32"):
        jitted(jax)(one, one, one)
