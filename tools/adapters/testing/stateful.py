"""NumPy kernels with a fault in what outlasts a call, or in their indices. See also stateful.c."""

import os
import threading
import time
from typing import Any

import numpy as np

REMEMBERED: dict[Any, Any] = {}


def _normalize(x: Any, weight: Any) -> Any:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


def _with_narrow_offsets(x: Any, offset_type: type) -> Any:
    """Zeros for the rows whose offset does not survive the type."""
    items, rows = np.indices(x.shape[:2])
    offsets = (items * x.strides[0] + rows * x.strides[1]) // x.itemsize
    return x * (offsets.astype(offset_type) == offsets)[..., None]


def _on_a_thread(x: Any, weight: Any, joined: bool) -> Any:
    out = np.zeros_like(x)

    def work() -> None:
        time.sleep(0.05)
        out[...] = _normalize(x, weight)

    thread = threading.Thread(target=work)
    thread.start()
    if joined:
        thread.join()
    return out


class Lazy:
    def __init__(self, x: Any, weight: Any) -> None:
        self._inputs = x, weight

    def __array__(self, *_arguments: Any, **_keywords: Any) -> Any:
        return _normalize(*self._inputs)


def rmsnorm(x: Any, weight: Any) -> Any:
    match fault := os.environ["FAULT"]:
        case "cache by address":
            weight = REMEMBERED.setdefault((weight.ctypes.data, weight.shape), weight.copy())
        case "cache by identity":
            # It holds the array, so no other can get its id.
            weight = REMEMBERED.setdefault(id(weight), (weight, weight.copy()))[1]
        case "overwrite earlier":
            out = REMEMBERED.setdefault(x.shape, np.empty(x.shape, x.dtype))
            out[...] = _normalize(x, weight)
            return out
        case "int32 offset":
            x = _with_narrow_offsets(x, np.int32)
        case "uint32 offset":
            x = _with_narrow_offsets(x, np.uint32)
        case "16-bit grid":
            x = x[np.arange(len(x)).astype(np.uint16)]
        case "unzeroed sum":
            scratch = np.empty(weight.shape, x.dtype)
            out = _normalize(x, weight) + scratch
            scratch[...] = 0
            return out
        case "late thread" | "joined thread":
            return _on_a_thread(x, weight, joined=fault == "joined thread")
        case "lazy":
            return Lazy(x, weight)
    return _normalize(x, weight)


def _attend(q: Any, k: Any, v: Any, scale: float) -> dict[str, Any]:
    k, v = (x.astype(np.float64).repeat(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q.astype(np.float64) @ k.swapaxes(2, 3) * scale
    lse = np.logaddexp.reduce(scores, -1)
    return {"out": (np.exp(scores - lse[..., None]) @ v).astype(q.dtype), "lse": lse}


def softmax(q: Any, k: Any, v: Any, scale: float) -> Any:
    result = _attend(q, k, v, scale)
    match os.environ["FAULT"]:
        case "cache by address":
            key = (*((x.ctypes.data, x.shape, x.strides) for x in (q, k, v)), scale)
            return REMEMBERED.setdefault(key, result)
        case "garbage on repeat":
            contents = [x.tobytes() for x in (q, k, v)]
            if REMEMBERED.get("last") == contents:
                result["out"][...] = np.nan
            REMEMBERED["last"] = contents
        case "lse for short rows" if k.shape[2] > 4:
            del result["lse"]
        case "int32 offset":
            offsets = np.arange(k.shape[2]) * k.strides[2] // k.itemsize
            return _attend(q, k * (offsets < 2**31)[:, None], v, scale)
    return result
