"""Quantized and latent kernels in the gate and in golden vectors."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
from cli_results import assert_exit

TESTING = Path(__file__).parent / "testing"
KERNELS = TESTING / "quantized_kernel.py"
SMALL = "--variant softmax --dim B=1..3 --dim Lq=1..9 --dim Lk=1..70 --dim Hq=1..4 --dim D=1..64"


@pytest.fixture
def check(attncheck_cli, monkeypatch):
    def run(kernel, options, fault="none", command=f"check {SMALL} --cases 40"):
        monkeypatch.setenv("FAULT", fault)
        impl = ["--impl", f"py:{KERNELS}:{kernel}", "--arrays", "numpy"]
        return attncheck_cli(*command.split(), *impl, *options.split())

    return run


def test_a_kernel_that_names_the_types_gets_them_all(check):
    result = check("any_type", "--dtype bf16 --cases 100", command=f"check {SMALL}")
    assert_exit(result, 0, r"with: .*descale_block, k_descale, k_type")
    assert_exit(result, 0, r"stored types: k=e4m3,\S*,mxfp4,nvfp4,q4_0,q8_0 v=")


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ("any_type", "--dtype f16 --dtype k=q8_0 --dtype v=q4_0 --dim Dv=32"),
        ("any_type", "--dtype f32 --dtype k=f16 --dtype v=bf16 --always v_descale"),
        ("all_fp8", "--dtype e5m2 --param descale=head"),
        ("packed", "--dtype f32 --dtype k=int8 --param descale=head --always cu_seqlens"),
        ("packed", "--dtype f16 --dtype k=q8_0 --param descale=head --always cu_seqlens"),
        ("latent", "--dtype f16"),
        ("latent", "--dtype bf16 --dtype k=e4m3 --param value_dim=8"),
    ],
)
def test_right_kernels_pass(check, kernel, options):
    assert_exit(check(kernel, options), 0)


@pytest.mark.parametrize(
    ("kernel", "options", "fault", "diagnosis"),
    [
        ("any_type", "--dtype k=e4m3 --dtype v=e4m3", "exchanged", "k_descale and v_descale exch"),
        ("latent", "", "last", "values taken from the last channels of k"),
    ],
)
def test_a_fault_is_named_and_replays(check, attncheck_cli, kernel, options, fault, diagnosis):
    result = check(kernel, f"--dtype bf16 {options}", fault)
    assert_exit(result, 1, diagnosis)
    replay = shlex.split(re.search(r"replay: attncheck (.*)", result.stdout)[1])
    assert_exit(attncheck_cli(*replay), 1)
    assert_exit(check(kernel, "", command=" ".join(replay[:2])), 0)


@pytest.mark.parametrize(
    ("fault", "types", "diagnosis"),
    [
        ("fnuz-usual-bias", "k=e4m3fnuz v=e4m3fnuz", "exponent bias of the types without fnuz"),
        ("fp8-subnormals-flushed", "k=e4m3 v=e4m3", "with subnormal codes taken as 0"),
        ("fp4-halves-exchanged", "k=mxfp4 v=mxfp4", "with the two halves of each byte exchanged"),
        ("descale-of-first-sequence", "k=int8 v=int8", "taken from the first sequence for all"),
        ("descale-in-bf16", "k=e4m3 v=e4m3", "rounded to bf16"),
        ("descale-divides", "v=e5m2", "divided by, in place of multiplied by"),
    ],
)
def test_the_usual_misreadings_are_named(attncheck_cli, fault, types, diagnosis):
    options = f"{SMALL} --cases 24 --dtype f32 " + " ".join(f"--dtype {x}" for x in types.split())
    assert_exit(attncheck_cli("check", "--impl", fault, *options.split()), 1, diagnosis)


def test_types_that_no_case_can_have_are_refused(check):
    odd_rows = check("any_type", "--dtype k=q8_0 --dim D=48", command="check")
    assert_exit(odd_rows, 2, "need a multiple of 32 channels")
    assert_exit(check("any_type", "--dtype bias=e4m3"), 2, "Quantized types are for q, k, v")
    assert_exit(check("any_type", "--dtype keys=f16"), 2, "lacks such a floating tensor")


def test_a_library_declares_its_types(attncheck_cli, compile_library, tmp_path):
    compile_library(TESTING / "quantized_kernel.c", tmp_path / "kernel.so")
    options = ["--property", "agreement", "--cases", "40"]
    result = attncheck_cli("check", "--impl", "lib:kernel.so", *options)
    assert_exit(result, 0, "--dtype f32 --dtype k=e4m3 --dtype v=e4m3")


def test_a_program_gets_blocks_and_their_name(attncheck_cli):
    options = (
        "--variant softmax --dtype f32 --dtype k=q8_0 --dtype v=q4_0 --dim Lk=1..40 --dim Lq=3"
    )
    assert_exit(attncheck_cli("golden", "generate", "suite", *options.split()), 0)
    vector = "softmax-codes-every-f32-k-q8_0-v-q4_0"
    program = f"exec:'{sys.executable}' '{KERNELS}'"
    assert_exit(
        attncheck_cli("golden", "verify", "suite", "--impl", program, "--vector", vector), 0
    )


@pytest.mark.parametrize(
    ("options", "faults"),
    [
        (
            "--dtype k=e4m3 --dtype v=e4m3 --param descale=head",
            "descales-exchanged descale-of-first-sequence fp8-subnormals-flushed e4m3-top-binade",
        ),
        ("--dtype k=q4_0 --dtype v=q4_0", "q4-neighbours q4-scale-unsigned"),
        ("--dtype k=int8 --param descale=token --always block_table", "descale-of-page-start"),
        ("--always value_dim", "latent-last-channels latent-without-rope"),
    ],
)
def test_golden_vectors_pass_loop_and_catch_faults(attncheck_cli, options, faults):
    small = "--variant softmax --dtype bf16 --dim Lk=1..40 --dim Lq=1..8 --dim D=1..32"
    assert_exit(attncheck_cli("golden", "generate", "suite", *small.split(), *options.split()), 0)
    assert len(json.loads(Path("suite/manifest.json").read_text())["vectors"]) > 30
    assert_exit(attncheck_cli("golden", "verify", "suite", "--impl", "loop"), 0)
    for fault in faults.split():
        assert_exit(attncheck_cli("golden", "verify", "suite", "--impl", fault), 1)
