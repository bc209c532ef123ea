"""reference=: correct kernels that round or sum in other ways pass, and small faults do not."""

import functools
import itertools
import math

import attncheck
import pytest
import torch
import torch.nn.functional as F

TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


def softmax_inputs(dtype, seed):
    length, width = 33 + seed % 64, (32, 64)[seed % 2]
    return {name: torch.randn(1, 2, length, width).to(dtype) for name in "qkv"}


def causal(scores, first_key=0, ahead=0):
    rows, keys = torch.arange(scores.shape[-2]), first_key + torch.arange(scores.shape[-1])
    return scores.masked_fill(keys > rows[:, None] + ahead, -math.inf)


def softmax(q, k, v):
    return causal(q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v


def spelt_out(q, k, v):
    """The same definition, in f32 and with no call to softmax."""
    scores = causal(torch.einsum("bhid,bhjd->bhij", q.float(), k.float()) * q.shape[-1] ** -0.5)
    terms = (scores - scores.amax(-1, keepdim=True)).exp()
    return (terms / terms.sum(-1, keepdim=True) @ v.float()).to(q.dtype)


def sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def tiled(q, k, v, tile=16, prescale=False, fault=None):
    """Online softmax in base 2, whose weights are rounded to the inputs' type."""
    scale = math.log2(math.e) / math.sqrt(q.shape[-1]) * (1.02 if fault == "scale" else 1)
    query = (q * scale).float() if prescale else q.float() * scale
    top = torch.full((*q.shape[:-1], 1), 0 if fault == "maximum starts at 0" else -math.inf)
    total, out = 0, 0
    for start in range(0, k.shape[-2], tile):
        if fault == "last tile" and start + tile > k.shape[-2]:
            break
        keys, values = (x[..., start : start + tile, :].float() for x in (k, v))
        scores = causal(query @ keys.mT, start, ahead=fault == "mask")
        if fault == "one key" and start == tile:
            scores[..., -1, 3] = -math.inf
        if fault == "bf16 scores":
            scores = scores.bfloat16().float()
        earlier, top = top, torch.maximum(top, scores.detach().amax(-1, keepdim=True))
        if fault == "no maximum":
            earlier = top = torch.zeros_like(top)
        weights, shrink = (scores - top).exp2(), (earlier - top).exp2()
        total = total * shrink + weights.sum(-1, keepdim=True)
        out = out * (1 if fault == "rescale" else shrink) + weights.to(v.dtype).float() @ values
    return (out / (total + (1e-3 if fault == "epsilon" else 0))).to(q.dtype)


def split(q, k, v):
    """Flash decoding: two parts, merged by their log-sum-exp."""
    scores = causal(q.float() @ k.float().mT * q.shape[-1] ** -0.5).clamp(min=-1e30)
    parts = list(zip(scores.split(20, -1), v.float().split(20, -2), strict=True))
    lse = torch.stack([part.logsumexp(-1, keepdim=True) for part, _ in parts])
    outs = torch.stack([part.softmax(-1).to(v.dtype).float() @ values for part, values in parts])
    return ((lse - lse.logsumexp(0)).exp() * outs).sum(0).to(q.dtype)


def gated_inputs(dtype, seed):
    q, k, v = torch.randn(3, 2, 32, 16)
    return {
        "q": q.to(dtype),
        "k": F.normalize(k, dim=-1).to(dtype),
        "v": v.to(dtype),
        "log_decay": F.logsigmoid(torch.randn(2, 32) + 2),
    }


def recurrent(q, k, v, log_decay):
    state, outs = torch.zeros(len(q), k.shape[-1], v.shape[-1]), []
    for t in range(q.shape[1]):
        update = k[:, t, :, None].float() * v[:, t, None].float()
        state = state * log_decay[:, t, None, None].exp() + update
        outs.append(q[:, t, None].float() @ state)
    return torch.cat(outs, 1).to(q.dtype), state


def chunked(q, k, v, log_decay, fault=None):
    """With every operand of a product in the inputs' type."""

    def product(a, b):
        return a.to(q.dtype).float() @ b.to(q.dtype).float()

    state, outs = torch.zeros(len(q), k.shape[-1], v.shape[-1]), []
    for Q, K, V, G in zip(*(x.float().split(16, 1) for x in (q, k, v, log_decay)), strict=True):
        G = G.cumsum(1)[..., None]
        within = product(Q, K.mT) * causal(G - G.mT).exp()
        outs.append(product(within, V) + product(Q * G.exp(), state))
        kept = G[:, -2 if fault == "last decay" else -1, None].exp()
        state = state * kept + product((K * (G[:, -1:] - G).exp()).mT, V)
    return torch.cat(outs, 1).to(q.dtype), state


def top_keys(q, k, v):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    best, chosen = scores.topk(8)
    return torch.zeros_like(scores).scatter(-1, chosen, best.softmax(-1)) @ v


def top_keys_in_f32(q, k, v):
    best, chosen = ((q.float() * q.shape[-1] ** -0.5) @ k.float().mT).topk(8)
    rows = v.float()[0, torch.arange(2)[:, None, None], chosen]
    return (best.softmax(-1)[..., None] * rows).sum(-2).to(q.dtype)


def differential_inputs(dtype, seed):
    return softmax_inputs(dtype, seed) | {"lam": 0.95}


def differential(q, k, v, lam):
    weights = causal(q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1)
    return F.rms_norm((weights[:, 0] - lam * weights[:, 1]) @ v[:, 0], v.shape[-1:], eps=1e-5)


def two_attentions(q, k, v, lam):
    """Each is rounded before they cancel."""
    outs = sdpa(q, k, v[:, :1].expand_as(v)).float()
    return F.rms_norm(outs[:, 0] - lam * outs[:, 1], v.shape[-1:], eps=1e-5).to(q.dtype)


def in_tf32(q, k, v):
    def product(a, b):
        a, b = ((x.float().view(torch.int32) & -(1 << 13)).view(torch.float32) for x in (a, b))
        return a @ b

    return product(causal(product(q, k.mT) / math.sqrt(q.shape[-1])).softmax(-1), v).to(q.dtype)


def with_options(kernel, **options):
    return lambda **inputs: kernel(**inputs, **options)


# A kernel, its definition, its inputs and its contract.
CONTROLS = {
    "sdpa": (sdpa, softmax, softmax_inputs, "fused"),
    "tiled": (tiled, softmax, softmax_inputs, "fused"),
    "prescaled": (with_options(tiled, tile=7, prescale=True), softmax, softmax_inputs, "fused"),
    "tiled against the spelt-out form": (tiled, spelt_out, softmax_inputs, "fused"),
    "tiled against sdpa": (tiled, sdpa, softmax_inputs, "fused"),
    "split": (split, softmax, softmax_inputs, "fused"),
    "eager": (softmax, spelt_out, softmax_inputs, "eager"),
    "chunked": (chunked, recurrent, gated_inputs, "fused"),
    "recurrent": (recurrent, chunked, gated_inputs, "fused"),
    "top keys": (top_keys_in_f32, top_keys, softmax_inputs, "fused"),
    "two attentions": (two_attentions, differential, differential_inputs, "fused"),
    "tf32": (in_tf32, softmax, softmax_inputs, "tf32"),
}


def check_control(name, dtype, **options):
    kernel, reference, inputs, contract = CONTROLS[name]
    inputs = functools.partial(inputs, TYPES[dtype])
    return attncheck.check(
        kernel, reference=reference, inputs=inputs, precision=contract, threads=1, **options
    )


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*itertools.product(["sdpa", "tiled"], TYPES), ("chunked", "bf16"), ("two attentions", "f16")],
)
def test_a_control_passes_each_probe(name, dtype):
    report = check_control(name, dtype, cases=5, gradients=name == "sdpa")
    assert report.passed, report


