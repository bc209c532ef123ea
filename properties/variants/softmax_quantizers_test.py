"""Contracts that quantize inside, on kernels that share no code with the controls."""

import re
from pathlib import Path

import pytest

KERNELS = Path(__file__).parent / "testing" / "quantizing_kernel.py"
SHORT = "--variant softmax --dim Lq=1..70 --dim Lk=1..4400 --dim B=1..2 --dim Hq=1..4 --cases 12"
FA3 = f"{SHORT} --dtype e4m3 --param descale=head"


@pytest.fixture
def check(attncheck_cli):
    def run(kernel, options, status, pattern=""):
        result = attncheck_cli("check", "--impl", f"py:{KERNELS}:{kernel}", *options.split())
        assert result.returncode == status, result.stdout + result.stderr
        assert re.search(pattern, result.stdout + result.stderr), result.stdout + result.stderr

    return run


def test_fp8_weights_pass_their_contract(check):
    check("fa3", f"{FA3} --precision fp8", 0)


@pytest.mark.peer
def test_fp8_weights_fail_by_default_and_are_told_what_to_say(check):
    check("fa3", FA3, 1, r"rounds its weights to e4m3.*--precision fused,weights=e4m3\n")


@pytest.mark.peer
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("key_dropped", "exact"),
        ("key_descale_off", "exact"),
        ("value_descale_off", r"the right one times 0\.98"),
    ],
)
def test_small_faults_fail_the_fp8_contract(check, fault, said):
    check(f"fa3_{fault}", f"{FA3} --precision fp8", 1, said)


@pytest.mark.peer
def test_int8_scores_pass_their_contract_and_are_told_of_it(check):
    check("sage", f"{SHORT} --dtype f16 --precision int8", 0)
    check("sage", f"{SHORT} --dtype f16", 1, "--precision fused,q=int8,k=int8")


@pytest.mark.peer
@pytest.mark.parametrize("kernel", ["rounds_its_scores", "rounds_its_running_sum"])
def test_a_kernel_that_rounds_to_16_bits_is_not_advised_8(attncheck_cli, kernel):
    impl = f"py:{KERNELS.with_name('rounding_kernel.py')}:{kernel}"
    options = "--arrays numpy --variant softmax --dtype bf16 --param align=top_left"
    result = attncheck_cli("check", "--impl", impl, *options.split())
    assert result.returncode == 1
    assert not re.search(r"--precision \S*(e4m3|e5m2|fp8|int8)", result.stdout), result.stdout


def test_gradients_are_refused(attncheck_cli):
    result = attncheck_cli("check", "--impl", "loop", "--precision", "fp8", "--gradients")
    assert result.returncode == 2
    assert "no gradient has a budget under fp8" in result.stderr
