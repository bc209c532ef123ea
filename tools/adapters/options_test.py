"""What a user's kernel is given, and how one that cannot be loaded is refused."""

import json
import shlex
from pathlib import Path

import pytest
from safetensors import safe_open

VECTORS = Path(__file__).parents[2] / "testdata" / "vectors"
QUICK = shlex.split("--variant softmax --arrays numpy --cases 24 --dim Lq=1..40 --dim Lk=1..40")
KERNELS = """
import json
import numpy as np

def plain(q, k, v, scale, score_type=np.float64):
    k, v = (np.repeat(x.astype(np.float64), q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = (scale * q.astype(np.float64) @ k.swapaxes(2, 3)).astype(score_type).astype(float)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    return (weights / weights.sum(-1, keepdims=True) @ v).astype(q.dtype)

def sequence_first(q, k, v, scale):
    return plain(*(x.swapaxes(1, 2) for x in (q, k, v)), scale).swapaxes(1, 2)

def only_out_swapped(q, k, v, scale):
    return plain(q, k, v, scale).swapaxes(1, 2)

def narrow_scores(q, k, v, scale):
    return plain(q, k, v, scale, np.float16)

def in_place(q, k, v, scale, out):
    out[...] = plain(q, k, v, scale)

def wrong_and_logged(q, k, v, causal, scale):
    with open("shapes", "a") as log:
        print(json.dumps(q.shape), file=log)
    return plain(q, k, v, scale)

def takes_anything(q, k, v, scale, **others):
    assert not others
    return plain(q, k, v, scale)

def always_raises(q, k, v):
    raise ValueError

def raises_without_keys(q, k, v, scale):
    k.max()
    return plain(q, k, v, scale)

def skips_for_two_reasons(q, k, v, scale):
    if q.shape[2] in (3, 5, 7, 9):
        raise NotImplementedError("these queries are too few")
    if k.shape[2] == 1:
        raise NotImplementedError("one key is not enough")
    return plain(q, k, v, scale)

def misnamed(query, k, v): ...
def ambiguous(q, k, v): ...
"""


@pytest.fixture
def check(attncheck_cli, tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)
    return lambda name, *options: attncheck_cli(
        "check", "--impl", f"py:kernels.py:{name}", *options
    )


def test_a_summary_says_what_it_counts_and_gives_every_reason_for_skips(check):
    shown = check("skips_for_two_reasons", *QUICK).stdout
    for phrase in ["cases with several checks each", "checks passed", "cases judged"]:
        assert phrase in shown
    assert "these queries are too few" in shown
    assert "one key is not enough" in shown


def test_the_names_that_a_kernel_may_take_are_listed_once(check):
    assert check("misnamed", *QUICK).stderr.count("grad_out") == 1


def test_dim_holds_for_every_call_also_while_shrinking_and_diagnosing(check, tmp_path):
    options = "--variant softmax --arrays numpy --dtype f32 --cases 30 --param align=top_left"
    rules = "--dim D=64,128 --dim Lq=128n"
    assert check("wrong_and_logged", *options.split(), *rules.split()).returncode == 1

    failures = json.loads((tmp_path / "attncheck-report.json").read_text())["gate"]["failures"]
    assert any(failure["original"] and "Lq=128 " in failure["smallest"] for failure in failures)
    shapes = [json.loads(line) for line in (tmp_path / "shapes").read_text().splitlines()]
    assert {size for *_, size in shapes} == {64, 128}
    assert all(length > 0 and length % 128 == 0 for *_, length, _ in shapes)


@pytest.mark.parametrize(
    ("kernel", "layout"), [("sequence_first", "bshd"), ("only_out_swapped", "out=bshd")]
)
def test_a_kernel_passes_only_in_its_own_layout(check, kernel, layout):
    assert check(kernel, *QUICK, "--dtype", "f32", "--layout", layout).returncode == 0
    assert check(kernel, *QUICK, "--dtype", "f32").returncode == 1


def test_a_layout_that_was_given_wrongly_is_advised_against(check):
    result = check("plain", *QUICK, "--dtype", "f32", "--layout", "bshd", "--dim", "Lk=Lq")
    assert "leave out --layout bshd" in result.stdout.lower()
    assert "try --layout bshd" not in result.stdout


