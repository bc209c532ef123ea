"""NumPy kernels on quantized and latent inputs. ml_dtypes and gguf do the decoding.

FAULT in the environment plants one. As a script it is a program for exec:.
"""

import itertools
import os
import sys
from typing import Any

import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType, dequantize

Array = Any
FAULT = os.environ.get("FAULT", "none")


def decode(codes: Array, kind: str | None, block_scales: Array = None) -> Array:
    if kind in ("q8_0", "q4_0"):
        channels = codes.shape[-1] // (34 if kind == "q8_0" else 18) * 32
        if codes.size == 0:
            return np.zeros((*codes.shape[:-1], channels), np.float32)
        return dequantize(np.ascontiguousarray(codes), GGMLQuantizationType[kind.upper()])
    if kind in ("mxfp4", "nvfp4"):
        halves = np.stack([codes & 15, codes >> 4], -1)
        values = halves.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
        scales = block_scales.view(ml_dtypes.float8_e8m0fnu) if kind == "mxfp4" else block_scales
        spread = scales.astype(np.float32).repeat(32 if kind == "mxfp4" else 16, -1)
        return values.reshape(spread.shape) * spread
    return codes.astype(np.float32)


def descaled(x: Array, entries: Array, kind: str, block: list[int] | None = None) -> Array:
    if entries is None:
        return x
    if kind == "head":
        entries = entries.repeat(x.shape[1] // entries.shape[1], 1)[:, :, None, None]
    for axis, size in enumerate(block or []):
        entries = entries.repeat(size, axis).take(range(x.shape[axis]), axis)
    return x * entries


def attend(q: Array, k: Array, v: Array, scale: float, dtype: Any) -> Array:
    k, v = (x.repeat(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = scale * q.astype(np.float32) @ k.swapaxes(-1, -2)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    return (weights / weights.sum(-1, keepdims=True) @ v).astype(dtype)


def any_type(
    q: Array,
    k: Array,
    v: Array,
    k_type: str | None,
    v_type: str | None,
    k_descale: Array,
    v_descale: Array,
    k_block_scales: Array,
    v_block_scales: Array,
    descale: str,
    descale_block: list[int] | None,
    scale: float,
) -> Array:
    if FAULT == "exchanged":
        k_descale, v_descale = v_descale, k_descale
    keys = descaled(decode(k, k_type, k_block_scales), k_descale, descale, descale_block)
    values = descaled(decode(v, v_type, v_block_scales), v_descale, descale, descale_block)
    return attend(q, keys, values, scale, q.dtype)


def all_fp8(
    q: Array, k: Array, v: Array, q_descale: Array, k_descale: Array, v_descale: Array, scale: float
) -> Array:
    pairs = ((q, q_descale), (k, k_descale), (v, v_descale))
    queries, keys, values = (descaled(decode(x, None), entries, "head") for x, entries in pairs)
    return attend(queries, keys, values, scale, ml_dtypes.bfloat16)


def packed(
    q: Array, k: Array, v: Array, k_type: str, k_descale: Array, cu_seqlens: Array, scale: float
) -> Array:
    keys = decode(k, k_type)
    out = np.zeros((*q.shape[:3], v.shape[3]), q.dtype)
    for n, (first, end) in enumerate(itertools.pairwise(cu_seqlens)):
        own = np.s_[:, :, first:end]
        own_keys = descaled(keys[own], k_descale[n : n + 1], "head")
        out[own] = attend(q[own], own_keys, v[own].astype(np.float32), scale, q.dtype)
    return out


def latent(q: Array, k: Array, value_dim: int, scale: float) -> Array:
    keys = k.astype(np.float32)
    values = keys[..., -value_dim:] if FAULT == "last" else keys[..., :value_dim]
    return attend(q, keys, values, scale, q.dtype)


def run_as_program(case_file: str, result_file: str) -> None:
    import json

    from safetensors import safe_open
    from safetensors.numpy import save_file

    with safe_open(case_file, "numpy") as case:
        params = json.loads(case.metadata()["attncheck"])["params"]
        names = case.keys()
        inputs = {name: case.get_tensor(name) for name in names}
    k, v = (decode(inputs[name], params[f"{name}_type"]) for name in "kv")
    save_file({"out": attend(inputs["q"], k, v, params["scale"], np.float32)}, result_file)


if __name__ == "__main__":
    run_as_program(*sys.argv[1:])
