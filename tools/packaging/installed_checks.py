"""What tools/packaging/verify runs with pytest in a bare root, where the wheel is installed."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import attncheck
import numpy as np
import pytest

INPUTS = {"x": np.arange(64, dtype="f").reshape(4, 16), "weight": np.ones(16, "f")}
SIDE_BY_SIDE = """
import numpy as np

def judge():
    import attncheck
    q = np.random.default_rng(0).normal(size=(1, 4, 256, 64)).astype("f")
    inputs = {"q": q, "k": q, "v": q}
    out = attncheck.run("softmax", inputs, threads=3)
    assert attncheck.compare("softmax", inputs, out, threads=3).passed
    try:
        attncheck.run("softmax", {"q": q})
    except ValueError:
        return
    raise AssertionError("a case without keys was accepted")

def use_torch():
    import torch
    assert torch.ones(1 << 20).sum() == 1 << 20
    try:
        torch.ones(2) + torch.ones(3)
    except RuntimeError as error:
        assert "(2) must match" in str(error)
    return torch.get_num_threads()
"""


def program(*arguments: str | Path) -> None:
    subprocess.run(["attncheck", *arguments], check=True)


def test_the_root_is_bare() -> None:
    assert not any(shutil.which(name) for name in ("cc", "gcc", "c++", "cmake"))
    assert not list(Path(sys.base_prefix, "lib").glob("libstdc++*"))


def test_the_module_tells_right_from_wrong() -> None:
    out = attncheck.run("rmsnorm", INPUTS)["out"]
    assert attncheck.compare("rmsnorm", INPUTS, out).passed
    assert not attncheck.compare("rmsnorm", INPUTS, out * 1.001).passed
    with pytest.raises(ValueError, match="weight"):
        attncheck.run("rmsnorm", {**INPUTS, "weight": np.ones(3, "f")})


def test_the_program_passes_its_own_kernels() -> None:
    program("check", "--variant", "softmax", "--dtype", "bf16", "--cases", "6")


def test_the_program_reads_a_compressed_archive() -> None:
    np.savez_compressed("case.npz", **INPUTS)
    program("compare", "--variant", "rmsnorm", "--input", "case.npz", "--impl", "simd")


def test_the_program_writes_the_golden_bytes() -> None:
    program("golden", "generate", "vectors")
    expected = Path(__file__).with_name("manifest.json").read_text()
    assert json.loads(Path("vectors/manifest.json").read_text()) == json.loads(expected)


@pytest.mark.parametrize("first", ["judge()", "pass"], ids=["ours first", "theirs first"])
def test_it_shares_a_process_with_pytorch(first: str) -> None:
    steps = f"{first}; threads = use_torch(); judge(); assert use_torch() == threads"
    subprocess.run([sys.executable, "-c", SIDE_BY_SIDE + steps], check=True)
