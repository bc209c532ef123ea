"""Standard output and reports that cannot be written."""

import subprocess

import pytest

CHECK = "check --impl eigen --variant rope --dtype f32 --cases 2"


@pytest.fixture
def shell(attncheck_program):
    def run(line):
        command = ["sh", "-c", f'"$0" {line}', attncheck_program]
        return subprocess.run(command, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("command", [CHECK, "--version", "golden generate v --variant rmsnorm"])
@pytest.mark.parametrize("redirection", ["> /dev/full", ">&-"])
def test_an_unwritable_standard_output_is_no_pass(shell, command, redirection):
    result = shell(f"{command} {redirection}")
    assert result.returncode == 2
    assert "cannot write" in result.stderr


def test_an_unwritable_standard_error_changes_no_status(shell):
    assert shell(f"{CHECK} --untrusted 2> /dev/full").returncode == 0
    assert shell("check --variant none 2> /dev/full").returncode == 2


def test_a_report_that_finds_the_disk_full_does_not_cost_the_summary(shell):
    result = shell(f"{CHECK} --report /dev/full")
    assert result.returncode == 2
    assert "2 cases with" in result.stdout
    assert "No space left" in result.stderr
