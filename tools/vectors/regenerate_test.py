"""The stored outside vectors can be worked out again, and a wrong one is noticed."""

import importlib
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

TESTDATA = Path(__file__).parents[2] / "testdata"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return importlib.import_module("regenerate")


@pytest.mark.parametrize("library", ["torch", pytest.param("onnx", marks=pytest.mark.peer)])
def test_the_stored_answers_agree(script, library):
    files = TESTDATA.glob("*vectors/*")
    chosen = [str(file) for file in files if script.Vector(file).source().library == library]
    assert chosen
    assert script.main(["--compare", *chosen]) == 0


@pytest.mark.parametrize("factor", [1 + 1e-9, torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("vectors/softmax-gqa", "expected.out"),
        ("vectors/fractal-carry", "expected.final_z"),
        ("gradient_vectors/grad-softmax-everything", "expected.grad.sinks"),
    ],
)
def test_a_wrong_answer_is_noticed_and_mended(script, attncheck_cli, name, output, factor):
    vector = script.Vector(TESTDATA / f"{name}.safetensors")
    wrong = vector.tensors | {output: vector.tensors[output] * factor}
    save_file(wrong, "case", vector.metadata)
    assert script.main(["--compare", "case"]) == 1

    assert script.main(["case"]) == 0
    assert script.Vector(Path("case")).source() == vector.source()
    torch.testing.assert_close(load_file("case"), vector.tensors, rtol=0, atol=1e-12)
    assert attncheck_cli("compare", "case", "--impl", "reference").returncode == 0


def test_answers_from_a_source_module_are_kept(script):
    original = TESTDATA / "vectors" / "hybrid-published.safetensors"
    shutil.copy(original, "case")
    assert script.main(["case"]) == 0
    assert Path("case").read_bytes() == original.read_bytes()


def test_the_list_accounts_for_all_other_test_data(script, capsys):
    assert script.main(["--list"]) == 0
    listed = capsys.readouterr().out
    assert "hybrid-published" in listed and "softmax-gqa" not in listed
    for folder in TESTDATA.iterdir():
        assert folder.name.endswith("vectors") or f"{folder.name}/:" in listed
