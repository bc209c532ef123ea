"""Kernels that crash, hang or return nonsense, through py:, lib: and exec:."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

TESTING = Path(__file__).parent / "testing"
EVERY = ["py", "lib", "exec"]
# A few cases at each width, and only one of the widths is odd.
SMALL = shlex.split(
    "--variant rmsnorm --dtype f32 --param epsilon=1e-6 --property agreement "
    "--dim B=1 --dim L=2 --arrays numpy"
)


@pytest.fixture(scope="module")
def names(compile_library, tmp_path_factory):
    library = compile_library(TESTING / "kernel.c", tmp_path_factory.mktemp("lib") / "kernel.so")
    return {
        "py": f"py:{TESTING}/kernel.py:rmsnorm",
        "lib": f"lib:{library}",
        "exec": "exec:" + shlex.join([sys.executable, str(TESTING / "kernel.py")]),
    }


def processes_with(marker):
    found = []
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if os.fsencode(marker) in environment.read_bytes():
                found.append(environment.with_name("cmdline").read_text())
    return found


def wait_until(condition):
    """Only a broken run comes near the limit."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """The run's TMPDIR, which marks its processes too. No test may leave either behind."""
    folder = tmp_path / "a b;$(touch injected)'"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("FAULT", "none")
    yield folder
    wait_until(lambda: not processes_with(folder) and not list(folder.iterdir()))
    assert not (tmp_path / "injected").exists()


@pytest.fixture
def check(attncheck_cli, names, tmp_path, monkeypatch):
    def run(adapter, fault, *options, sizes="C=1,2", cases=6):
        monkeypatch.setenv("FAULT", fault)
        limits = [*SMALL, f"--dim={sizes}", f"--cases={cases}"]
        result = attncheck_cli("check", "--impl", names[adapter], *limits, *options)
        assert result.returncode != 2, result.stdout + result.stderr
        return result, json.loads((tmp_path / "attncheck-report.json").read_text())["gate"]

    return run


def count(gate, outcome):
    return sum(cell["counts"].get(outcome, 0) for cell in gate["cells"])


FAULTS = [
    ("crash", EVERY, ["signal 6", "last words"]),
    ("exit", EVERY, ["exited with status 3"]),
    ("error", EVERY, ["the tile does not fit"]),
    ("wrong", EVERY, ["out["]),
    ("shape", ["py", "exec"], ["'out' has shape [1,2,1,1], expected [1,2,1]"]),
    ("dtype", ["py", "exec"], ["'out' has dtype f64, expected f32"]),
    ("name", ["py", "exec"], ["it returned 'output'"]),
    ("no result", ["py"], ["it returned None"]),
    ("no result", ["lib"], ["nan"]),
    ("no result", ["exec"], ["wrote no result file"]),
]


@pytest.mark.parametrize(
    ("adapter", "fault", "phrases"),
    [(adapter, fault, phrases) for fault, adapters, phrases in FAULTS for adapter in adapters],
)
def test_a_fault_fails_with_its_own_message_and_the_run_goes_on(check, adapter, fault, phrases):
    result, gate = check(adapter, fault)
    assert result.returncode == 1
    for phrase in phrases:
        assert phrase in gate["failures"][0]["message"]
        assert phrase in result.stdout
    assert count(gate, "pass") > 0
    assert count(gate, "pass") + count(gate, "fail") == 6


@pytest.mark.parametrize("adapter", EVERY)
def test_a_hang_fails_and_the_run_goes_on(check, adapter):
    # This seed starts with an even width, which spares the long wait that a first call is allowed.
    result, gate = check(adapter, "hang", "--timeout", "1", "--threads", "1", "--seed", "1")
    assert result.returncode == 1
    assert "it hung" in gate["failures"][0]["message"]
    assert count(gate, "pass") > 0


@pytest.mark.parametrize("adapter", EVERY)
def test_a_skip_is_counted_and_shown(check, adapter):
    # Only the ends of a range have to be judged.
    result, gate = check(adapter, "skip", sizes="C=2..64", cases=30)
    assert result.returncode == 0
    assert count(gate, "skipped") > 0
    assert "odd widths are not done yet" in result.stdout


@pytest.mark.parametrize("adapter", EVERY)
def test_a_skip_fails_under_untrusted(check, attncheck_cli, adapter):
    result, gate = check(adapter, "skip", "--untrusted", "--seed", "0")
    assert result.returncode == 1
    assert "odd widths are not done yet" in gate["failures"][0]["message"]
    assert attncheck_cli(*shlex.split(gate["failures"][0]["replay"])[1:]).returncode == 1


