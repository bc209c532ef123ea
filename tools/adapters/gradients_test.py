"""The backward pass of a user's kernel: by autograd, or as the kernel returns it."""

import json
import shlex
from pathlib import Path

import attncheck
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

SOFTMAX = {"variant": "softmax", "params": {"align": "top_left"}, "gradients": True}
QUICK = SOFTMAX | {"dtype": "f32", "cases": 10, "dims": {"Lq": "1..20", "Lk": "1..20", "D": 4}}
LAYER = {"variant": "swiglu", "dtype": "f32", "gradients": True, "property": "gradients"}
LAYER |= {"cases": 6, "dims": {"L": "1..6", "C": "2..8", "F": "2..8"}}
RMSNORM = shlex.split("--variant rmsnorm --dtype f32 --cases 6 --dim L=1..6 --dim C=2,4,8")


def sdpa(q, k, v, causal, scale):
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)


def with_gradient_times(factor, tensor):
    if tensor.requires_grad:
        tensor.register_hook(lambda gradient: gradient * factor)
    return tensor


def count(report, outcome):
    cells = report["gate"]["cells"]
    return sum(cell["counts"][outcome] for cell in cells if cell["property"] == "gradients")


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_the_backward_of_sdpa_passes(dtype):
    report = attncheck.check(sdpa, **SOFTMAX, dtype=dtype, cases=120)
    assert report.passed, report
    assert count(report.data, "pass") > 30


@pytest.mark.parametrize(("dtype", "factor"), [("f32", 1.001), ("f16", 1.02), ("bf16", 1.1)])
def test_a_wrong_backward_fails_only_with_gradients_and_in_its_replay(dtype, factor):
    def wrong(q, k, v, causal, scale):
        return sdpa(q, with_gradient_times(factor, k), v, causal, scale)

    options = QUICK | {"dtype": dtype, "cases": 20}
    assert attncheck.check(wrong, **options | {"gradients": False}).passed
    [failure, *_] = attncheck.check(wrong, **options).data["gate"]["failures"]
    assert failure["property"] == "gradients"
    assert "grad.k" in failure["message"]
    assert attncheck.replay(failure["file"], wrong).verdict == "fail"
    assert attncheck.replay(failure["file"], sdpa).passed


def test_gradients_follow_the_layout():
    def sequence_first(q, k, v, causal, scale):
        return sdpa(*(x.transpose(1, 2) for x in (q, k, v)), causal, scale).transpose(1, 2)

    assert attncheck.check(sequence_first, **QUICK, layout="bshd").passed


def test_a_detached_key_fails_and_a_constant_bias_is_shown():
    assert "grad.k" in attncheck.check(lambda q, k, v: sdpa(q, k.detach(), v, False, None), **QUICK)

    def constant_bias(q, k, v, bias):
        bias = bias.detach()[(None,) * (4 - bias.dim())]
        return F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)

    report = attncheck.check(constant_bias, **QUICK, always="bias", property="gradients")
    assert report.passed, report
    assert "it gives no grad.bias" in report


def test_a_function_outside_autograd_is_told_so():
    assert "no grad_fn" in attncheck.check(torch.no_grad()(sdpa), **QUICK)


def test_skipping_every_backward_pass_is_no_verdict():
    def forward_only(q, k, v, causal, scale):
        if q.requires_grad:
            raise attncheck.Unsupported
        return sdpa(q, k, v, causal, scale)

    assert attncheck.check(forward_only, **QUICK).verdict == "inconclusive"


@pytest.mark.parametrize("assign", [False, True])
def test_weights_are_differentiated_through_load_state_dict(assign):
    def swiglu(x, weights, factor=1.0):
        shapes = {name.removesuffix(".weight"): w.shape[::-1] for name, w in weights.items()}
        layers = torch.nn.ModuleDict({n: torch.nn.Linear(*s, False) for n, s in shapes.items()})
        layers.load_state_dict(weights, assign=assign)
        with_gradient_times(factor, layers.up_proj.weight)
        return layers.down_proj(F.silu(layers.gate_proj(x)) * layers.up_proj(x))

    report = attncheck.check(swiglu, **LAYER)
    assert report.passed, report
    assert count(report.data, "skipped") == 0
    assert "grad.up_proj.weight" in attncheck.check(
        lambda x, weights: swiglu(x, weights, 2), **LAYER
    )


def test_a_function_that_takes_grad_out_returns_its_own_gradients():
    def rmsnorm(x, weight, epsilon, grad_out, mean_factor=1):
        inverse = ((x * x).mean(-1, keepdims=True) + epsilon) ** -0.5
        unit = x * inverse
        if grad_out is None:
            return unit * weight
        inner = grad_out * weight
        along = mean_factor * (inner * unit).mean(-1, keepdims=True)
        return {"out": unit * weight, "grad.x": inverse * (inner - unit * along)}

    def wrong(x, weight, epsilon, grad_out):
        return rmsnorm(x, weight, epsilon, grad_out, mean_factor=0)

    options = {"variant": "rmsnorm", "arrays": "numpy", "dtype": "f32", "cases": 8}
    report = attncheck.check(rmsnorm, **options)
    assert report.passed, report
    assert count(report.data, "pass") > 0
    assert "grad.x" in attncheck.check(wrong, **options)
    with pytest.raises(ValueError, match="NumPy has no autograd"):
        attncheck.check(lambda x, weight: x, **options, gradients=True)