@pytest.mark.parametrize("is_installed", [False, True])
def test_a_kernels_file_may_have_the_name_of_a_package(check, tmp_path, monkeypatch, is_installed):
    # As transformers looks for the package `kernels`, and uses it if it is installed.
    start = "import importlib.util\nimportlib.util.find_spec('kernels')\n"
    if is_installed:
        (tmp_path / "site" / "kernels").mkdir(parents=True)
        (tmp_path / "site" / "kernels" / "__init__.py").write_text("Device = None")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
        start += "from kernels import Device\n"
    (tmp_path / "kernels.py").write_text(start + KERNELS)
    assert check("plain", *QUICK, "--dtype", "f32").returncode == 0


def test_a_replay_keeps_the_layout(check, attncheck_cli, tmp_path):
    assert check("plain", *QUICK, "--dtype", "f32", "--layout", "bshd").returncode == 1
    failure = json.loads((tmp_path / "attncheck-report.json").read_text())["gate"]["failures"][0]
    assert attncheck_cli(*shlex.split(failure["replay"])[1:]).returncode == 1
    mended = failure["replay"].replace(":plain", ":sequence_first")
    assert attncheck_cli(*shlex.split(mended)[1:]).returncode == 0


def test_precision_decides_whether_16_bit_scores_pass(check):
    options = [*QUICK, "--dtype", "f32"]
    assert check("narrow_scores", *options).returncode == 1
    assert check("narrow_scores", *options, "--precision", "strict,score=f16").returncode == 0


@pytest.mark.parametrize("kernel", ["in_place", "takes_anything"])
def test_a_signature_decides_what_is_passed_in_every_type(check, kernel):
    result = check(kernel, *QUICK)
    assert result.returncode == 0, result.stdout


def test_only_a_crash_that_needs_an_empty_case_is_blamed_on_it(check):
    options = shlex.split("--variant softmax --arrays numpy --dtype f32 --cases 3")
    assert "Lq=1 Lk=1 D=1" in check("always_raises", *options).stdout
    assert "--dim Lk=1n" in check("raises_without_keys", *options, "--dim", "Lk=0").stdout


def test_a_program_never_sees_the_expected_values(attncheck_cli, tmp_path):
    case = VECTORS / "rmsnorm.safetensors"
    (tmp_path / "spy").write_text('cp "$1" seen; ls "$(dirname "$1")" > files; exit 77')
    attncheck_cli("compare", case, "--impl", "exec:sh spy")
    with safe_open(case, "numpy") as given, safe_open(tmp_path / "seen", "numpy") as seen:
        assert set(given.keys()) == {"x", "weight", "expected.out"}
        assert set(seen.keys()) == {"x", "weight"}
    assert (tmp_path / "files").read_text() == "case.safetensors\n"


def test_a_result_file_that_is_not_safetensors_is_a_failure(attncheck_cli, tmp_path):
    (tmp_path / "text").write_text('echo 0.5 0.25 > "$2"')
    result = attncheck_cli("compare", VECTORS / "rmsnorm.safetensors", "--impl", "exec:sh text")
    assert result.returncode == 1
    assert "its result file cannot be read" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["py:absent.py:f"], "there is no file absent.py"),
        (["py:kernels.py"], "expected py:FILE:FUNCTION"),
        (["py:kernels.py:plane"], "has no 'plane'. It has: plain"),
        (["py:broken.py:f"], "SyntaxError"),
        (["py:no_such_module:f"], "ATTNCHECK_PYTHON"),
        (["py:kernels.py:misnamed", "--variant", "softmax"], "it takes 'query'"),
        (["py:kernels.py:ambiguous"], "Say which it is with --variant"),
        (["py:kernels.py:plain", "--device", "cuda"], "cannot be on the device 'cuda'"),
        (["py:kernels.py:plain", "--timeout", "0"], "--timeout"),
        (["py:kernels.py:plain", *QUICK[:2], "--layout", "qq=bshd"], "unknown tensor in --layout"),
        (["lib:absent.so"], "absent.so"),
        (["lib:kernels.py"], "invalid ELF header"),
        (["exec:absent-program"], "cannot run absent-program"),
        (["exec:kernels.py"], "chmod +x"),
        (["exec:cat | sort"], "put it in a script"),
    ],
)
def test_a_kernel_that_cannot_start_is_no_verdict(attncheck_cli, tmp_path, arguments, cause):
    (tmp_path / "kernels.py").write_text(KERNELS)
    (tmp_path / "broken.py").write_text("def f(:")
    result = attncheck_cli("check", "--arrays", "numpy", "--impl", *arguments)
    assert result.returncode == 2
    assert cause in result.stderr
