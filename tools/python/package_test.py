"""The Python package: check, compare, run and the command line."""

import functools
import importlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import attncheck
import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

INPUTS = Path(__file__).parents[2] / "testdata" / "inputs"
QUICK = {"variant": "softmax", "dtype": "f32", "cases": 12, "params": {"align": "top_left"}}
QUICK["dims"] = {"Lq": range(1, 40), "Lk": "1..39"}


def sdpa(q, k, v, causal, scale):
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)


def scaled(factor):
    return lambda q, k, v, causal, scale: sdpa(q, k, v, causal, factor * scale)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


@pytest.fixture
def qkv():
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(1, 2, 70, 16, generator=generator) for name in "qkv"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_scale_one_percent_off_fails_with_that_diagnosis(dtype):
    report = attncheck.check(scaled(1.01), **QUICK | {"dtype": dtype, "cases": 40, "dims": None})
    assert report.verdict == "fail"
    assert "a scale 1.01 times" in report


def test_a_closure_is_replayed_by_the_printed_call():
    def attention(q, k, v, causal, scale):
        return sdpa(q, k, v, causal, scale) * gain

    gain = 1.1
    replay = attncheck.check(attention, **QUICK).data["gate"]["failures"][0]["replay"]
    names = {"attncheck": attncheck, "attention": attention}
    assert eval(replay, names).verdict == "fail"
    gain = 1
    assert eval(replay, names).passed


def test_a_function_of_a_module_is_replayed_by_the_printed_command(attncheck_cli):
    report = attncheck.check(sdpa, **QUICK | {"params": {"align": "bottom_right"}})
    assert "align=top_left" in report
    replay = report.data["gate"]["failures"][0]["replay"]
    assert attncheck_cli(*replay.split()[1:]).returncode == 1


def test_a_partial_and_a_module_are_callables_too():
    class Attention(torch.nn.Module):
        def forward(self, q, k, v, causal, scale):
            return {"out": sdpa(q, k, v, causal, scale), "lse": None}

    assert attncheck.check(Attention(), **QUICK).passed
    assert attncheck.check(functools.partial(sdpa, scale=1.0), **QUICK).passed


def test_an_absent_tensor_is_none_and_a_parameter_is_resolved():
    seen = []

    def spy(q, k, v, mask, scale, window_left):
        seen.append((type(mask), type(scale), type(window_left)))
        raise attncheck.Unsupported

    assert attncheck.check(spy, **QUICK | {"cases": 40}).verdict == "inconclusive"
    masks, scales, windows = map(set, zip(*seen, strict=True))
    assert (masks, scales, windows) == ({type(None), torch.Tensor}, {float}, {type(None), int})


def test_an_element_left_in_torch_empty_fails():
    def forgetful(q, k, v, causal, scale):
        out = sdpa(q, k, v, causal, scale)
        return torch.empty(out.shape).add_(out)

    assert "nan" in attncheck.check(forgetful, **QUICK)


@pytest.mark.parametrize("library", [np, torch])
def test_a_small_accumulator_that_is_never_zeroed_fails_in_this_process(library):
    def rmsnorm(x, weight):
        total = library.empty_like(weight)
        out = x / ((x * x).mean(-1)[..., None] + 1e-6) ** 0.5 * weight + total
        total[...] = 0
        return out

    options = {"variant": "rmsnorm", "dtype": "f32", "property": "agreement", "cases": 8}
    dims = {"B": 1, "L": 2, "C": [4, 32]}
    report = attncheck.check(rmsnorm, **options, dims=dims, arrays=library.__name__)
    assert [cell["counts"]["pass"] for cell in report.data["gate"]["cells"]] == [0]