@pytest.mark.parametrize("adapter", EVERY)
def test_what_a_kernel_prints_goes_to_standard_error_only(check, adapter):
    result, gate = check(adapter, "print")
    assert (result.returncode, count(gate, "pass")) == (0, 6)
    assert "noise" in result.stderr
    assert "noise" not in result.stdout


@pytest.mark.parametrize(
    ("adapter", "fault", "broken", "phrase"),
    [
        ("py", "change input", "inputs-unchanged", "it changed its input 'weight'"),
        ("lib", "change input", "inputs-unchanged", "it changed its input 'weight'"),
        ("lib", "overrun", "outputs-written", "it wrote outside 'out'"),
        ("lib", "no result", "outputs-written", "was never written"),
    ],
)
def test_memory_is_watched_in_the_worker(check, adapter, fault, broken, phrase):
    _, gate = check(adapter, fault, "--property", broken)
    assert any(f["property"] == broken and phrase in f["message"] for f in gate["failures"])


@pytest.mark.parametrize("adapter", EVERY)
def test_the_printed_replay_fails_until_the_kernel_is_mended(
    check, attncheck_cli, monkeypatch, adapter
):
    _, gate = check(adapter, "wrong")
    replay = shlex.split(gate["failures"][0]["replay"])[1:]
    assert attncheck_cli(*replay).returncode == 1
    monkeypatch.setenv("FAULT", "none")
    assert attncheck_cli(*replay).returncode == 0


@pytest.mark.parametrize("adapter", EVERY)
def test_skipping_every_case_is_no_verdict(attncheck_cli, names, monkeypatch, adapter):
    monkeypatch.setenv("FAULT", "skip")
    only_odd = [*SMALL, "--dim=C=1", "--cases=6"]
    result = attncheck_cli("check", "--impl", names[adapter], *only_odd)
    assert result.returncode == 2
    assert "nothing could be judged" in result.stdout


@pytest.mark.parametrize("adapter", ["py", "exec"])
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_ending_the_run_ends_the_kernel_and_its_children(
    attncheck_program, names, scratch, tmp_path, monkeypatch, adapter, ending
):
    monkeypatch.setenv("FAULT", "hang with a child")
    command = [
        attncheck_program,
        "check",
        "--impl",
        names[adapter],
        *SMALL,
        "--dim=C=1,2",
        "--cases=6",
    ]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: any(line.startswith("sleep") for line in processes_with(scratch)))
        process.send_signal(ending)
        assert process.wait() == (2 if ending == signal.SIGINT else -ending)
    wait_until(lambda: not processes_with(scratch))


def test_a_library_gets_only_the_shapes_and_contract_that_it_declares(
    attncheck_cli, names, tmp_path, monkeypatch
):
    for name, value in {"FAULT": "crash", "DIMS": "C=2n", "PRECISION": "eager"}.items():
        monkeypatch.setenv(name, value)
    assert attncheck_cli("check", "--impl", names["lib"], "--cases", "30").returncode == 0
    report = json.loads((tmp_path / "attncheck-report.json").read_text())
    assert report["implementations"][0]["contract"] == "eager"
    assert {cell["dtype"] for cell in report["gate"]["cells"]} == {"f32"}

    assert attncheck_cli("check", "--impl", names["lib"], "--dim", "C=3").returncode == 1


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("NEWER_ABI", "1", "its abi_version is 2"),
        ("ARGUMENTS", "epsilno", "did you mean 'epsilon'"),
        ("DIMS", "Q=4", "unknown dimension"),
        ("DEVICE", "tpu", "expected cpu or cuda"),
    ],
)
def test_a_bad_declaration_is_refused(attncheck_cli, names, monkeypatch, variable, value, cause):
    monkeypatch.setenv(variable, value)
    result = attncheck_cli("check", "--impl", names["lib"])
    assert result.returncode == 2
    assert cause in result.stderr


def test_gpu_memory_with_a_stand_in_for_the_driver(check, compile_library, tmp_path, monkeypatch):
    compile_library(TESTING / "cuda_driver.c", tmp_path / "libcuda.so.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("DEVICE", "cuda")
    assert check("lib", "none")[0].returncode == 0
    assert "outside 'out'" in check("lib", "overrun", "--property", "outputs-written")[0].stdout

    # Each context lasts for two cases, so more passes than that took a new worker.
    monkeypatch.setenv("POISON", "1")
    _, gate = check("lib", "none")
    assert "CUDA error 700" in gate["failures"][0]["message"]
    assert count(gate, "pass") == 4
