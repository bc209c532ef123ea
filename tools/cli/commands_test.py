"""The commands as a user runs them: exit statuses, files and messages."""

import json
import re
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

VECTORS = Path(__file__).parents[2] / "testdata" / "vectors"
CASE = VECTORS / "softmax-everything.safetensors"


def test_run_writes_a_result_that_compare_passes(attncheck_cli, tmp_path):
    assert attncheck_cli("run", CASE, "--impl", "reference", "-o", "f64").returncode == 0
    assert attncheck_cli("run", CASE, "--impl", "loop", "-o", "f32").returncode == 0
    assert load_file(tmp_path / "f64")["out"].dtype == "float64"
    assert load_file(tmp_path / "f32")["out"].dtype == "float32"

    arguments = ["--output", "f64", "--output", "f32", "--impl", "eigen", "--report", "r.json"]
    assert attncheck_cli("compare", CASE, *arguments).returncode == 0
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["format"], report["verdict"]) == (1, "pass")
    assert len(report["comparisons"][0]["distances"]) == 6


def test_distances_leave_out_the_rows_that_are_not_judged(attncheck_cli, tmp_path):
    case = VECTORS / "rope.safetensors"
    attncheck_cli("run", case, "--impl", "loop", "-o", "right")
    spoilt = load_file(tmp_path / "right")["out"].copy()
    spoilt[:, :, 0] += 1
    save_file({"out": spoilt}, tmp_path / "spoilt")

    def distance(rows):
        outputs = ["--output", "right", "--output", "spoilt"]
        attncheck_cli("compare", case, *outputs, "--rows", rows, "--report", "r.json")
        report = json.loads((tmp_path / "r.json").read_text())
        return report["comparisons"][0]["distances"][0]["max_difference"]

    assert distance("1..2") == 0
    assert distance("0..2") == pytest.approx(1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["compare", "absent.safetensors"], "absent.safetensors"),
        (["compare", CASE, "--impl", "lop"], "did you mean 'loop'"),
        (["compare", CASE, "--param", "softcap=3"], "conflicts"),
        (["compare", CASE, "--dtype", "f8"], "unknown dtype"),
        (["compare", CASE, "--rows", "5..99"], "outside Lq=7"),
        (["compare", CASE, "--output", VECTORS / "rope.safetensors"], "unknown output"),
        (["run", CASE, "--impl", "loop", "-o", "no/folder/out"], "cannot write"),
        (["check", "--variant", "sofmax"], "did you mean 'softmax'"),
        (["check", "--variant", "rope", "--property", "causality"], "applies to none"),
        (["check", "--param", "softcap=-1"], "not negative"),
        (["check", "--dim", "Dk=4"], "unknown dimension"),
        (["check", "--shard", "0/2"], "from 1 to N"),
        (["check", "--cases", "0"], "--cases"),
        (["frobnicate"], "frobnicate"),
    ],
)
def test_bad_input_exits_2_with_the_cause_and_writes_nothing(
    attncheck_cli, tmp_path, arguments, cause
):
    result = attncheck_cli(*arguments)
    assert result.returncode == 2
    assert cause in result.stderr
    assert not list(tmp_path.iterdir())


def test_an_input_is_never_overwritten(attncheck_cli, tmp_path):
    (tmp_path / "case").write_bytes(CASE.read_bytes())
    assert attncheck_cli("run", "case", "--impl", "loop", "-o", "./case").returncode == 2
    assert (tmp_path / "case").read_bytes() == CASE.read_bytes()


def test_the_printed_replay_command_fails_again_and_passes_with_a_right_kernel(
    attncheck_cli, tmp_path
):
    arguments = ["--variant", "softmax", "--cases", "40", "--failures", "my failures"]
    assert attncheck_cli("check", "--impl", "always-top-left", *arguments).returncode == 1
    failure = json.loads((tmp_path / "attncheck-report.json").read_text())["gate"]["failures"][0]
    assert attncheck_cli(*shlex.split(failure["replay"])[1:]).returncode == 1
    assert attncheck_cli("replay", failure["file"], "--impl", "loop").returncode == 0


def test_ctrl_c_leaves_an_inconclusive_report(attncheck_program, tmp_path):
    command = [attncheck_program, "check", "--cases", "1000000", "--variant", "rope"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
        status = Path(f"/proc/{process.pid}/status")
        while (
            not int(status.read_text().split("SigCgt:")[1].split()[0], 16) & 1 << signal.SIGINT - 1
        ):
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 2
    report = json.loads((tmp_path / "attncheck-report.json").read_text())
    assert (report["verdict"], report["reason"]) == ("inconclusive", "interrupted")


def test_ctrl_c_gives_up_a_case_that_would_take_many_minutes(attncheck_program, tmp_path):
    options = "--impl loop --variant softmax --dtype f32 --property agreement --cases 1 --large"
    sizes = ["B=1", "Hq=1", "Lq=40000", "Lk=Lq", "D=128", "Dv=D"]
    command = [attncheck_program, "check", *options.split(), *(f"--dim={size}" for size in sizes)]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
        try:
            # Generating the case takes less than this many ticks of the CPU.
            while int(Path(f"/proc/{process.pid}/stat").read_text().split()[13]) < 50:
                assert process.poll() is None
                time.sleep(0.02)
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=60) == 2
        finally:
            process.kill()
    assert json.loads((tmp_path / "attncheck-report.json").read_text())["reason"] == "interrupted"


def test_the_docs_name_every_option(attncheck_cli):
    page = (VECTORS.parents[1] / "docs" / "commands.md").read_text()
    commands = re.findall(r"^\| `([a-z ]*[a-z])", page.split("## Exit status")[0], re.MULTILINE)
    assert {"check", "golden verify", "list"} <= set(commands)
    # The others are the Python package's, and have pages of their own.
    for command in set(commands) - {"kernelbench", "trace", "watch"}:
        help_text = attncheck_cli(*command.split(), "--help").stdout.split("Examples:")[0]
        for option in set(re.findall(r"--[a-z]+", help_text)) - {"--help"}:
            assert f"`{option}" in page, f"{command} {option}"


def test_a_run_to_which_no_case_applies_says_why(attncheck_cli):
    result = attncheck_cli(
        "check", "--impl", "simd", "--variant", "rope", "--property", "gradients"
    )
    assert result.returncode == 2
    assert "a backward pass" in result.stdout


def test_list_shows_that_no_original_variant_has_lost_a_part(attncheck_cli):
    listing = attncheck_cli("list").stdout.split("\nImplementations")[0]
    entries = re.findall(r"^  (\w+): .*\n.*\n.*\n(?:    absent: (.*))?", listing, re.MULTILINE)
    cores = ["softmax", "linear", "gated_delta", "rope", "axial_contract"]
    layers = ["rmsnorm", "swiglu", "fractal", "hybrid", "transformer_layer", "axial"]
    absent = dict.fromkeys(cores, "") | dict.fromkeys(layers, "closed-form budget")
    assert absent.items() <= dict(entries).items()
