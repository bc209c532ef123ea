"""gated_delta against flash-linear-attention's naive forms and ONNX's reference LinearAttention.

Both compute in f32. The wrappers are ordinary `py:` kernels, so the gate runs on them too.
"""

import importlib
import json
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.peer


def call_fla(family, function, q, k, v, gates, state_s, **options):
    """The package takes [B,L,H,D], and a key head for each query head."""
    group = q.shape[1] // k.shape[1]
    spread = {name: x.repeat_interleave(group, 1) for name, x in {"k": k, "v": v, **gates}.items()}
    tensors = {name: x.transpose(1, 2) for name, x in {"q": q, **spread}.items()}
    initial = None if state_s is None else state_s.repeat_interleave(group, 1)
    form = getattr(importlib.import_module(f"fla.ops.{family}.naive"), function)
    out, final = form(**tensors, initial_state=initial, output_final_state=True, **options)
    return {"out": out.transpose(1, 2).to(q.dtype), "final_s": final[:, ::group]}


def fla_form(kind, q, k, v, log_decay, beta, state_s, scale):
    """The package has a function for each kind of decay, with and without beta."""
    g = torch.zeros(k.shape[:3]) if log_decay is None else log_decay
    if beta is None and g.dim() == 3:
        gates = {"g": g}
        return call_fla(
            "simple_gla", f"naive_{kind}_simple_gla", q, k, v, gates, state_s, scale=scale
        )
    if beta is None:
        # It has only the default scale.
        scaled = q.float() * (scale * q.shape[-1] ** 0.5)
        outputs = call_fla("gla", "naive_recurrent_gla", scaled, k, v, {"gk": g}, state_s)
        return {**outputs, "out": outputs["out"].to(q.dtype)}
    # Its chunkwise form for a decay per channel takes whole chunks only.
    family, kind = ("gated_delta_rule", kind) if g.dim() == 3 else ("kda", "recurrent")
    gates = {"g": g, "beta": beta}
    return call_fla(family, f"naive_{kind}_{family}", q, k, v, gates, state_s, scale=scale)


def fla_recurrent(q, k, v, log_decay, beta, state_s, scale):
    return fla_form("recurrent", q, k, v, log_decay, beta, state_s, scale)


def fla_chunkwise(q, k, v, log_decay, beta, state_s, scale):
    return fla_form("chunk", q, k, v, log_decay, beta, state_s, scale)


def onnx_reference(q, k, v, log_decay, beta, state_s, scale):
    from onnx import helper
    from onnx.reference import ReferenceEvaluator

    tokens = {"query": q, "key": k, "value": v, "decay": log_decay, "beta": beta}
    feeds = {
        name: x.transpose(1, 2).flatten(2).float().numpy()
        for name, x in tokens.items()
        if x is not None
    }
    if state_s is not None:
        feeds["state"] = state_s.numpy()
    order = ["query", "key", "value", "state", "decay", "beta"]
    rule = "_".join(word for word, x in [("gated", log_decay), ("delta", beta)] if x is not None)
    node = helper.make_node(
        "LinearAttention",
        [name if name in feeds else "" for name in order],
        ["out", "final"],
        q_num_heads=q.shape[1],
        kv_num_heads=k.shape[1],
        scale=scale,
        update_rule=rule or "linear",
    )
    out, final = map(torch.from_numpy, ReferenceEvaluator(node).run(None, feeds))
    return {"out": out.unflatten(2, (q.shape[1], -1)).transpose(1, 2).to(q.dtype), "final_s": final}


@pytest.fixture(params=["fla_recurrent", "fla_chunkwise", "onnx_reference"])
def peer(request):
    if request.param == "onnx_reference":
        import onnx

        if not onnx.defs.has("LinearAttention"):
            pytest.skip(f"ONNX {onnx.__version__} has no LinearAttention")
    return globals()[request.param]


def model_like_inputs(decay, corrects):
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    batch, heads, length, width, value_width = 2, 2, 150, 32, 24
    tokens = (batch, heads, length)
    gates = {"none": None, "per head": normal(*tokens), "per channel": normal(*tokens, width)}
    return {
        "q": normal(batch, 2 * heads, length, width),
        "k": torch.nn.functional.normalize(normal(*tokens, width), dim=-1),
        "v": normal(*tokens, value_width),
        "log_decay": None if decay == "none" else -0.1 * gates[decay].exp(),
        "beta": normal(*tokens).sigmoid() if corrects else None,
        "state_s": normal(batch, heads, width, value_width),
    }


@pytest.mark.parametrize("corrects", [True, False], ids=["beta", "no beta"])
@pytest.mark.parametrize("decay", ["none", "per head", "per channel"])
def test_the_reference_agrees(attncheck_cli, tmp_path, peer, decay, corrects):
    inputs = model_like_inputs(decay, corrects)
    entry = json.dumps({"format": 1, "variant": "gated_delta", "params": {"scale": 0.25}})
    given = {name: x for name, x in inputs.items() if x is not None}
    save_file(given, tmp_path / "case.safetensors", {"attncheck": entry})
    run = attncheck_cli("run", "case.safetensors", "--impl", "reference", "-o", "ours.safetensors")
    assert run.returncode == 0, run.stderr

    ours = load_file(tmp_path / "ours.safetensors")
    for name, theirs in peer(**inputs, scale=0.25).items():
        difference = (theirs - ours[name]).abs().max() / ours[name].abs().max()
        print(f"{peer.__name__} {name}: {difference:.1e} of the largest value")
        # f32's unit of 6e-8, times the running sums of log-decays that chunkwise forms subtract.
        assert difference < 3e-6


def test_the_gate_passes_it(attncheck_cli, monkeypatch, peer):
    monkeypatch.setenv("ATTNCHECK_PYTHON", sys.executable)
    kernel = ["--impl", f"py:{__file__}:{peer.__name__}", "--variant", "gated_delta"]
    limits = ["--dim", "L=1..300", "--dim", "B=1n", "--dtype", "f32", "--dtype", "bf16"]
    result = attncheck_cli("check", *kernel, *limits, "--cases", "87")
    assert result.returncode == 0, result.stdout + result.stderr
