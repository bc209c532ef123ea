"""Refused launches, broken contexts and slow compilers, on stand-ins for CUDA."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import attncheck
import pytest

TESTING = Path(__file__).parent / "testing"
KERNEL = TESTING / "gpu_kernel.py"
# This seed starts with the even width, which spares the long wait that a first call is allowed.
OPTIONS = {
    "variant": "rmsnorm",
    "dtype": "f32",
    "params": {"epsilon": 1e-6},
    "dims": {"B": 1, "L": 2, "C": [1, 2]},
    "property": "agreement",
    "arrays": "numpy",
    "cases": 6,
    "seed": 1,
    "threads": 1,
}
EVEN_AND_ODD = (3, 3)
REFUSED = "a launch was refused"
BROKEN = "it broke its CUDA context"


@pytest.fixture(scope="module")
def stand_ins(installed_prefix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")

    def build(name, compiler, arguments):
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{name}", "-I", installed_prefix / "include"]
        command = [compiler, *flags, *shlex.split(arguments), "-o", folder / name]
        subprocess.run(command, check=True, cwd=TESTING)

    driver = shlex.quote(str(folder / "libcuda.so.1"))
    build("libcuda.so.1", "cc", "cuda_driver.c")
    build("libcudart.so.13", "cc", f"host_cuda/cuda_runtime.c {driver}")
    # As under nvcc, the library's runtime is its own, and hidden.
    sources = "-x c++ faulty_launch.cu -x c host_cuda/cuda_runtime.c"
    build("faulty.so", "c++", f"-fvisibility=hidden -I host_cuda {sources} -x none {driver}")
    return folder


@pytest.fixture
def check(stand_ins, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stand_ins), prepend=":")

    def run(adapter, fault, **options):
        monkeypatch.setenv("FAULT", fault)
        if adapter == "lib on the host":
            monkeypatch.setenv("HOST_MEMORY", "1")
        if adapter == "caller":
            return in_new_process(OPTIONS | options)[0]
        name = f"py:{KERNEL}:rmsnorm" if adapter == "py" else f"lib:{stand_ins}/faulty.so"
        return attncheck.check(name, **OPTIONS | options).data

    return run


def in_new_process(*runs):
    """The reports of a process that serves the function itself, and may not be of use after."""
    script = (
        "import attncheck, json, runpy, sys\n"
        f"function = runpy.run_path({str(KERNEL)!r})['rmsnorm']\n"
        f"json.dump([attncheck.check(function, **one).data for one in {runs!r}], sys.stdout)"
    )
    return json.loads(subprocess.check_output([sys.executable, "-c", script]))


def count(report, outcome):
    return sum(cell["counts"].get(outcome, 0) for cell in report["gate"]["cells"])


def only_failure(report):
    assert report["verdict"] == "fail"
    (failure,) = report["gate"]["failures"]
    return failure


@pytest.mark.parametrize(
    ("adapter", "fault", "phrases"),
    [
        ("lib", "shared memory", [REFUSED, "invalid argument"]),
        ("lib", "grid", [REFUSED, "invalid configuration"]),
        ("lib on the host", "grid", [REFUSED, "invalid configuration"]),
        ("py", "shared memory", [REFUSED, "invalid argument"]),
        ("caller", "shared memory", [REFUSED, "invalid argument"]),
        ("py", "raises out of resources", [REFUSED, "Hardware limit"]),
        ("lib", "trap", [BROKEN, "illegal address"]),
        ("lib", "trap, then skip", [BROKEN]),
        ("lib on the host", "trap", [BROKEN, "illegal address"]),
        ("py", "trap", [BROKEN, "illegal address"]),
        ("py", "raises illegal access", [BROKEN, "illegal memory access"]),
    ],
)
def test_a_fault_is_named_and_spoils_no_other_case(check, adapter, fault, phrases):
    report = check(adapter, fault)
    for phrase in phrases:
        assert phrase in only_failure(report)["message"]
    assert (count(report, "pass"), count(report, "fail")) == EVEN_AND_ODD


def test_a_refusal_that_a_library_turns_into_a_skip_is_not_left_for_the_next_case(check):
    report = check("lib", "shared memory, then skip")
    assert not report["gate"]["failures"]
    assert (count(report, "pass"), count(report, "skipped")) == EVEN_AND_ODD


@pytest.mark.parametrize("fault", ["trap", "raises illegal access"])
def test_the_caller_stops_at_the_case_that_broke_its_context(check, fault):
    report = check("caller", fault)
    assert BROKEN in only_failure(report)["message"]
    assert Path(only_failure(report)["file"]).exists()
    assert count(report, "fail") == 1
    assert "py:FILE:FUNCTION" in report["gate"]["skips"][0]["reason"]


@pytest.mark.usefixtures("check")
def test_a_context_that_an_earlier_check_broke_is_not_held_against_the_next(monkeypatch):
    monkeypatch.setenv("FAULT", "trap")
    first, second = in_new_process(OPTIONS, OPTIONS | {"dims": {"C": 2}})
    assert (first["verdict"], second["verdict"]) == ("fail", "pass")


def test_a_context_that_breaks_under_an_optional_promise_leaves_no_pass(check):
    report = check("caller", "traps on NaN", property=["agreement", "visible-nan"], cases=12)
    assert [failure["fails_gate"] for failure in report["gate"]["failures"]] == [False]
    assert report["verdict"] == "inconclusive"
    assert "broke its CUDA context" in report["reason"]


def child_named(name, monkeypatch):
    script = Path(name).absolute()
    script.write_text("#!/bin/sh\nsleep 1.5\n")
    script.chmod(0o755)
    monkeypatch.setenv("CHILD", str(script))


@pytest.mark.parametrize(
    ("adapter", "fault"),
    [
        ("py", "child"),
        ("py", "triton"),
        ("py", "every shape is slow"),
        ("py", "busy"),
        ("caller", "child"),
        ("caller", "triton"),
    ],
)
def test_compiling_for_a_new_shape_is_no_hang(check, monkeypatch, adapter, fault):
    child_named("ptxas", monkeypatch)
    assert check(adapter, fault, timeout=0.5)["verdict"] == "pass"


def test_a_library_may_wait_for_a_compiler_and_for_nothing_else(compile_library, monkeypatch):
    library = compile_library(TESTING / "kernel.c", Path("kernel.so").absolute())
    monkeypatch.setenv("FAULT", "child")
    for name, verdict in (("cc1plus", "pass"), ("make", "fail")):
        child_named(name, monkeypatch)
        report = attncheck.check(f"lib:{library}", **OPTIONS | {"timeout": 0.4, "cases": 3})
        assert report.verdict == verdict, report


@pytest.mark.parametrize(
    ("adapter", "fault"), [("py", "spin"), ("caller", "spin"), ("py", "autotuner hangs")]
)
def test_a_real_hang_still_is_one(check, adapter, fault):
    report = check(adapter, fault, timeout=0.15, cases=3)
    assert "it hung" in report["gate"]["failures"][0]["message"]
