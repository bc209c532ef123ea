"""A pass covers the shapes and values of real use, and everything that was named."""

import json
import re
import shlex
from pathlib import Path

import pytest

KERNELS = Path(__file__).parent / "testing" / "served_kernels.py"
SOFTMAX = "--variant softmax --param align=top_left --dim B=1n --dim Lq=1n --dim Lk=1n"
DELTA = "--variant gated_delta --dim B=1n --dim Hq=H --dim L=1n"
SMALL = "--dim Lq=1..9 --dim Lk=1..40"


@pytest.fixture
def check(attncheck_cli, monkeypatch):
    def run(kernel, fault, options, command="check"):
        monkeypatch.setenv("FAULT", fault)
        impl = f"py:{KERNELS}:{kernel}"
        return attncheck_cli(
            *command.split(), "--impl", impl, "--arrays=numpy", *shlex.split(options)
        )

    return run


def softmax(options, dtype="bf16"):
    """A dimension that the options name is no longer free."""
    named = re.findall(r"--dim (\w+)=", options)
    usual = re.sub(r"--dim (\w+)=\S+", lambda rule: "" if rule[1] in named else rule[0], SOFTMAX)
    return f"{usual} --dtype {dtype} {options}"


def assert_exit(result, status, phrase=""):
    assert result.returncode == status, result.stdout + result.stderr
    assert phrase in result.stdout


def gate_report():
    return json.loads(Path("attncheck-report.json").read_text())["gate"]


def broken_promises():
    return {failure["property"] for failure in gate_report()["failures"]}


@pytest.mark.parametrize(
    ("kernel", "fault", "options"),
    [
        ("plain", "merges with the first lse", softmax("--property agreement --cases 12")),
        ("windowed", "ignores long windows", softmax("--property agreement --cases 60")),
        ("biased", "bias times log2(e)", softmax(f"--property agreement --cases 60 {SMALL}")),
        ("trained", "grad_out in f16", softmax(f"--property gradients --cases 60 {SMALL}")),
        ("serving", "ignores cu_seqlens", softmax(f"--property agreement --cases 60 {SMALL}")),
        ("serving", "lengths in 16 bits", softmax("--property agreement --dim Lq=1 --dim D=4")),
        (
            "gated",
            "clips keys",
            f"{DELTA} --dtype bf16 --dim L=1..20 --property agreement --cases 60",
        ),
        (
            "gated",
            "decays with its neighbour",
            f"{DELTA} --dtype bf16 --dim D=64,128 --dim Dv=64 --dim N=1..8 --property agreement "
            "--cases 70",
        ),
    ],
)
def test_a_fault_of_real_use_fails_where_its_twin_passes(check, kernel, fault, options):
    assert_exit(check(kernel, "none", options), 0)
    assert_exit(check(kernel, fault, options), 1)


@pytest.mark.parametrize(("longest", "seed"), [(8192, 1), (32768, 2)])
def test_a_declared_bound_is_tried_and_shrinks_to_the_threshold(check, longest, seed):
    options = softmax(f"--dim Lk=1..{longest} --property agreement --cases 8 --seed {seed}")
    result = check("plain", "stops at 4400 keys", options)
    assert_exit(result, 1)
    assert 4400 < int(re.search(r"smallest case: .*? Lk=(\d+)", result.stdout)[1]) < 4600


def test_a_square_case_stays_within_the_stated_size(check):
    assert_exit(check("plain", "none", softmax("--dim Lk=Lq --dim Hq=1 --dim D=4 --cases 40")), 0)
    (coverage,) = gate_report()["coverage"]
    assert 1000 < coverage["largest"]["Lk"] <= 8192


def test_a_bound_past_the_stated_size_gives_no_verdict(check):
    result = check("plain", "none", softmax("--dim Lk=Lq --dim Lq=1,65536 --cases 4"))
    assert_exit(result, 2, "too large without --large")


