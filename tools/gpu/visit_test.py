"""The scheduler and the summary on imitated steps, and the whole rehearsal."""

import json
import shutil
import subprocess
import time
import zipfile
from pathlib import Path

import pytest
from visit import outcomes
from visit.outcomes import Ending, Status
from visit.scheduler import Scheduler, Step
from visit.steps import variants_with_cuda
from visit.summary import Summary

PASSES = "echo '[       OK ] Suite.Test (1 ms)'"
GRACE = 0.3


def shell(name, script, seconds=30, read=outcomes.read_tests, **options):
    return Step(name, ["sh", "-c", script], read, seconds, **options)


def visit(steps, seconds=60, cores=2, gpu="a GPU"):
    work = Path("work").absolute()
    summary = Summary(Path(), work, gpu, steps)
    Scheduler(work, cores, time.monotonic() + seconds, GRACE, summary.record).run(steps)
    return summary, json.loads(Path("summary.json").read_text())["steps"]


def statuses(results):
    return [result["status"] for result in results.values()]


def test_steps_share_the_cores_and_timed_ones_run_alone():
    def meets(name, other):
        wait = f"until [ -e ../{other}.here ]; do sleep 0.02; done"
        return shell(
            name, f"touch ../{name}.here; {wait}; sleep 0.1; touch ../{name}.done; {PASSES}"
        )

    steps = [
        shell(
            "timed", f"test -e ../a.done -a -e ../b.done -a -e ../c.done && {PASSES}", timed=True
        ),
        meets("a", "b"),
        meets("b", "a"),
        shell("c", f"test -e ../a.done -o -e ../b.done && touch ../c.done && {PASSES}"),
    ]
    summary, results = visit(steps)
    assert statuses(results) == ["passed"] * 4
    assert summary.exit_status() == 0


def test_steps_that_never_end_cost_the_timed_ones_nothing_and_keep_their_results():
    steps = [
        shell("deaf", f"trap '' TERM; {PASSES}; sleep 1000"),
        shell("waiting", PASSES),
        shell("timed", PASSES, seconds=2, timed=True),
    ]
    summary, results = visit(steps, seconds=3.5, cores=1)
    assert statuses(results) == ["out of time", "not run", "passed"]
    assert results["deaf"]["lines"] == ["1 tests passed"]
    assert b"Suite.Test" in zipfile.ZipFile("details.zip").read("deaf/log.txt")
    assert summary.exit_status() == 2


def test_what_is_missing_or_did_nothing_is_never_passed(attncheck_program):
    Path("kernel.py").write_text("import no_such_library")
    gate = [attncheck_program, "check", "--impl", f"py:{Path('kernel.py').absolute()}:attention"]
    steps = [
        Step("library", gate, outcomes.read_gate, 30),
        Step("program", ["./no-such-sanitizer"], outcomes.read_tests, 30),
        shell("device", PASSES, obstacle="no usable GPU"),
        shell("filter", "true"),
        shell("report", "true", read=outcomes.read_gate),
    ]
    summary, results = visit(steps)
    assert statuses(results) == ["not run"] * 4 + ["FAILED"]
    assert "no_such_library" in results["library"]["lines"][0]
    assert summary.exit_status() == 1


def test_a_gate_that_is_stopped_reports_what_it_judged(attncheck_program):
    def gate(impl, cases, seconds):
        options = ["--variant=softmax", "--dtype=bf16", "--dim=Lq=8", "--dim=Lk=8", "--threads=1"]
        command = [attncheck_program, "check", "--impl", impl, *options, f"--cases={cases}"]
        return Step(impl, [*command, "--report=report.json"], outcomes.read_gate, seconds)

    steps = [gate("loop", 10**6, 1), gate("left-window-too-wide", 40, 30)]
    work = Path("work").absolute()
    summary = Summary(Path(), work, "a GPU", steps)
    Scheduler(work, 2, time.monotonic() + 120, 30, summary.record).run(steps)
    results = json.loads(Path("summary.json").read_text())["steps"]
    assert statuses(results) == ["out of time", "FAILED"]
    assert " cases: " in results["loop"]["lines"][0]
    assert any("/failures/" in name for name in zipfile.ZipFile("details.zip").namelist())


def test_a_gate_that_the_gpu_oracle_did_not_judge_does_not_pass_for_it(attncheck_cli):
    attncheck_cli("check", "--impl=loop", "--variant=rmsnorm", "--cases=2", "--report=report.json")
    ending = Ending(Path(), 0, stopped=False)
    assert outcomes.read_gate(ending).status == Status.PASSED
    assert outcomes.read_gate_on_gpu_oracle(ending).status == Status.FAILED


def test_a_rehearsal_is_not_called_a_pass():
    summary, results = visit([shell("tests", PASSES)], gpu=None)
    assert statuses(results) == ["rehearsed"]
    assert summary.text().startswith("A rehearsal on the CPU")


@pytest.mark.parametrize(
    ("said", "stopped", "status"),
    [
        ("ERROR SUMMARY: 0 errors", False, Status.PASSED),
        ("RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", False, Status.PASSED),
        ("RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)", False, Status.FAILED),
        ("ERROR SUMMARY: 10 errors", False, Status.FAILED),
        ("Invalid __global__ write of size 4 bytes", True, Status.FAILED),
        ("Error: Race reported between Write access at", True, Status.FAILED),
        ("COMPUTE-SANITIZER", True, Status.OUT_OF_TIME),
        ("COMPUTE-SANITIZER", False, Status.NO_VERDICT),
        ("Error: Device not supported", False, Status.NOT_RUN),
    ],
)
def test_the_sanitizer_has_its_say_over_tests_that_pass(said, stopped, status):
    Path(outcomes.LOG).write_text(f"[       OK ] Suite.Test (1 ms)\n========= {said}\n")
    assert outcomes.sanitized(outcomes.read_tests)(Ending(Path(), 0, stopped)).status == status


def test_every_variant_with_a_cuda_kernel_gets_a_step(attncheck_cli):
    variants = variants_with_cuda(attncheck_cli("list").stdout)
    assert {"softmax", "rmsnorm", "axial"} <= set(variants)
    assert "cache_append" not in variants


@pytest.mark.peer
@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
def test_the_whole_rehearsal(attncheck_program):
    build = attncheck_program.parent
    subprocess.run([Path(__file__).parent / "pack", build], check=True)
    subprocess.run(["tar", "-xzf", build / "attncheck-gpu.tar.gz"], check=True)
    command = ["env", "-u", "PYTHONPATH", "attncheck-gpu/run", "reports", "--rehearse"]
    done = subprocess.run([*command, "--seconds", "3000"], check=False)
    assert done.returncode == 0, Path("reports/summary.txt").read_text()
    assert set(statuses(json.loads(Path("reports/summary.json").read_text())["steps"])) == {
        "rehearsed"
    }
