"""The budgets of gradients, on every variant as eager PyTorch and its autograd compute it."""

import math
import os
from functools import partial

import attncheck
import pytest
import torch
from torch.nn import functional

CASES = int(os.environ.get("ATTNCHECK_AUTOGRAD_CASES", "24"))
SEED = int(os.environ.get("ATTNCHECK_AUTOGRAD_SEED", "0"))


def elu1(x):
    return torch.where(x > 0, x + 1, torch.where(x > 0, 0, x).exp())


def under(weights, prefix):
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}


def masked_softmax(scores, visible):
    seen = visible.any(-1, keepdim=True)
    return scores.masked_fill(~visible & seen, -math.inf).softmax(-1) * seen


def causal_mask(queries, keys, causal):
    everything = torch.ones(queries, keys, dtype=torch.bool)
    return everything.tril(keys - queries) if causal else everything


def softmax(q, k, v, causal, scale, softcap, bias):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    visible = causal_mask(q.shape[2], k.shape[2], causal)
    if bias is not None:
        visible = visible & (bias != -math.inf)
        scores = scores + bias.nan_to_num(neginf=0)
    return masked_softmax(scores, visible) @ v


def linear(q, k, v, causal=True, offset=0, scale=1):
    weights = scale * elu1(q + offset) @ elu1(k + offset).mT
    weights = weights.tril() if causal else weights
    sums = weights.sum(-1, keepdim=True)
    clear = sums.double() > 1e-10
    return torch.where(clear, weights @ v / torch.where(clear, sums, 1), 0)