def test_untrusted_moves_a_function_to_a_process_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "generated.py").write_text(
        "import os\n"
        "def rmsnorm(x, weight):\n"
        f"    assert os.getpid() != {os.getpid()}\n"
        "    return x / ((x * x).mean(-1, keepdims=True) + 1e-6) ** 0.5 * weight\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    function = importlib.import_module("generated").rmsnorm
    options = {"variant": "rmsnorm", "dtype": "f32", "arrays": "numpy", "cases": 2, "seed": 1}
    options |= {"untrusted": True, "large": True, "property": "agreement"}
    report = attncheck.check(function, **options)
    assert report.passed, report
    assert report.data["selection"].keys() >= {"untrusted", "large"}
    with pytest.raises(ValueError, match="process of its own"):
        attncheck.check(lambda x, weight: x, **options)


def test_an_exception_shows_its_message_and_line():
    def broken(q, k, v):
        raise KeyError("no such tile")

    report = attncheck.check(broken, **QUICK)
    assert not report
    assert "KeyError: 'no such tile'" in report
    assert 'raise KeyError("no such tile")' in report


def test_a_hang_in_this_process_is_a_failure():
    calls = []

    def hangs_once(q, k, v, causal, scale):
        calls.append(None)
        time.sleep(1e6 if len(calls) == 3 else 0)
        return sdpa(q, k, v, causal, scale)

    assert "it hung" in attncheck.check(hangs_once, **QUICK, timeout=1, threads=1)
    assert len(calls) >= 12


def test_a_crash_of_the_calling_process_says_how_to_isolate_it():
    script = "import attncheck, os; attncheck.check(lambda x, weight: os.abort(), arrays='numpy')"
    assert 'Pass it by name, as "py:FILE:FUNCTION"' in python("-c", script).stderr


def test_check_leaves_no_file_descriptor_or_process(tmp_path):
    descriptors = set(Path("/proc/self/fd").iterdir())
    assert attncheck.check(sdpa, **QUICK).passed
    assert set(Path("/proc/self/fd").iterdir()) == descriptors
    assert not list(tmp_path.iterdir())
    assert not Path(f"/proc/self/task/{os.getpid()}/children").read_text()


def test_check_works_off_the_main_thread_and_writes_its_views(tmp_path):
    options = QUICK | {"report": tmp_path / "r.json", "html": "r.html"}
    thread = threading.Thread(target=lambda: attncheck.check(sdpa, **options))
    thread.start()
    thread.join()
    assert json.loads((tmp_path / "r.json").read_text())["verdict"] == "pass"
    assert (tmp_path / "r.html").exists()


def endless_compare():
    rows = np.broadcast_to(np.float32(1), (1, 1, 200_000, 16))
    attncheck.compare("softmax", {"q": rows, "k": rows, "v": rows}, rows)


@pytest.mark.parametrize(
    "endless",
    [
        lambda: attncheck.check(sdpa, **QUICK | {"cases": 10**6}),
        lambda: attncheck.check("loop", variant="rope", cases=10**6),
        endless_compare,
    ],
)
def test_ctrl_c_ends_the_work(endless):
    # The timer's thread can send the signal only if the GIL is free.
    before = set(threading.enumerate())
    threading.Timer(0.5, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        endless()
    for thread in set(threading.enumerate()) - before:
        thread.join()
    assert not Path(f"/proc/self/task/{os.getpid()}/children").read_text()


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda _: attncheck.check(sdpa, variant="sofmax"), ValueError, "did you mean 'softmax'"),
        (lambda _: attncheck.check(sdpa, dtpye="f32"), TypeError, "unknown keyword 'dtpye'"),
        (lambda _: attncheck.check(sdpa, device="cuda:99"), ValueError, "cannot use the device"),
        (lambda _: attncheck.check(F.scaled_dot_product_attention), ValueError, "signature"),
        (lambda _: attncheck.check([sdpa, sdpa]), TypeError, "at most one function"),
        (lambda x: attncheck.run("softmax", {"q": x["q"]}), ValueError, "'k' is missing"),
        (lambda x: attncheck.run("softmax", x | {"q": [1.0]}), TypeError, "not an array"),
        (lambda x: attncheck.run("softmax", x, {"casual": True}), ValueError, "'causal'"),
        (lambda x: attncheck.run("softmax", x | {"q": x["q"].cfloat()}), ValueError, "dense array"),
        (lambda x: attncheck.run("softmax", x, impl=lambda q, k, v: 1 / 0), RuntimeError, "Zero"),
        (lambda x: attncheck.compare("softmax", x, x["q"][:, :1]), ValueError, "shape"),
    ],
)
def test_bad_usage_raises_with_the_cause(qkv, call, error, cause):
    with pytest.raises(error, match=cause):
        call(qkv)