def test_a_library_gets_memory_for_the_gradients_that_it_declares(
    attncheck_cli, compile_library, tmp_path, monkeypatch
):
    compile_library(Path(__file__).parent / "testing/kernel.c", tmp_path / "kernel.so")
    monkeypatch.setenv("FAULT", "none")
    command = ["check", "--impl", "lib:kernel.so", *RMSNORM]
    assert "List them in its `outputs`" in attncheck_cli(*command, "--gradients").stderr

    monkeypatch.setenv("OUTPUTS", "grad.xx")
    assert "did you mean 'grad.x'" in attncheck_cli(*command).stderr

    # It writes grad.x alone.
    monkeypatch.setenv("OUTPUTS", "grad.x")
    assert attncheck_cli(*command).returncode == 0
    assert count(json.loads((tmp_path / "attncheck-report.json").read_text()), "pass") > 0
    monkeypatch.setenv("OUTPUTS", "grad.*")
    assert "grad.weight[0] was never written" in attncheck_cli(*command).stdout


def test_a_program_has_to_return_gradients_when_asked(attncheck_cli, attncheck_program, tmp_path):
    (tmp_path / "right").write_text(f'"{attncheck_program}" run "$1" --impl loop -o "$2"')
    options = shlex.split("--variant linear --dtype f32 --cases 4 --dim L=1..6 --gradients")
    assert attncheck_cli("check", "--impl", "exec:sh right", *options).returncode == 0

    (tmp_path / "only_out").write_text(
        f'"{attncheck_program}" run "$1" --impl loop -o "$2.npz"\n'
        '"$ATTNCHECK_PYTHON" -c "import sys, numpy, safetensors.numpy as s\n'
        "s.save_file({'out': numpy.load(sys.argv[1] + '.npz')['out']}, sys.argv[1])\" \"$2\""
    )
    result = attncheck_cli("check", "--impl", "exec:sh only_out", *options)
    assert result.returncode == 1
    assert "it returned no grad." in result.stdout


@pytest.mark.peer
def test_jax_is_differentiated_by_its_own_autograd():
    import jax

    def attention(q, k, v, causal, scale):
        return jax.nn.dot_product_attention(q, k, v, scale=scale, is_causal=causal)

    def wrong(q, k, v, causal, scale):
        return attention(q, jax.lax.stop_gradient(k), v, causal, scale)

    shape = {"B": 1, "Hq": 4, "Hkv": 2, "Lq": 33, "Lk": 33, "D": 16, "Dv": 16}
    options = SOFTMAX | {"arrays": "jax", "layout": "bshd", "dims": shape, "cases": 30}
    report = attncheck.check(attention, **options, dtype=["f32", "bf16"])
    assert report.passed, report
    assert "grad.k" in attncheck.check(wrong, **options, dtype="f32")


def test_gradients_work_when_the_caller_is_in_inference_mode():
    with torch.inference_mode():
        report = attncheck.check(sdpa, **QUICK)
    assert report.passed, report


def test_a_kernel_in_inference_mode_is_told_so():
    report = attncheck.check(torch.inference_mode()(sdpa), **QUICK, property="gradients")
    assert report.verdict == "fail"
    assert "torch.inference_mode()" in report


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.1, "fail")])
def test_a_reentrant_checkpoint_is_differentiated(factor, verdict):
    def checkpointed(q, k, v, causal, scale):
        def inner(q, k, v):
            return sdpa(q, with_gradient_times(factor, k), v, causal, scale)

        return checkpoint(inner, q, k, v, use_reentrant=True)

    report = attncheck.check(checkpointed, **QUICK, property="gradients")
    assert report.verdict == verdict, report
    assert ("grad.k" in report) == (verdict == "fail")


def test_a_backward_that_reads_the_latest_forward_pass_fails():
    latest = {}

    class Forgetful(torch.autograd.Function):
        @staticmethod
        def forward(_context, *inputs):
            latest["inputs"] = inputs
            return sdpa(*inputs, False, None)

        @staticmethod
        def backward(_context, grad_out):
            with torch.enable_grad():
                inputs = [x.detach().requires_grad_() for x in latest["inputs"]]
                return torch.autograd.grad(sdpa(*inputs, False, None), inputs, grad_out)

    options = QUICK | {"property": "reuse", "cases": 3}
    assert attncheck.check(sdpa, **options).passed
    report = attncheck.check(lambda q, k, v: Forgetful.apply(q, k, v), **options)
    assert "another forward pass before the backward one" in report


def test_a_constant_weight_fails_under_untrusted(attncheck_cli, tmp_path):
    (tmp_path / "kernel.py").write_text(
        "import numpy as np\n"
        "def rmsnorm(x, weight, grad_out):\n"
        "    size = np.sqrt((x.astype('f8') ** 2).mean(-1, keepdims=True) + 1e-6)\n"
        "    unit, pulled = x / size, grad_out * weight.astype('f8')\n"
        "    grad_x = (pulled - unit * (pulled * unit).mean(-1, keepdims=True)) / size\n"
        "    return {'out': (unit * weight).astype('f4'), 'grad.x': grad_x.astype('f4')}\n"
    )
    options = "--impl py:kernel.py:rmsnorm --arrays numpy --property gradients --seed 0"
    assert attncheck_cli("check", *RMSNORM, *options.split()).returncode == 0
    result = attncheck_cli("check", *RMSNORM, *options.split(), "--untrusted")
    assert result.returncode == 1
    assert "it gives no grad.weight" in result.stdout
    replay = result.stdout.split("replay: attncheck")[1].splitlines()[0]
    assert attncheck_cli(*shlex.split(replay)).returncode == 1