@pytest.mark.peer
@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", CONTROLS)
def test_a_control_passes_on_three_seeds(name, dtype, seed):
    gradients = name in ("sdpa", "tiled", "eager")
    report = check_control(name, dtype, seed=seed, cases=15, gradients=gradients)
    assert report.passed, report


class DeltaFromTheOutput(torch.autograd.Function):
    """A flash backward pass in f32, which reads the rounded output."""

    @staticmethod
    def forward(context, q, k, v):
        weights = causal(q.float() @ k.float().mT / math.sqrt(q.shape[-1])).softmax(-1)
        out = (weights @ v.float()).to(q.dtype)
        context.save_for_backward(q, k, v, weights, out)
        return out

    @staticmethod
    def backward(context, grad_out):
        q, k, v, weights, out, grad = (x.float() for x in (*context.saved_tensors, grad_out))
        delta = (grad * out).sum(-1, keepdim=True)
        scores = weights * (grad @ v.mT - delta) / math.sqrt(q.shape[-1])
        gradients = (scores @ k, scores.mT @ q, weights.mT @ grad)
        return tuple(x.to(grad_out.dtype) for x in gradients)


def test_a_delta_from_the_rounded_output_passes_where_the_keys_terms_cancel():
    def kernel(q, k, v):
        return DeltaFromTheOutput.apply(q, k, v)

    inputs = functools.partial(softmax_inputs, torch.bfloat16)
    options = {"gradients": True, "precision": "strict", "seed": 2, "cases": 15, "threads": 1}
    report = attncheck.check(kernel, reference=softmax, inputs=inputs, **options)
    assert report.passed, report


FAULTS = [
    *("scale", "mask", "last tile", "one key", "rescale", "no maximum", "maximum starts at 0"),
    *("bf16 scores", "epsilon"),
]
# 10⁻³ on a sum of 1 or more is at most two roundings to f16, and a quarter of one to bf16.
MISSED = [("epsilon", "f16"), ("epsilon", "bf16")]


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param("f32", marks=pytest.mark.peer),
        pytest.param("f16", marks=pytest.mark.peer),
        "bf16",
    ],
)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_of_a_softmax_fails(fault, dtype):
    inputs = functools.partial(softmax_inputs, TYPES[dtype])
    kernel = with_options(tiled, fault=fault)
    report = attncheck.check(kernel, reference=softmax, inputs=inputs, cases=15, threads=1)
    assert report.verdict == ("pass" if (fault, dtype) in MISSED else "fail"), report


def test_a_softmax_of_the_input_itself_needs_its_maximum():
    def inputs(seed):
        return {"x": torch.randn(8, 64).bfloat16()}

    def kernel(x, maximum):
        terms = (x.float() - maximum(x.float())).exp()
        return (terms / terms.sum(-1, keepdim=True)).to(x.dtype)

    def verdict(maximum):
        options = {"reference": lambda x: x.softmax(-1), "inputs": inputs, "threads": 1}
        return attncheck.check(lambda x: kernel(x, maximum), **options).verdict

    assert verdict(lambda x: x.amax(-1, keepdim=True)) == "pass"
    assert verdict(lambda x: 0) == "fail"


def test_a_fault_of_a_recurrence_fails_and_its_gate_is_left_alone():
    inputs = functools.partial(gated_inputs, torch.bfloat16)
    kernel = with_options(chunked, fault="last decay")
    report = attncheck.check(kernel, reference=recurrent, inputs=inputs, threads=1)
    assert report.verdict == "fail", report
    assert "not redrawn by the probes: log_decay (negative)" in report
