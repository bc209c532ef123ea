"""Parameters that are saved beside the tensors: each is read, or named in a message."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

TESTDATA = Path(__file__).parents[2] / "testdata"
Q, K, V = np.random.default_rng(0).standard_normal((3, 1, 2, 5, 4), np.float32)
QKV = {"q": Q[:, :, :3].copy(), "k": K, "v": V}
PARAMS = {"causal": True, "align": "bottom_right", "scale": 0.25}


def case_entry(variant="softmax"):
    return {"attncheck": json.dumps({"format": 1, "variant": variant, "params": PARAMS})}


def save_pt(path, **entries):
    torch.save({name: torch.from_numpy(array) for name, array in QKV.items()} | entries, path)


@pytest.fixture
def compare(attncheck_cli):
    def run(*arguments, variant="softmax"):
        options = ["--variant", variant, "--impl", "loop", "--report", "r.json"]
        return attncheck_cli("compare", *options, *arguments)

    return run


def params_used(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(Path("r.json").read_text())["comparisons"][0]["params"]


SAVERS = {
    "case": lambda file: save_file(QKV, file, case_entry()),
    "metadata": lambda file: save_file(QKV, file, {k: str(v) for k, v in PARAMS.items()}),
    "npz": lambda file: np.savez(file, **QKV, **PARAMS),
    "npz of lists": lambda file: np.savez_compressed(
        file, **QKV, **{name: np.array([value]) for name, value in PARAMS.items()}
    ),
    "npz of bytes": lambda file: np.savez(file, **QKV, **PARAMS | {"align": b"bottom_right"}),
    "big-endian npz": lambda file: np.savez(
        file, **QKV, **PARAMS | {"align": np.array("bottom_right", ">U20")}
    ),
    "pt": lambda file: save_pt(file, **PARAMS, window_left=None, variant="softmax"),
}


@pytest.mark.parametrize("form", SAVERS)
def test_parameters_in_an_input_file_are_read(compare, form):
    SAVERS[form]("call.npz")
    result = compare("--input", "call.npz")
    assert params_used(result).items() >= PARAMS.items()
    assert result.stderr == ""


@pytest.mark.parametrize("form", ["case", "metadata", "npz"])
def test_a_conflict_with_an_option_is_refused(compare, form):
    SAVERS[form]("call.npz")
    result = compare("--input", "call.npz", "--param", "align=top_left")
    assert result.returncode == 2
    assert "align=top_left conflicts" in result.stderr


def test_a_parameter_may_have_a_file_of_its_own(compare):
    np.savez("call.npz", **QKV, causal=True)
    np.save("align.npy", "bottom_right")
    used = params_used(compare("--input", "call.npz", "--input", "align.npy"))
    assert used["align"] == "bottom_right"


def test_a_prefix_leaves_out_no_parameter(compare):
    case = load_file(TESTDATA / "vectors" / "rmsnorm.safetensors")
    np.savez("model.npz", x=case["x"], epsilon=0.5, **{"norm.weight": case["weight"]})
    result = compare("--input", "model.npz", "--prefix", "norm", variant="rmsnorm")
    assert params_used(result)["epsilon"] == 0.5


def test_a_case_of_another_variant_is_refused(compare):
    save_file(QKV, "case.safetensors", case_entry("linear"))
    result = compare("--input", "case.safetensors")
    assert result.returncode == 2
    assert "a case of linear" in result.stderr


def test_several_values_for_one_parameter_are_refused(compare):
    np.savez("call.npz", **QKV, scale=[0.5, 0.25])
    assert "'scale' takes one value" in compare("--input", "call.npz").stderr


def test_a_string_that_is_no_parameter_is_named(compare):
    np.savez("call.npz", **QKV, lse_bas="2")
    result = compare("--input", "call.npz")
    assert params_used(result)["lse_base"] == "e"
    assert "ignored the string 'lse_bas'" in result.stderr


@pytest.mark.parametrize("form", ["case", "npz"])
def test_taking_single_tensors_names_the_parameters_that_stay_behind(compare, form):
    SAVERS[form]("call.npz")
    picked = [word for name in QKV for word in ("--input", f"{name}=call.npz")]
    result = compare(*picked, "--param", "scale=0.25")
    assert params_used(result)["causal"] is False
    assert "not the file's align, causal." in result.stderr


@pytest.mark.parametrize(("version", "is_warned"), [("2.9.1+cpu", True), ("2.10.0", False)])
def test_an_unsafe_pytorch_is_warned_of(compare, tmp_path, monkeypatch, version, is_warned):
    # A stand-in, since only the version matters.
    (tmp_path / "torch.py").write_text(f"__version__ = {version!r}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = compare("--input", TESTDATA / "inputs" / "qkv.pt")
    assert ("Before 2.10" in result.stderr) == is_warned
