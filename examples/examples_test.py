"""Runs the examples that are not tests themselves, as their comments say to."""

import json
import re
import runpy
import subprocess
import sys
import types
from pathlib import Path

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


def documented_flash_attn(q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes):
    """What FlashAttention's documentation says that flash_attn_func computes."""
    group = q.shape[2] // k.shape[2]
    k, v = (x.double().repeat_interleave(group, 2) for x in (k, v))
    scores = softmax_scale * torch.einsum("bihd,bjhd->bhij", q.double(), k)
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    queries, keys = scores.shape[2:]
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * ahead.abs()
    left, right = (torch.inf if side == -1 else side for side in window_size)
    hidden = (ahead < -left) | (ahead > (0 if causal else right))
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).masked_fill(hidden, 0)
    return torch.einsum("bhij,bjhd->bihd", weights, v).to(q.dtype)


def test_the_flash_attention_adapter_fits_a_stand_in_on_the_cpu(monkeypatch):
    stand_in = types.SimpleNamespace(flash_attn_func=documented_flash_attn)
    monkeypatch.setitem(sys.modules, "flash_attn", stand_in)
    report = runpy.run_path(EXAMPLES / "flash_attention.py")["check"](device="cpu", cases=24)
    assert report.passed, report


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
