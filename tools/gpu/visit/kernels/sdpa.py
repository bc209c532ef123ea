"""The back ends of scaled_dot_product_attention. A CPU has only flash, and math for the others."""

import attncheck
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention


def _on(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    if not q.is_cuda and backend != SDPBackend.FLASH_ATTENTION:
        backend = SDPBackend.MATH
    # None of them takes a strided last axis.
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    grouped = q.shape[1] != k.shape[1]
    try:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(
                q, k, v, is_causal=causal, scale=scale, enable_gqa=grouped
            )
    except RuntimeError as error:
        if "No available kernel" in str(error):
            raise attncheck.Unsupported("PyTorch does not give this case to the back end") from None
        raise


def flash(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    backend, queries, keys = SDPBackend.FLASH_ATTENTION, q.shape[2], k.shape[2]
    if not causal:
        return _on(backend, q, k, v, False, scale)
    # On a GPU it is causal only on a square. Keys past that are hidden, and queries see all keys.
    square = _on(backend, q[:, :, :keys], k[:, :, :queries], v[:, :, :queries], True, scale)
    if queries <= keys:
        return square
    return torch.cat([square, _on(backend, q[:, :, keys:], k, v, False, scale)], 2)


def cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    return _on(SDPBackend.CUDNN_ATTENTION, q, k, v, causal, scale)


def efficient(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    return _on(SDPBackend.EFFICIENT_ATTENTION, q, k, v, causal, scale)
