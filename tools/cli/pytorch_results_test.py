"""`compare` on results that real PyTorch computed."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def make_inputs(kind, dtype, queries, keys, head_size):
    generator = torch.Generator().manual_seed(queries + keys)
    q, k, v = (torch.randn(1, 2, n, head_size, generator=generator) for n in (queries, keys, keys))
    if kind == "peaked":
        q = 8 * q
    if kind in ("constant", "constant scores"):
        q, k = torch.full_like(q, 0.3), torch.full_like(k, 0.7)
    if kind in ("constant", "constant values"):
        v = torch.full_like(v, 1.1)
    return {"q": q.to(dtype), "k": k.to(dtype), "v": v.to(dtype)}


@pytest.fixture
def compare(attncheck_cli, tmp_path):
    def run(inputs, params, out):
        entry = json.dumps({"format": 1, "variant": "softmax", "params": params})
        save_file(inputs, tmp_path / "case.safetensors", {"attncheck": entry})
        save_file({"out": out.contiguous()}, tmp_path / "out.safetensors")
        return attncheck_cli("compare", "case.safetensors", "--output", "out.safetensors")

    return run


@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "kind", ["gaussian", "peaked", "constant", "constant scores", "constant values"]
)
def test_sdpa_passes(compare, backend, dtype, kind):
    for queries, keys, size, causal in [(257, 257, 64, True), (64, 4100, 128, False)]:
        inputs = make_inputs(kind, dtype, queries, keys, size)
        with sdpa_kernel(backend):
            out = scaled_dot_product_attention(*inputs.values(), is_causal=causal)
        result = compare(inputs, {"causal": causal}, out)
        assert result.returncode == 0, result.stdout


def test_dropping_the_last_256_of_32768_keys_fails_in_bf16(compare):
    inputs = make_inputs("gaussian", torch.bfloat16, 64, 32768, 64)
    q, k, v = inputs.values()
    assert compare(inputs, {}, scaled_dot_product_attention(q, k, v)).returncode == 0

    result = compare(inputs, {}, scaled_dot_product_attention(q, k[:, :, :-256], v[:, :, :-256]))
    assert result.returncode == 1
    assert "the last 256 keys dropped" in result.stdout
