"""A PyTorch function. Its signature says which features the gate may use."""

import attncheck
import pytest
import torch.nn.functional as F


def sdpa(q, k, v, causal, scale):
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_sdpa(dtype):
    report = attncheck.check(sdpa, variant="softmax", dtype=dtype, params={"align": "top_left"})
    assert report.passed, report
