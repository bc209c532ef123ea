"""The stored types against ml_dtypes and gguf, and saved cases that hold them."""

import attncheck
import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

FP8 = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
}
BYTES = np.arange(256, dtype=np.uint8)


def values_of(v, impl, dtype=None, **scales):
    """With one key, the output is its value."""
    zeros = np.zeros((len(v), 1, 1, 1))
    inputs = {name: x[:, None, None] for name, x in ({"v": v} | scales).items()}
    outputs = attncheck.run("softmax", inputs | {"q": zeros, "k": zeros}, impl=impl, dtype=dtype)
    return outputs["out"][:, 0, 0]


@pytest.mark.parametrize("impl", ["reference", "loop"])
@pytest.mark.parametrize("name", [*FP8, "int8"])
def test_every_8_bit_code(name, impl):
    codes = BYTES[:, None].view(FP8.get(name, np.int8))
    np.testing.assert_array_equal(values_of(codes, impl), codes.astype(np.float64))
    np.testing.assert_array_equal(
        values_of(BYTES[:, None], impl, f"v={name}"), values_of(codes, impl)
    )


@pytest.mark.parametrize("name", FP8)
def test_rounding_to_fp8_at_and_beside_every_tie(name):
    codes = np.unique(BYTES.view(FP8[name]).astype(np.float32))
    codes = codes[np.isfinite(codes)]
    ties = (codes[1:] + codes[:-1]) / 2
    values = np.stack([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    expected = values.astype(FP8[name]).astype(np.float64)
    np.testing.assert_array_equal(values_of(values, "reference", f"v={name}"), expected)


@pytest.mark.parametrize("impl", ["reference", "loop"])
@pytest.mark.parametrize(
    ("name", "block", "scale_type"),
    [("mxfp4", 32, ml_dtypes.float8_e8m0fnu), ("nvfp4", 16, ml_dtypes.float8_e4m3fn)],
)
def test_every_4_bit_code_under_every_scale(name, block, scale_type, impl):
    pairs = np.tile(BYTES, (256, 1))
    scales = np.tile(BYTES[:, None], (1, 512 // block)).view(scale_type)
    codes = np.stack([pairs & 15, pairs >> 4], -1).view(ml_dtypes.float4_e2m1fn).reshape(256, 512)
    expected = codes.astype(np.float64) * scales.astype(np.float64).repeat(block, 1)
    got = values_of(pairs, impl, f"v={name}", v_block_scales=scales)
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("impl", ["reference", "loop"])
@pytest.mark.parametrize(("name", "size"), [("q8_0", 34), ("q4_0", 18)])
def test_ggml_blocks_are_read_as_gguf_reads_them(name, size, impl):
    generator = np.random.default_rng(0)
    blocks = generator.integers(0, 256, (64, 3, size), dtype=np.uint8)
    scales = generator.normal(size=(64, 3, 1)) * 2.0 ** generator.integers(-20, 8, (64, 3, 1))
    blocks[..., :2] = scales.astype(np.float16).view(np.uint8)
    rows = blocks.reshape(64, -1)
    expected = gguf.dequantize(rows, gguf.GGMLQuantizationType[name.upper()])
    np.testing.assert_array_equal(values_of(rows, impl, f"v={name}"), expected)


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_floats_are_rounded_to_blocks_as_gguf_rounds_them(name):
    rows = np.random.default_rng(0).normal(size=(500, 64)).astype(np.float32)
    kind = gguf.GGMLQuantizationType[name.upper()]
    expected = gguf.dequantize(gguf.quantize(rows, kind), kind)
    np.testing.assert_array_equal(values_of(rows, "reference", f"v={name}"), expected)


@pytest.fixture
def dump():
    """A call on an e4m3 cache with a descale for each head, and its right output."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, 2, 40, 32, generator=generator) for _ in "qkv")
    tensors = {"q": q.bfloat16()}
    values = {}
    for name, original in (("k", k), ("v", 3 * v)):
        descale = original.abs().amax((2, 3)) / 448
        tensors[name] = (original / descale[..., None, None]).to(torch.float8_e4m3fn)
        tensors[f"{name}_descale"] = descale
        tensors[f"{name}_unquantized"] = original
        values[name] = tensors[name].float() * descale[..., None, None]
    attention = torch.nn.functional.scaled_dot_product_attention
    tensors["out"] = attention(tensors["q"].float(), values["k"], values["v"]).bfloat16()
    return tensors


@pytest.fixture
def compare(attncheck_cli):
    def run(tensors, options="--param descale=head", suffix="safetensors"):
        file = f"dump.{suffix}"
        if suffix == "pt":
            torch.save(tensors, file)
        else:
            save_file({name: x.contiguous() for name, x in tensors.items()}, file)
        arguments = ["--variant", "softmax", "--input", file, "--output", file, *options.split()]
        result = attncheck_cli("compare", *arguments)
        return result.returncode, result.stdout + result.stderr

    return run


def test_a_dump_passes_in_each_form_and_the_cost_of_quantizing_is_apart(dump, compare):
    status, text = compare(dump)
    assert status == 0 and "quantizing the inputs itself moves out by 3." in text, text
    assert compare(dump, suffix="pt")[0] == 0
    as_bytes = dump | {name: dump[name].view(torch.uint8) for name in "kv"}
    assert compare(as_bytes, "--param descale=head --dtype k=e4m3 --dtype v=e4m3")[0] == 0
    sequence_first = {name: x.transpose(1, 2) if x.ndim == 4 else x for name, x in dump.items()}
    assert compare(sequence_first, "--param descale=head --layout bshd")[0] == 0
    out = dump.pop("out")
    assert attncheck.compare("softmax", dump, out, {"descale": "head"}).passed


def test_a_descale_may_be_a_python_number_or_stand_in_the_metadata(attncheck_cli):
    ones = torch.ones(1, 1, 2, 4)
    tensors = {"q": ones.bfloat16(), "k": ones, "v": ones.to(torch.float8_e4m3fn)}
    out = (ones * 0.25).bfloat16()
    assert attncheck.compare("softmax", tensors | {"v_scale": 0.25}, out).passed
    save_file(tensors | {"out": out}, "dump.safetensors", {"v_scale": "0.25"})
    files = ["--input", "dump.safetensors", "--output", "dump.safetensors"]
    assert attncheck_cli("compare", "--variant", "softmax", *files).returncode == 0


def test_a_dump_with_one_head_s_descale_2_percent_off_fails(dump, compare):
    dump["v_descale"][1, 0] *= 1.02
    assert compare(dump)[0] == 1


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ({}, "", "That shape goes with --param descale=head"),
        (
            {"k_descale": torch.ones(2, 3)},
            "--param descale=head",
            "expected [N,Hkv], which is [2,2]",
        ),
        ({"k": torch.zeros(2, 2, 40, 32, dtype=torch.uint8)}, "", "Say what they are"),
        (
            {"k": torch.zeros(2, 2, 40, 35, dtype=torch.uint8)},
            "--dtype k=q8_0",
            "a row of 35 bytes is no whole number of q8_0 blocks",
        ),
        (
            {"k": torch.zeros(2, 2, 40, 16, dtype=torch.uint8)},
            "--dtype k=mxfp4",
            "'k_block_scales' is missing",
        ),
        ({"k": torch.full((2, 2, 40, 32), 0.3)}, "--dtype k=e4m3", "is ambiguous"),
        ({}, "--dtype k=e5m2", "the tensor is e4m3 already"),
        ({}, "--param value_dim=8", "with value_dim there is no tensor 'v'"),
    ],
)
def test_a_wrong_dump_exits_2_with_the_cause(dump, compare, change, options, cause):
    status, text = compare(dump | change, options)
    assert status == 2 and cause in text, text
