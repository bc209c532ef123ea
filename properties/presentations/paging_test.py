"""Paged kernels in the gate, and in golden vectors."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from cli_results import assert_exit
from safetensors.numpy import load_file

KERNELS = Path(__file__).parent / "testing" / "paged_kernel.py"
USUAL = "--variant softmax --dtype f32 --param align=bottom_right"
SMALL = "--dim Lq=0..9 --dim Lk=0..70 --dim D=4,8 --dim Hq=1..4"


@pytest.fixture
def check(attncheck_cli, monkeypatch):
    def run(kernel, options, fault="none", command="check"):
        monkeypatch.setenv("FAULT", fault)
        impl = ["--impl", f"py:{KERNELS}:{kernel}", "--arrays", "numpy"]
        return attncheck_cli(*command.split(), *impl, *USUAL.split(), *options.split())

    return run


def gate_report():
    return json.loads(Path("attncheck-report.json").read_text())["gate"]


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ("by_table", "--always block_table"),
        ("by_table", "--always block_table --always cu_seqlens"),
        ("by_csr", "--always kv_indptr"),
        ("sequence_first", "--always block_table --layout bshd --dim S=16"),
    ],
)
def test_a_right_kernel_passes_every_property(check, kernel, options):
    assert_exit(check(kernel, f"{options} {SMALL} --cases 90 --require unused-nan"), 0)
    (coverage,) = gate_report()["coverage"]
    assert coverage["largest"]["P"] > 65536
    passed = {cell["property"] for cell in gate_report()["cells"] if cell["counts"].get("pass")}
    assert passed >= {"strides", "reuse", "linearity", "unused-nan"}


@pytest.mark.parametrize(
    ("fault", "pattern"),
    [
        ("whole last page", r"sequence \d+ gives weight .* page \d+, slot \d+, .*block_table\["),
        ("consecutive pages", r"sequence \d+ .*block_table\[\d+,[1-9]\]: page \d+, slot 0"),
        ("narrow ids", r"block_table\[\d+,\d+\]: page (6[5-9]\d\d\d), slot"),
    ],
)
def test_a_failure_names_its_place_and_replays(check, attncheck_cli, fault, pattern):
    options = f"--always block_table {SMALL} --property agreement --cases 40 --html page.html"
    result = check("by_table", options, fault)
    assert_exit(result, 1, pattern)
    assert "Page table" in Path("page.html").read_text()
    assert "block_table" in load_file(gate_report()["failures"][0]["file"])
    assert_exit(attncheck_cli(*shlex.split(gate_report()["failures"][0]["replay"])[1:]), 1, pattern)


@pytest.mark.parametrize(
    ("fault", "promise"),
    [("masks stale slots", "unused-nan"), ("follows unused entries", "unused-entries")],
)
def test_what_is_unused_may_be_touched_unless_the_promise_is_required(check, fault, promise):
    options = f"--always block_table {SMALL} --property {promise} --cases 16"
    assert_exit(check("by_table", f"{options} --require {promise}"), 0)
    assert_exit(check("by_table", options, fault), 0, promise)
    assert_exit(check("by_table", f"{options} --require {promise}", fault), 1)


def test_forked_sequences_fill_a_shared_page_differently(check):
    options = f"--always block_table {SMALL} --dim S=16 --dim B=3 --property agreement --cases 100"
    assert_exit(check("by_table", options, "one count for each page"), 1)


def test_a_library_gets_int32_tables(attncheck_cli, compile_library, tmp_path):
    library = compile_library(KERNELS.with_suffix(".c"), tmp_path / "paged.so")
    options = f"check --impl lib:{library} --always block_table --dim Lk=0..70 --cases 60"
    assert_exit(attncheck_cli(*options.split()), 0)


def test_a_kernel_that_needs_a_table_is_told_to_say_so(check):
    assert_exit(check("by_table", f"{SMALL} --cases 8"), 1, "--always block_table")


@pytest.mark.parametrize(
    ("kernel", "options", "pattern"),
    [
        ("by_csr", "--always block_table", "does not take it"),
        ("by_table", "--always blocktable", "block_table"),
        ("by_table", "--always causal --without causal", "both name causal"),
    ],
)
def test_a_need_that_cannot_be_met_is_refused(check, kernel, options, pattern):
    assert_exit(check(kernel, options), 2, pattern)


def test_always_holds_for_any_optional_argument(attncheck_cli, tmp_path):
    (tmp_path / "needy.py").write_text(
        "import attncheck\n"
        "def attention(q, k, v, sinks, softcap, cu_seqlens):\n"
        "    assert sinks is not None and softcap > 0 and cu_seqlens is not None\n"
        "    raise attncheck.Unsupported('it has all that it needs')\n"
    )
    options = f"check --impl py:needy.py:attention --arrays numpy {USUAL} --cases 40".split()
    assert_exit(attncheck_cli(*options), 1)
    assert_exit(attncheck_cli(*options, "--always", "sinks,softcap,cu_seqlens"), 2, "all that it")


def test_a_program_gets_pages_only_if_they_are_asked_for(attncheck_cli):
    program = "exec:" + shlex.join([sys.executable, str(KERNELS)])
    options = f"{USUAL} --dim Lq=1..9 --dim Lk=1..70 --cases 6 --property agreement".split()
    options += ["--without", "mask,bias,sinks,alibi_slopes,scale,softcap,window_left,window_right"]
    assert_exit(attncheck_cli("check", "--impl", program, *options, "--always=block_table"), 0)
    assert_exit(attncheck_cli("check", "--impl", program, "--impl", "loop", *options), 1)
    cells = [cell for cell in gate_report()["cells"] if cell["implementation"] == program]
    assert not any(cell["counts"].get("pass") for cell in cells)


def test_golden_vectors_are_paged_on_request(attncheck_cli, check):
    generate = f"golden generate vectors {USUAL} --always block_table"
    assert_exit(attncheck_cli(*generate.split()), 0)
    vectors = json.loads(Path("vectors/manifest.json").read_text())["vectors"]
    assert all("block_table" in load_file(f"vectors/{vector['file']}") for vector in vectors)
    assert_exit(attncheck_cli("golden", "verify", "vectors", "--impl", "loop"), 0)
    for kernel in ("by_table", "by_csr"):
        assert_exit(check(kernel, "", command="golden verify vectors"), 0)
        assert_exit(check(kernel, "", "consecutive pages", "golden verify vectors"), 1)
