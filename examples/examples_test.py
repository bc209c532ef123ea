"""Runs the examples that are not tests themselves, as their comments say to."""

import contextlib
import itertools
import json
import re
import runpy
import subprocess
import sys
import types
from pathlib import Path

import attncheck
import pytest
import torch
import yaml

EXAMPLES = Path(__file__).parent


def test_the_c_library_passes(attncheck_cli, compile_library, tmp_path):
    compile_library(EXAMPLES / "library.c", tmp_path / "libattention.so")
    result = attncheck_cli("check", "--impl", "lib:libattention.so")
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_program_passes_and_its_skips_are_shown(attncheck_cli):
    options = re.findall(
        r"(--(?:variant|dtype|param)) (\S+)", (EXAMPLES / "program.py").read_text()
    )
    result = attncheck_cli(
        *("check", "--impl", f"exec:'{sys.executable}' '{EXAMPLES}/program.py'", "--cases", "16"),
        *(word for option in options for word in option),
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "it takes no initial state" in result.stdout


def test_the_googletest_project_passes_and_reports_a_planted_fault(installed_prefix, tmp_path):
    source = (EXAMPLES / "googletest" / "norm_test.cpp").read_text()
    crashing = """TEST(RmsNorm, Crashes) {
      const auto kernel = [](const attncheck_call*) { std::abort(); };
      EXPECT_TRUE(attncheck::passes(kernel, {.variants = "rmsnorm"}, {"--cases", "2"}));
    }
    TEST("""
    (tmp_path / "norm_test.cpp").write_text(source.replace("TEST(", crashing, 1))
    (tmp_path / "CMakeLists.txt").write_text((EXAMPLES / "googletest/CMakeLists.txt").read_text())
    for step in (["-B", "build", f"-DCMAKE_PREFIX_PATH={installed_prefix}"], ["--build", "build"]):
        subprocess.run(["cmake", *step], cwd=tmp_path, check=True)

    result = subprocess.run(["build/norm_test"], cwd=tmp_path, capture_output=True, text=True)
    assert "it crashed with signal 6" in result.stdout
    assert "[  FAILED  ] RmsNorm.Crashes" in result.stdout
    assert "[       OK ] RmsNorm.PassesTheGate" in result.stdout


def stand_in_flash_attn(q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes):
    """What flash_attn_func computes by its documentation, with windows as in flash_api.cpp."""
    group = q.shape[2] // k.shape[2]
    k, v = (x.double().repeat_interleave(group, 2) for x in (k, v))
    scores = softmax_scale * torch.einsum("bihd,bjhd->bhij", q.double(), k)
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    queries, keys = scores.shape[2:]
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * ahead.abs()
    left, right = (None if side < 0 or side >= keys else side for side in window_size)
    right = 0 if causal else right
    unset = torch.inf if left is None and right is None else keys
    left, right = (unset if side is None else side for side in (left, right))
    hidden = (ahead < -left) | (ahead > right)
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).masked_fill(hidden, 0)
    return torch.einsum("bhij,bjhd->bihd", weights, v).to(q.dtype)


@pytest.fixture
def flash_example(monkeypatch):
    stand_in = types.SimpleNamespace(flash_attn_func=stand_in_flash_attn)
    monkeypatch.setitem(sys.modules, "flash_attn", stand_in)
    return runpy.run_path(EXAMPLES / "flash_attention.py")


def test_the_flash_attention_adapter_fits_a_stand_in_on_the_cpu(flash_example):
    report = flash_example["check"](device="cpu", cases=24)
    assert report.passed, report


def test_the_flash_attention_adapter_skips_just_the_windows_that_are_clamped(flash_example):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, length, 1, 4, generator=generator) for length in (6, 3, 3))
    sides = [None, 2, 3, 4, 5]
    for causal, left, right in itertools.product([False, True], sides, sides):
        params = {"causal": causal, "window_left": left, "window_right": right, "scale": 1}
        inputs = {"q": q, "k": k, "v": v}
        stated = params | {"align": "bottom_right"}
        wanted = attncheck.run("softmax", inputs, stated, impl="loop", layout="bshd")["out"]
        window = [-1 if side is None else side for side in (left, right)]
        got = stand_in_flash_attn(q, k, v, 1, causal, window, 0, None)
        is_right = torch.allclose(got, wanted, atol=1e-5)
        with contextlib.nullcontext() if is_right else pytest.raises(attncheck.Unsupported):
            flash_example["flash_attention"](**inputs, **params, alibi_slopes=None, softcap=0)


def test_the_commands_of_the_github_recipe_give_one_whole_report(attncheck_program, tmp_path):
    jobs = yaml.safe_load((EXAMPLES / "github_actions.yml").read_text())["jobs"]
    check, merge = (
        next(step["run"] for step in jobs[job]["steps"] if "name" in step)
        for job in ("check", "report")
    )
    (tmp_path / "kernel.py").write_text(
        "import numpy as np\n"
        "def attention(q, k, v):\n"
        "    return np.zeros((*q.shape[:3], v.shape[3]), q.dtype)\n"
    )

    def run(command):
        command = command.replace("attncheck", f"'{attncheck_program}'", 1)
        return subprocess.run(command, shell=True, cwd=tmp_path).returncode

    quickly = " --arrays numpy --dtype f32 --cases 8 --dim Lq=1..8 --dim Lk=1..8"
    for shard in jobs["check"]["strategy"]["matrix"]["shard"]:
        assert run(check.strip().replace("${{ matrix.shard }}", str(shard)) + quickly) == 1
    assert run(merge + " --report all.json") == 1
    gate = json.loads((tmp_path / "all.json").read_text())["gate"]
    assert (gate["planned_cases"], gate["shard"], gate["shards"]) == (8, 1, 1)
    assert "kernel.py" in (tmp_path / "summary.md").read_text()
