"""Kernels with memory, --large and --untrusted, through each adapter."""

import json
import re
import shlex
from pathlib import Path

import pytest

TESTING = Path(__file__).parent / "testing"
RMSNORM = shlex.split(
    "--variant rmsnorm --dtype f32 --param epsilon=1e-6 --dim B=1n --dim L=2..6 --dim C=3,4 "
    "--arrays numpy --threads 1"
)
SOFTMAX = shlex.split(
    "--variant softmax --dtype f32 --dim B=1,2 --dim Lq=1..8 --dim Lk=2..8 --dim D=4 --dim Dv=4 "
    "--arrays numpy --threads 1"
)
BOTH = ["py", "lib"]


@pytest.fixture(scope="module")
def kernels(compile_library, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lib")
    return {
        "py": [f"py:{TESTING}/stateful.py:rmsnorm", *RMSNORM],
        "lib": [f"lib:{compile_library(TESTING / 'stateful.c', folder / 'kernel.so')}", *RMSNORM],
        "softmax": [f"py:{TESTING}/stateful.py:softmax", *SOFTMAX],
    }


@pytest.fixture
def check(attncheck_cli, kernels, monkeypatch):
    def run(kernel, fault, options):
        monkeypatch.setenv("FAULT", fault)
        return attncheck_cli("check", "--impl", *kernels[kernel], *shlex.split(options))

    return run


@pytest.fixture
def stand_in_gpu(compile_library, tmp_path, monkeypatch):
    compile_library(TESTING / "cuda_driver.c", tmp_path / "libcuda.so.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("DEVICE", "cuda")


def assert_passes(result):
    assert result.returncode == 0, result.stdout + result.stderr


def assert_fails(result, phrase):
    assert result.returncode == 1, result.stdout + result.stderr
    assert phrase in result.stdout


def printed_replay(result):
    return shlex.split(re.search("replay: attncheck (.*)", result.stdout)[1])


REUSE = "--property reuse --cases 4"


@pytest.mark.parametrize("kernel", [*BOTH, "softmax"])
def test_a_kernel_without_memory_passes(check, kernel):
    assert_passes(check(kernel, "none", REUSE))


@pytest.mark.parametrize(
    ("kernel", "fault", "phrase"),
    [
        ("py", "cache by address", "new contents at the same addresses"),
        ("lib", "cache by address", "new contents at the same addresses"),
        ("softmax", "cache by address", "the 'out' of an earlier call"),
        ("py", "cache by identity", "new contents at the same addresses"),
        ("py", "overwrite earlier", "it overwrote the 'out' that an earlier call returned"),
    ],
)
def test_what_a_kernel_remembers_fails_and_replays(check, attncheck_cli, kernel, fault, phrase):
    result = check(kernel, fault, REUSE)
    assert_fails(result, phrase)
    assert_fails(attncheck_cli(*printed_replay(result)), phrase)


def test_a_library_may_not_write_to_an_earlier_call(check):
    result = check("lib", "overwrite earlier", "--property reuse --cases 1")
    assert_fails(result, "an earlier call")


def test_memory_is_kept_and_watched_on_a_gpu(check, stand_in_gpu):
    assert_passes(check("lib", "none", REUSE))
    assert_fails(check("lib", "cache by address", REUSE), "at the same addresses")


def test_a_wrong_rerun_is_a_failure_and_not_a_finding(check):
    result = check("softmax", "garbage on repeat", "--cases 60 --dim Hq=1,2")
    assert_fails(result, "FAIL  softmax · determinism")


def test_an_output_that_comes_only_sometimes_is_reported(check):
    options = "--property agreement --cases 16 --seed 0"
    assert "returned lse in only" not in check("softmax", "none", options).stdout
    result = check("softmax", "lse for short rows", options)
    assert_passes(result)
    assert "returned lse in only" in result.stdout
    assert_fails(check("softmax", "lse for short rows", options + " --untrusted"), "lse in only")


@pytest.mark.parametrize("kernel", BOTH)
def test_a_small_allocation_is_filled_with_garbage(check, kernel):
    result = check(kernel, "unzeroed sum", "--property agreement --cases 6")
    assert_fails(result, "nan")
    (cell,) = json.loads(Path("attncheck-report.json").read_text())["gate"]["cells"]
    assert cell["counts"].get("pass", 0) == 0


@pytest.mark.parametrize("kernel", BOTH)
def test_large_states_its_memory_and_passes_a_right_kernel(check, kernel):
    result = check(kernel, "none", "--large --cases 2")
    assert_passes(result)
    assert "GiB" in result.stderr
    cells = json.loads(Path("attncheck-report.json").read_text())["gate"]["cells"]
    passed = {cell["property"] for cell in cells if cell["counts"].get("pass")}
    assert passed >= {"large-offsets", "large-grids"}


@pytest.mark.parametrize(
    ("kernel", "fault", "phrase"),
    [
        *((kernel, "int32 offset", "past 2^31") for kernel in [*BOTH, "softmax"]),
        *((kernel, "uint32 offset", "past 2^32") for kernel in BOTH),
        *((kernel, "16-bit grid", "more than 65,535 batch items") for kernel in BOTH),
    ],
)
def test_a_narrow_index_fails_only_under_large(check, attncheck_cli, kernel, fault, phrase):
    assert_passes(check(kernel, fault, "--cases 2"))
    result = check(kernel, fault, "--cases 2 --large")
    assert_fails(result, phrase)
    assert attncheck_cli(*printed_replay(result)).returncode == 1


def test_what_does_not_fit_on_a_gpu_is_skipped(check, stand_in_gpu):
    options = "--property large-offsets --cases 2"
    assert_fails(check("lib", "int32 offset", options), "past 2^31")
    assert "the GPU has no room" in check("lib", "none", options).stdout


UNTRUSTED = "--untrusted --property agreement --cases 2"


def test_untrusted_draws_a_fresh_seed_and_says_it(check):
    seeds = set()
    for _ in range(2):
        result = check("lib", "none", UNTRUSTED)
        seed = json.loads(Path("attncheck-report.json").read_text())["seed"]
        assert f"--seed {seed} repeats" in result.stderr
        seeds.add(seed)
    assert len(seeds) == 2
    assert "must share one" in check("lib", "none", UNTRUSTED + " --shard 1/2").stderr


def test_untrusted_says_that_it_is_no_sandbox(check):
    assert "no sandbox" in check("lib", "none", UNTRUSTED + " --seed 1").stderr


@pytest.mark.parametrize("kernel", BOTH)
def test_work_left_on_a_thread_fails_under_untrusted(check, kernel):
    options = "--untrusted --property agreement --cases 1 --seed 1"
    assert_passes(check(kernel, "joined thread", options))
    assert_fails(check(kernel, "late thread", options), "changed after it had returned")


def test_work_left_on_another_stream_fails_under_untrusted(check, stand_in_gpu):
    assert_passes(check("lib", "none", UNTRUSTED + " --seed 1"))
    assert_passes(check("lib", "other stream", "--property agreement --cases 2"))
    assert_fails(check("lib", "other stream", UNTRUSTED + " --seed 1"), "on a stream")


def test_a_lazy_result_fails_under_untrusted(check):
    assert_passes(check("py", "lazy", "--property agreement --cases 2"))
    assert_fails(check("py", "lazy", UNTRUSTED + " --seed 1"), "may put its work off")