def test_a_negative_scale_fails_unless_it_is_ruled_out(check):
    options = softmax(f"--property agreement --cases 60 {SMALL}")
    assert_exit(check("plain", "maximum before scale", options), 1, "negative-scale")
    result = check("plain", "maximum before scale", f"{options} --without negative-scale")
    assert_exit(result, 0, "--without negative-scale")


def test_only_reading_a_blocks_tail_breaks_unused_nan(check):
    options = softmax("--dim Lq=1 --dim Lk=1..99 --property unused-nan --cases 20", "f16")
    assert_exit(check("padded", "none", options), 0)
    assert broken_promises() == set()
    assert_exit(check("padded", "reads whole blocks", options), 0, "unused-nan")
    assert broken_promises() == {"unused-nan"}
    assert_exit(check("padded", "reads whole blocks", f"{options} --require unused-nan"), 1)


def test_a_swallowed_nan_is_reported(check):
    options = softmax(f"--cases 60 {SMALL}")
    assert_exit(check("plain", "none", options), 0)
    assert "visible-nan" not in broken_promises()
    assert_exit(check("plain", "reads NaN as 0", options), 0, "visible-nan")
    assert "visible-nan" in broken_promises()


def test_an_empty_row_may_be_any_finite_value_only_if_that_is_declared(check):
    options = softmax(f"--cases 80 {SMALL}", "f16")
    assert_exit(check("masked", "none", options), 1, "empty_rows=any")
    assert_exit(check("masked", "none", f"{options} --param empty_rows=any"), 0)
    assert_exit(check("masked", "empty rows are NaN", f"{options} --param empty_rows=any"), 1)


@pytest.mark.parametrize(
    ("fault", "options", "phrase"),
    [
        ("skips all with keys", "--dim Lk=0..40", "not written yet"),
        ("skips D=128", "--dim D=64,128", "D=128 was named"),
        ("skips f16", "--dtype f16", "f16 was named"),
        ("skips NaN", "--require visible-nan", "visible-nan was named"),
    ],
)
def test_what_is_skipped_gives_no_verdict(check, fault, options, phrase):
    options = softmax(f"{SMALL} --cases 20 {options}")
    assert_exit(check("plain", "none", options), 0)
    assert_exit(check("plain", fault, options), 2, phrase)


def test_skipping_every_long_row_gives_no_verdict(check):
    options = softmax("--dim Lq=1,2 --dim Hq=1 --dim D=4 --property agreement --cases 100")
    assert_exit(check("plain", "skips long rows", options), 2, "Lk past 1024")
    assert_exit(check("plain", "skips long rows", options.replace("Lk=1n", "Lk=1..1024")), 0)


def test_a_kernel_may_refuse_a_decay_for_each_channel(check):
    options = f"{DELTA} --dtype bf16 --dim L=1..9 --dim D=4 --property agreement --cases 120"
    assert_exit(check("gated", "one decay for each head", options), 0, "channel-decay")
    assert_exit(check("gated", "one decay for each head", f"{options} --without channel-decay"), 0)
    assert gate_report()["skips"] == []


def test_a_declared_limit_passes_and_is_repeated(check):
    result = check("plain", "skips D=128", softmax(f"{SMALL} --cases 20 --dim D=64"))
    assert_exit(result, 0, "only within the declared limits")
    assert "--dim D=64" in result.stdout


def test_golden_vectors_that_are_skipped_give_no_verdict(attncheck_cli, check):
    selection = "--variant softmax --param align=top_left --dtype f16 --dtype bf16 --dim D=64,128"
    assert attncheck_cli("golden", "generate", "vectors", *selection.split()).returncode == 0
    assert_exit(check("plain", "none", selection, "golden verify vectors"), 0)
    assert_exit(check("plain", "skips f16", selection, "golden verify vectors"), 2, "f16")
    assert_exit(check("plain", "skips D=128", selection, "golden verify vectors"), 2, "D=128")
