"""cache_append, whose pools are updated in place, through each adapter and command."""

import json
import re
import shlex
import sys
from pathlib import Path

import attncheck
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

TESTING = Path(__file__).parent / "testing"
VECTOR = Path(__file__).parents[2] / "testdata" / "vectors" / "cache-append.safetensors"
APPEND = shlex.split("--variant cache_append --dtype f32 --threads 1")


def function(name):
    return ["--impl", f"py:{TESTING}/append.py:{name}", "--arrays", "numpy"]


def program(manner):
    return ["--impl", f"exec:{sys.executable} {TESTING}/append.py {manner}"]


@pytest.fixture(scope="module")
def library(compile_library, tmp_path_factory):
    path = tmp_path_factory.mktemp("lib") / "append.so"
    return ["--impl", f"lib:{compile_library(TESTING / 'append.c', path)}"]


def reshape_and_cache_flash(k, v, k_cache, v_cache, slot_mapping):
    kept = slot_mapping >= 0
    pages, offsets = slot_mapping[kept] // k_cache.shape[1], slot_mapping[kept] % k_cache.shape[1]
    k_cache[pages, offsets] = k[kept]
    v_cache[pages, offsets] = v[kept]


def small_case():
    generator = torch.Generator().manual_seed(0)
    shapes = {"k": (3, 2, 4), "v": (3, 2, 5), "k_cache": (4, 3, 2, 4), "v_cache": (4, 3, 2, 5)}
    case = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    case["k_cache"][0, 0, 0, :2] = torch.tensor([-0.0, torch.nan])
    return case | {"slot_mapping": torch.tensor([7, -1, 2], dtype=torch.int32)}


def appended(case):
    after = {name: tensor.clone() for name, tensor in case.items()}
    reshape_and_cache_flash(**after)
    return {name: after[name] for name in ("k_cache", "v_cache")}


@pytest.mark.parametrize("name", ["in_place", "as_tuple", "as_dict"])
def test_a_function_may_write_the_pools_or_return_them(attncheck_cli, name):
    result = attncheck_cli(
        "check", *function(name), *APPEND, "--cases", "24", "--untrusted", "--seed", "1"
    )
    assert result.returncode == 0, result.stdout


def test_a_pytorch_function_is_recognized_by_its_arguments():
    report = attncheck.check(reshape_and_cache_flash, dtype="bf16", layout="bshd", cases=40)
    assert report.passed, report
    assert "cache_append" in str(report)


@pytest.mark.parametrize("manner", ["in-place", "returns"])
def test_a_program_may_write_the_case_file_or_a_result(attncheck_cli, manner):
    result = attncheck_cli("compare", VECTOR, *program(manner))
    assert result.returncode == 0, result.stdout


def test_a_program_that_does_nothing_fails(attncheck_cli):
    result = attncheck_cli("compare", VECTOR, "--impl", "exec:true")
    assert result.returncode == 1
    assert "k_cache is unchanged" in result.stdout


def test_a_program_gets_the_variant_only_if_it_is_named(attncheck_cli, tmp_path):
    def variants_sent(*options):
        skip = "exec:sh -c 'exit 77'"
        attncheck_cli(
            "check",
            "--impl",
            skip,
            "--dtype",
            "f32",
            "--cases",
            "1",
            "--report",
            "r.json",
            *options,
        )
        cells = json.loads((tmp_path / "r.json").read_text())["gate"]["cells"]
        return {cell["variant"] for cell in cells}

    by_default = variants_sent()
    assert "axial" in by_default
    assert "cache_append" not in by_default
    assert variants_sent("--variant", "cache_append") == {"cache_append"}


def test_a_library_writes_the_pools_in_place(attncheck_cli, library):
    options = shlex.split("--dtype f16 --dim T=0..40 --dim D=4,9 --dim Dv=5 --cases 16 --large")
    result = attncheck_cli("check", *library, *options)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("fault", "option", "message"),
    [
        ("negative slot", "outputs-written", "it wrote outside 'v_cache'"),
        ("clears tokens", "inputs-unchanged", "it changed its input 'k'"),
        ("writes a gap", "strides", "it wrote outside '"),
        ("narrow offset", "large-offsets", "past 2^32"),
    ],
)
def test_a_library_may_write_nothing_else(
    attncheck_cli, library, monkeypatch, fault, option, message
):
    monkeypatch.setenv("FAULT", fault)
    sizes = shlex.split("--dim T=1..9 --dim D=4 --dim Dv=4 --dim Hkv=2 --cases 12")
    result = attncheck_cli("check", *library, *APPEND, *sizes, "--property", option)
    assert result.returncode == 1
    assert re.sub("[kv]_cache", "pool", message) in re.sub("[kv]_cache", "pool", result.stdout)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("drops_its_result", "k_cache is unchanged throughout"),
        ("returns_one_pool", "Write to k_cache and v_cache and return None"),
        ("slots_before_heads", "try --layout bshd"),
    ],
)
def test_a_failure_is_explained_and_replays(attncheck_cli, name, message):
    options = ["--cases", "8", "--property", "agreement"]
    result = attncheck_cli("check", *function(name), *APPEND, *options)
    assert result.returncode == 1
    assert message in result.stdout
    saved = re.search(r"attncheck replay (\S+)", result.stdout)[1]
    again = attncheck_cli("replay", saved, *function(name))
    assert again.returncode == 1
    assert message in again.stdout
    assert attncheck_cli("replay", saved, *function("in_place")).returncode == 0


