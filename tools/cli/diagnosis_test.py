"""Verdicts and diagnoses on a real model's activations, and failures that are hard to explain."""

import json
from pathlib import Path

import pytest
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

ACTIVATIONS = Path(__file__).parents[2] / "testdata" / "activations"

STOPS_EARLY = """
import numpy as np

def kernel(q, k, v):
    k, v = k[:, :, :4400].astype("f8"), v[:, :, :4400].astype("f8")
    scores = q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3])
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights @ v / weights.sum(-1, keepdims=True)).astype(q.dtype)
"""


def judge_head_4(attncheck_cli, name, factor, *options):
    inputs = load_file(ACTIVATIONS / f"{name}.safetensors")

    def attend(scale):
        q, k, v = (inputs[key] for key in "qkv")
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)

    out = attend(0.125)
    out[:, 4] = attend(0.125 * factor)[:, 4]
    save_file({**inputs, "out": out.contiguous()}, "dump.safetensors")
    files = ["--input", "dump.safetensors", "--output", "dump.safetensors"]
    return attncheck_cli(
        "compare", "--variant", "softmax", "--param", "causal=true", *files, *options
    )


@pytest.mark.parametrize("name", ["plain", "repeated-tokens"])
def test_a_right_layer_passes(attncheck_cli, name):
    assert judge_head_4(attncheck_cli, name, 1).returncode == 0


@pytest.mark.parametrize(
    ("name", "factor", "contract"),
    [
        ("plain", 1.01, "fused"),
        ("plain", 1.05, "fused"),
        ("plain", 1.05, "eager"),
        ("repeated-tokens", 1.02, "fused"),
    ],
)
def test_one_heads_scale_is_named_and_not_excused(attncheck_cli, name, factor, contract):
    result = judge_head_4(attncheck_cli, name, factor, "--precision", contract)
    assert result.returncode == 1
    assert "only head 4\n" in result.stdout
    assert f"a scale {factor} times" in result.stdout
    assert "--precision" not in result.stdout


def test_a_kernel_that_stops_at_4400_keys_shrinks_to_4401(attncheck_cli, tmp_path):
    (tmp_path / "early.py").write_text(STOPS_EARLY)
    rules = ["Lk=1..32768", "Lq=1..8", "Hq=1", "Hkv=1", "B=1", "D=8", "Dv=8"]
    result = attncheck_cli(
        *("check", "--impl", "py:early.py:kernel", "--arrays", "numpy", "--variant", "softmax"),
        *("--dtype", "f32", "--property", "agreement", "--cases", "40", "--report", "r.json"),
        *(f"--dim={rule}" for rule in rules),
    )
    assert result.returncode == 1
    failure = json.loads((tmp_path / "r.json").read_text())["gate"]["failures"][0]
    assert "Lq=1 Lk=4401 " in failure["smallest"]


def test_a_counterexample_that_cannot_be_saved_loses_no_verdict(attncheck_cli, tmp_path):
    (tmp_path / "failures").write_text("not a folder")
    result = attncheck_cli(
        *("check", "--impl", "rope-other-pairing", "--dtype", "f32", "--cases", "6"),
        *("--report", "r.json"),
    )
    assert result.returncode == 1
    assert "warning: the case was not saved" in result.stdout
    assert json.loads((tmp_path / "r.json").read_text())["verdict"] == "fail"