def gated_delta(q, k, v, scale, log_decay, beta):
    state = q.new_zeros(*k.shape[:2], k.shape[3], v.shape[3])
    rows = [q.new_zeros(*q.shape[:2], 0, v.shape[3])]
    for t in range(k.shape[2]):
        key, update = k[:, :, t, None], v[:, :, t, None]
        if log_decay is not None:
            decay = log_decay[:, :, t].exp().to(q.dtype)
            state = state * (decay[..., None] if decay.dim() == 3 else decay[..., None, None])
        if beta is not None:
            update = beta[:, :, t, None, None].to(q.dtype) * (update - key @ state)
        state = state + key.mT @ update
        rows.append(scale * q[:, :, t, None] @ state.repeat_interleave(q.shape[1] // k.shape[1], 1))
    return torch.cat(rows, 2)


def rope(x, base, position_offset=0):
    pairs = x.shape[-1] // 2
    positions = torch.arange(x.shape[2], dtype=torch.float64) + position_offset
    angles = torch.outer(positions, base ** (-torch.arange(pairs, dtype=torch.float64) / pairs))
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def axial_contract(x, kernel, axis):
    lines = x.movedim(axis + 1, -2)
    return (kernel @ lines.flatten(0, -3)).reshape(lines.shape).movedim(-2, axis + 1)


def rmsnorm(x, weights, epsilon=1e-6):
    return functional.rms_norm(x, x.shape[-1:], weights["weight"], epsilon)


def swiglu(x, weights):
    gate, up = (functional.linear(x, weights[f"{name}_proj.weight"]) for name in ("gate", "up"))
    return functional.linear(functional.silu(gate) * up, weights["down_proj.weight"])


def split_heads(x, heads):
    return x.unflatten(-1, (heads, x.shape[-1] // heads)).transpose(1, 2)


def fractal(x, weights, heads):
    projections = zip(weights["w_qkv"], weights["b_qkv"], strict=True)
    q, k, v = (split_heads(x @ w + b, heads) for w, b in projections)
    y = 0
    for level, share in enumerate(weights["level_logits"].softmax(0)):
        offset = ((1 + math.sqrt(5)) / 2) ** (-2 * level)
        if "level_offsets" in weights:
            offset = weights["level_offsets"][level]
        y = y + share * linear(q, k, v, offset=offset)
    return y.transpose(1, 2).flatten(2) @ weights["w_out"] + weights["b_out"]


def hybrid(x, weights, causal, rope_base):
    router = under(weights, "alpha_router.0.")
    alpha = functional.linear(x, router["weight"], router["bias"]).sigmoid().mT.unsqueeze(-1)
    q, k, v = (
        split_heads(functional.linear(x, weights[f"{name}_proj.weight"]), alpha.shape[1])
        for name in "qkv"
    )
    q, k = rope(q, rope_base), rope(k, rope_base)
    by_softmax = functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
    products = elu1(q) @ elu1(k).mT * causal_mask(x.shape[1], x.shape[1], causal)
    by_linear = products @ v / (products.sum(-1, keepdim=True) + 1e-6)
    y = alpha * by_softmax + (1 - alpha) * by_linear
    return functional.linear(y.transpose(1, 2).flatten(2), weights["o_proj.weight"])


def transformer_layer(x, weights, causal, rope_base):
    normed = rmsnorm(x, under(weights, "attn_norm."))
    h = x + hybrid(normed, under(weights, "attention."), causal, rope_base)
    return h + swiglu(rmsnorm(h, under(weights, "ffn_norm.")), under(weights, "ffn."))


def axial(x, weights, layers, axes, gate, kernel_residual):
    for layer in range(layers):
        norm = under(weights, f"norms.{layer}.")
        h = functional.layer_norm(x, x.shape[-1:], norm["weight"], norm["bias"])
        for place, axis in enumerate(axes):
            index = layer * len(axes) + place
            lines = h.movedim(axis + 1, -2)
            q, k = (functional.linear(lines, weights[f"{name}.{index}.weight"]) for name in "qk")
            scores = q @ k.mT / math.sqrt(x.shape[-1]) + weights[f"bias.{index}"]
            if kernel_residual:
                identity = torch.eye(lines.shape[-2], dtype=x.dtype)
                scores = scores + weights[f"gamma.{index}"] * identity
            kernel = scores.softmax(-1) if gate == "softmax" else functional.leaky_relu(scores)
            h = (kernel @ lines).movedim(-2, axis + 1)
        x = x + functional.linear(h, weights[f"out.{layer}.weight"], weights[f"out.{layer}.bias"])
    return x


KERNELS = [softmax, linear, gated_delta, rope, axial_contract, rmsnorm, swiglu]
KERNELS += [fractal, hybrid, transformer_layer, axial]


def check_gradients(kernel, variant, **options):
    conventions = {"align": "bottom_right"} if variant == "softmax" else {}
    gate = partial(attncheck.check, gradients=True, precision="eager", cases=CASES, seed=SEED)
    return gate(kernel, variant=variant, params=conventions, property="gradients", **options)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.__name__)
def test_autograd_passes(kernel):
    report = check_gradients(kernel, kernel.__name__, dtype=["f32", "f16", "bf16"])
    assert report.passed, report


def chunkwise_delta(q, k, v, scale, log_decay, beta):
    """The WY form as fused kernels compute it: in f32, with rounded operands."""
    if beta is None or (log_decay is not None and log_decay.dim() > 3):
        raise attncheck.Unsupported("it takes a beta and at most one decay for each token")
    dtype = q.dtype

    def product(a, b):
        return a.to(dtype).float() @ b.to(dtype).float()

    logs = torch.zeros(beta.shape) if log_decay is None else log_decay
    state = torch.zeros(*k.shape[:2], k.shape[3], v.shape[3])
    rows = []
    tensors = (q, k, v, logs[..., None], beta[..., None])
    chunks = (x.float().split(64, 2) for x in tensors)
    for queries, keys, values, steps, betas in zip(*chunks, strict=True):
        sums = steps.cumsum(2)
        decays = (sums - sums.mT).tril().exp().tril()
        eye = torch.eye(keys.shape[2])
        below = (product(betas * keys, keys.mT) * decays).tril(-1)
        inverse = torch.linalg.solve_triangular(eye + below, eye, upper=False)
        readers = product(inverse, betas * keys * sums.exp())
        updates = product(inverse, betas * values) - product(readers, state)
        weights = product(queries, keys.mT) * decays
        rows.append(scale * (product(queries, state) * sums.exp() + product(weights, updates)))
        last = sums[:, :, -1:]
        state = state * last.exp() + product(keys.mT, updates * (last - sums).exp())
    return torch.cat(rows, 2).to(dtype)


def test_the_backward_of_a_chunkwise_delta_rule_passes_on_a_repeated_key():
    torch.manual_seed(0)
    q, v, grad_out = torch.randn(3, 1, 1, 96, 8).bfloat16()
    k = functional.normalize(torch.randn(8), dim=0).repeat(1, 1, 96, 1).bfloat16()
    inputs = {"q": q, "k": k, "v": v, "beta": torch.full((1, 1, 96), 0.9).bfloat16()}
    leaves = {name: x.clone().requires_grad_() for name, x in inputs.items()}
    out = chunkwise_delta(scale=8**-0.5, log_decay=None, **leaves)
    out.backward(grad_out)
    result = {"out": out.detach()} | {f"grad.{name}": x.grad for name, x in leaves.items()}
    judge = partial(attncheck.compare, "gated_delta", inputs | {"grad_out": grad_out})
    assert (report := judge(result)).passed, report
    assert judge(result | {"grad.v": result["grad.v"] * 1.5}).verdict == "fail"


def test_the_backward_of_a_chunkwise_delta_rule_passes_the_gate():
    dims = {"Hq": "H", "B": "1n", "L": "1n"}
    options = {"gradients": True, "property": "gradients", "cases": 2 * CASES, "seed": SEED}
    report = attncheck.check(
        chunkwise_delta, variant="gated_delta", dtype="bf16", dims=dims, **options
    )
    assert report.passed, report


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_a_layer_that_detaches_its_gate_fails(dtype):
    def detached(x, weights):
        gate, up = (functional.linear(x, weights[f"{name}_proj.weight"]) for name in ("gate", "up"))
        return functional.linear(gate * gate.detach().sigmoid() * up, weights["down_proj.weight"])

    report = check_gradients(detached, "swiglu", dtype=dtype)
    assert report.verdict == "fail"
    assert "the forward pass is right" in str(report)


def test_a_gradient_that_is_slightly_too_large_is_not_put_down_to_rounding():
    torch.manual_seed(0)
    q, k, v, grad_out = torch.randn(4, 1, 2, 128, 32).bfloat16()
    inputs = {"q": q, "k": k, "v": v, "grad_out": grad_out}
    result = attncheck.run("softmax", inputs)
    result["grad.k"] = (result["grad.k"].float() * 1.02).bfloat16()
    assert "grad.k is the right one times 1.02" in str(attncheck.compare("softmax", inputs, result))
