"""The plugin, in a user's project of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = """
import os
import attncheck
import numpy as np

OPTIONS = {"variant": "rmsnorm", "dtype": "f32", "property": "agreement", "arrays": "numpy"}


def norm(x, weight, epsilon):
    print(x.shape, file=open("calls.txt", "a"))
    x = x.astype(np.float64)
    out = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon) * weight
    if os.path.exists("broken") and x.shape[-1] > 4:
        out[..., 4] = 0
    return out.astype(np.float32)


def test_norm():
    dims = {"C": "1..4"} if os.path.exists("narrow") else {"C": "1..9"}
    report = attncheck.check(norm, dims=dims, **OPTIONS)
    assert report.passed, report


def test_with_its_own_seed():
    assert attncheck.check("loop", variant="rmsnorm", dtype="f32", property="agreement", seed=3)


def test_other_reports():
    inputs = {"x": np.arange(8, dtype="f").reshape(2, 4), "weight": np.ones(4, "f")}
    out = attncheck.run("rmsnorm", inputs)["out"]
    assert attncheck.compare("rmsnorm", inputs, out)
    assert not attncheck.compare("rmsnorm", inputs, 2 * out)
    assert not attncheck.check("simd", variant="rmsnorm", dtype="f64")
    found = attncheck.check(lambda x, weight, epsilon: 2 * x, **OPTIONS).data["gate"]["failures"][0]
    assert attncheck.replay(found["file"], "loop")


def test_own_definition():
    import torch

    options = {"reference": lambda x: 2 * x, "inputs": lambda seed: {"x": torch.randn(4, 8)}}
    factor = 3 if os.path.exists("broken") else 2
    assert attncheck.check(lambda x: factor * x, **options)


def test_that_expects_a_failure():
    report = attncheck.check(norm, **OPTIONS)
    assert (report.verdict, report.data["command"]) == ("fail", "check")
"""


@pytest.fixture
def run_pytest(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = -p attncheck.pytest_plugin\n")
    (tmp_path / "test_project.py").write_text(PROJECT)

    def run(selection, *arguments):
        Path("calls.txt").write_text("")
        command = [sys.executable, "-m", "pytest", "--attncheck-cases=12", "-k", selection]
        return subprocess.run([*command, *arguments], capture_output=True, text=True)

    return run


def summary_of(result):
    return re.search(r"=+ attncheck =+\n(.*?)\n==", result.stdout, re.DOTALL)[1]


def test_options_reach_every_worker_and_a_keyword_wins(run_pytest):
    options = ["-v", "-n", "2", "--attncheck-seed=random", "--attncheck-shard=2/2"]
    result = run_pytest("norm or own_seed", *options)
    assert result.returncode == 0, result.stdout
    summary = summary_of(result)
    seed = re.search(r"with --attncheck-seed=(\d+)", summary)[1]
    assert re.search(rf"PASS \S+test_norm \(check, \d+ cases, seed {seed}, shard 2/2\)", summary)
    assert re.search(r"PASS \S+own_seed \(check, [67] cases, seed 3, shard 2/2\)", summary)
    assert "verdicts: 2 pass" in summary


def test_a_counterexample_is_replayed_first_until_the_kernel_is_mended(run_pytest):
    Path("broken").touch()
    first = run_pytest("test_norm", "-n", "1")
    assert first.returncode == 1
    assert "rmsnorm · agreement · f32" in summary_of(first)

    again = run_pytest("test_norm", "--attncheck-seed=9")
    assert again.returncode == 1
    assert "FAIL test_project.py::test_norm (replay)" in summary_of(again)
    assert len(set(Path("calls.txt").read_text().splitlines())) == 1

    Path("broken").unlink()
    mended = run_pytest("test_norm")
    assert mended.returncode == 0, mended.stdout
    assert "no longer fail: 1" in summary_of(mended)
    assert not list(Path(".pytest_cache").rglob("*.safetensors"))


def test_a_case_outside_new_limits_is_not_replayed_nor_an_expected_failure(run_pytest):
    Path("broken").touch()
    assert "1 failed, 1 passed" in run_pytest("test_norm or expects").stdout
    Path("narrow").touch()
    assert "2 passed" in run_pytest("test_norm or expects").stdout


def test_the_summary_tells_of_every_kind_of_report(run_pytest):
    result = run_pytest("other_reports or own_definition", "--attncheck-shard=1/2")
    assert result.returncode == 0, result.stdout
    summary = summary_of(result)
    assert "verdicts: 2 fail, 1 inconclusive, 3 pass" in summary
    assert "(compare)\n  outputs: out[" in summary


@pytest.mark.peer
def test_a_counterexample_to_a_users_definition_is_replayed(run_pytest):
    Path("broken").touch()
    assert "(check, " in summary_of(run_pytest("own_definition"))
    assert "(replay)" in summary_of(run_pytest("own_definition"))


def test_a_shard_without_a_case_fails_no_right_kernel(run_pytest):
    result = run_pytest("own_seed", "--attncheck-shard=900/1000")
    assert "verdicts: 1 pass" in summary_of(result)


def test_a_bad_option_is_refused_before_any_test(run_pytest):
    result = run_pytest("norm", "--attncheck-shard=3/2")
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "expected I/N with I from 1 to N" in result.stderr
