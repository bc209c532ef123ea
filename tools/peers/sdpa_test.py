"""PyTorch's scaled_dot_product_attention, on each of its CPU back ends."""

import attncheck
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

pytestmark = pytest.mark.peer
BACKENDS = {"math": (SDPBackend.MATH, {}), "flash": (SDPBackend.FLASH_ATTENTION, {"Dv": "D"})}


def sdpa_on(backend):
    def sdpa(q, k, v, mask, bias, causal, scale):
        if backend != SDPBackend.MATH and any(x.stride(-1) != 1 for x in (q, k, v)):
            raise attncheck.Unsupported("the fused kernel refuses a strided last axis")
        if backend != SDPBackend.MATH and bias is not None and bias.requires_grad:
            # The fused kernel refuses a bias that wants a gradient.
            bias = bias.detach()
        # It takes only one of a mask, a bias and is_causal.
        if causal and (mask is not None or bias is not None):
            past = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril()
            mask, causal = past if mask is None else past & mask, False
        if bias is not None:
            mask = bias if mask is None else torch.where(mask, bias, -torch.inf)
        if mask is not None:
            mask = mask[(None,) * (4 - mask.dim())].clone(memory_format=torch.contiguous_format)
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(
                q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True
            )

    return sdpa


@pytest.mark.parametrize(("backend", "dims"), BACKENDS.values(), ids=BACKENDS)
def test_it_passes_forward_and_backward(gate, backend, dims):
    assert gate(sdpa_on(backend), dims=dims, cases=300, gradients=True).passed