def test_run_writes_both_pools(attncheck_cli, tmp_path):
    assert (
        attncheck_cli("run", VECTOR, *function("in_place"), "-o", "r.safetensors").returncode == 0
    )
    result, stored = load_file(tmp_path / "r.safetensors"), load_file(VECTOR)
    assert result.keys() == {"k_cache", "v_cache"}
    for name, pool in result.items():
        assert np.array_equal(pool, stored[f"expected.{name}"])
        np.save(tmp_path / f"{name}.npy", pool)
    outputs = ["--output", "k_cache.npy", "--output", "v_cache.npy"]
    assert attncheck_cli("compare", VECTOR, *outputs).returncode == 0

    half = attncheck_cli("compare", VECTOR, *outputs[:2])
    assert half.returncode == 2
    assert "no tensor 'v_cache'" in half.stderr
    single = attncheck_cli("run", VECTOR, "--impl", "loop", "-o", "r.npy")
    assert single.returncode == 2
    assert "Write .npz" in single.stderr


def test_python_runs_it_and_leaves_the_callers_pools():
    case = small_case()
    for impl in ("simd", reshape_and_cache_flash):
        result = attncheck.run("cache_append", case, impl=impl, layout="bshd")
        for name, pool in appended(case).items():
            assert torch.equal(result[name].view(torch.int32), pool.view(torch.int32))
    assert torch.equal(case["v_cache"], small_case()["v_cache"])


@pytest.mark.parametrize("channel", [0, 1], ids=["zero", "nan"])
def test_compare_sees_one_bit_of_a_stale_slot(channel):
    case = small_case()
    pools = appended(case)
    assert attncheck.compare("cache_append", case, pools, layout="bshd").passed
    pools["k_cache"].view(torch.int32)[0, 0, 0, channel] ^= 1 if channel else -(2**31)
    report = attncheck.compare("cache_append", case, pools, layout="bshd")
    assert not report.passed
    assert "slot 0 (page 0, offset 0) of k_cache is in no entry of slot_mapping" in str(report)
    assert attncheck.compare("cache_append", case, pools, layout="bshd", heads="1").passed


def test_compare_takes_a_result_that_was_widened():
    case = {name: x.bfloat16() if x.is_floating_point() else x for name, x in small_case().items()}
    pools = {name: pool.float() for name, pool in appended(case).items()}
    assert attncheck.compare("cache_append", case, pools, layout="bshd").passed
    pools["k_cache"][0, 0, 0, 0] = 0.0
    assert not attncheck.compare("cache_append", case, pools, layout="bshd").passed


def test_compare_refuses_the_inputs_own_memory_as_the_result():
    case = small_case()
    reshape_and_cache_flash(**case)
    pools = {name: case[name] for name in ("k_cache", "v_cache")}
    with pytest.raises(ValueError, match="a copy from before the call"):
        attncheck.compare("cache_append", case, pools, layout="bshd")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slot_mapping": torch.tensor([0, 12, 1])}, r"slot_mapping\[1\] = 12 is past the pool"),
        ({"slot_mapping": torch.tensor([5, -1, 5])}, r"\[2\] = 5 .* slot_mapping\[0\]"),
        ({"slot_mapping": torch.tensor([0, 1, 2**62])}, r"'slot_mapping'.* at \[2\]"),
        ({"k": torch.zeros(3, 2, 4).half()}, "'k_cache': expected the type of 'k'"),
        ({"grad_out": torch.zeros(4, 2, 3, 4)}, "grad_out"),
    ],
)
def test_a_bad_case_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        attncheck.run("cache_append", small_case() | change, layout="bshd")


def test_golden_vectors_judge_a_kernel_and_saved_results(attncheck_cli, library, tmp_path):
    assert attncheck_cli("golden", "generate", "suite", *APPEND).returncode == 0
    assert attncheck_cli("golden", "verify", "suite", *library).returncode == 0
    (tmp_path / "mine").mkdir()
    for file in (tmp_path / "suite").glob("*.safetensors"):
        stored = load_file(file)
        pools = {name: stored[f"expected.{name}"] for name in ("k_cache", "v_cache")}
        # Adding 0 changes only the sign of -0.
        save_file({name: pool + 0.0 for name, pool in pools.items()}, tmp_path / "mine" / file.name)
    result = attncheck_cli("golden", "verify", "suite", "--results", "mine")
    assert result.returncode == 1
    assert set(re.findall(r"cache_append-[\w-]+", result.stdout)) == {
        "cache_append-negative-zero-f32"
    }