def as_jax(tensor):
    return pytest.importorskip("jax").numpy.from_dlpack(tensor)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.requires_grad_(),
        lambda x: x.half().mT.contiguous().mT,
        lambda x: x.bfloat16(),
        lambda x: x.numpy()[..., ::-1],
        lambda x: x.numpy().astype(ml_dtypes.bfloat16),
        pytest.param(as_jax, marks=pytest.mark.peer),
        pytest.param(lambda x: as_jax(x.bfloat16()), marks=pytest.mark.peer),
    ],
)
def test_run_returns_arrays_like_its_inputs_and_compare_judges_them(qkv, convert):
    inputs = {name: convert(tensor) for name, tensor in qkv.items()}
    outputs = attncheck.run("softmax", inputs, {"causal": True})
    assert (type(outputs["out"]), outputs["out"].dtype) == (type(inputs["q"]), inputs["q"].dtype)
    assert attncheck.compare("softmax", inputs, outputs, {"causal": True}).passed

    report = attncheck.compare("softmax", inputs, outputs["out"], {"causal": False})
    assert report.verdict == "fail"
    assert "causal=true" in report


def test_the_reference_returns_f64_that_pytorch_confirms(qkv):
    out = attncheck.run("softmax", qkv, {"scale": 0.3}, impl="reference")["out"]
    expected = sdpa(*(x.double() for x in qkv.values()), causal=False, scale=0.3)
    assert (out - expected).abs().max() < 1e-14


def test_compare_takes_a_function_beside_a_built_in_and_a_layout(qkv):
    report = attncheck.compare("softmax", qkv, impl=[sdpa, "loop"], dtype="bf16")
    assert report.passed
    assert len(report.data["comparisons"][0]["results"]) == 2

    swapped = {name: x.transpose(1, 2) for name, x in qkv.items()}
    out = sdpa(**qkv, causal=False, scale=None).transpose(1, 2)
    assert attncheck.compare("softmax", swapped, out, layout="bshd", rows=range(3, 9)).passed


def test_importing_it_needs_no_array_library():
    script = "import attncheck, sys; print({'torch', 'numpy', 'jax'} & set(sys.modules))"
    assert python("-c", script).stdout == "set()\n"


def test_a_failure_is_readable_under_pytest(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import attncheck\n"
        "def test_it():\n"
        "    report = attncheck.check(lambda x, weight: x, arrays='numpy', dtype='f32', cases=4)\n"
        "    assert report.passed, report\n"
    )
    shown = python("-m", "pytest", "-p", "no:cacheprovider", "test_it.py").stdout
    assert "AssertionError: attncheck check: fail" in shown
    assert "smallest case" in shown
    assert "attncheck.replay(" in shown


class Payload:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_the_command_line_reads_pt_files_but_runs_no_code_from_them(tmp_path, monkeypatch):
    monkeypatch.delenv("ATTNCHECK_PYTHON")
    compare = ["-m", "attncheck", "compare", "--variant", "softmax", "--impl", "loop", "--input"]
    assert python(*compare, INPUTS / "qkv.pt").returncode == 0

    torch.save({"q": Payload()}, "hostile.pt")
    result = python(*compare, "hostile.pt")
    assert result.returncode == 2
    assert "weights_only=True" in result.stderr
    assert not (tmp_path / "unpickled").exists()
