"""The layers in plain PyTorch, written from docs/variants.md. `weights` has state_dict names."""

import math
from typing import Any

import outside_cores as cores
import torch
import torch.nn.functional as F
from outside_cores import Outputs
from torch import Tensor

Weights = dict[str, Tensor]


def _under(prefix: str, weights: Weights) -> Weights:
    return {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def _join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def rmsnorm(x: Tensor, weight: Tensor | None = None, epsilon: float = 1e-6) -> Outputs:
    return {"out": F.rms_norm(x, x.shape[-1:], weight, epsilon)}


def swiglu(x: Tensor, weights: Weights) -> Outputs:
    gate, up = (F.linear(x, weights[f"{name}_proj.weight"]) for name in ("gate", "up"))
    return {"out": F.linear(F.silu(gate) * up, weights["down_proj.weight"])}


def fractal(
    x: Tensor,
    w_qkv: Tensor,
    b_qkv: Tensor,
    w_out: Tensor,
    b_out: Tensor,
    level_logits: Tensor,
    heads: int,
    level_offsets: Tensor | None = None,
    state_s: Tensor | None = None,
    state_z: Tensor | None = None,
) -> Outputs:
    q, k, v = (_split_heads(x @ w_qkv[i] + b_qkv[i], heads) for i in range(3))
    levels = []
    for n in range(len(level_logits)):
        offset = ((1 + math.sqrt(5)) / 2) ** (-2 * n) if level_offsets is None else level_offsets[n]
        s, z = (None if state is None else state[:, n] for state in (state_s, state_z))
        levels.append(cores.linear(q, k, v, s, z, offset=offset))
    outputs = {name: torch.stack([level[name] for level in levels], dim=1) for name in levels[0]}
    mixed = torch.einsum("n,bnhld->bhld", level_logits.softmax(dim=0), outputs["out"])
    return outputs | {"out": _join_heads(mixed) @ w_out + b_out}


def hybrid(
    x: Tensor,
    weights: Weights,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
    mask: Tensor | None = None,
    causal: bool = True,
    softcap: float = 0,
    rope_base: float = 10000,
    linear_scope: str = "visible",
) -> Outputs:
    router = F.linear(x, weights["alpha_router.0.weight"], weights["alpha_router.0.bias"])
    heads = router.shape[2]
    q, k, v = (_split_heads(F.linear(x, weights[f"{name}_proj.weight"]), heads) for name in "qkv")
    past = 0 if past_k is None else past_k.shape[2]
    q, k = (cores.rope(y, base=rope_base, position_offset=past)["out"] for y in (q, k))
    if past_k is not None and past_v is not None:
        k, v = torch.cat([past_k, k], dim=2), torch.cat([past_v, v], dim=2)

    visible, _ = cores.visible_keys(q.shape[2], k.shape[2], causal=causal, align="bottom_right")
    if mask is not None:
        visible = visible & mask
    by_softmax = cores.softmax(q, k, v, mask=visible, softcap=softcap)["out"]
    products = cores.elu1(q) @ cores.elu1(k).mT
    if linear_scope == "visible":
        products = products.where(visible, 0)
    by_linear = products @ v / (products.sum(dim=3, keepdim=True) + 1e-6)

    alpha = _split_heads(router.sigmoid(), heads)
    blend = _join_heads(alpha * by_softmax + (1 - alpha) * by_linear)
    return {"out": F.linear(blend, weights["o_proj.weight"]), "present_k": k, "present_v": v}


def transformer_layer(x: Tensor, weights: Weights, **options: Any) -> Outputs:
    normed = rmsnorm(x, weights["attn_norm.weight"])["out"]
    attention = hybrid(normed, _under("attention.", weights), **options)
    h = x + attention["out"]
    normed = rmsnorm(h, weights["ffn_norm.weight"])["out"]
    return attention | {"out": h + swiglu(normed, _under("ffn.", weights))["out"]}


def _pooled(h: Tensor, present: Tensor, axis: int, pooling: str) -> Tensor:
    """The features [B, (T,) 1…, A, C] that all lines along `axis` share."""
    counted = present.movedim(axis, -1)[..., None]
    cells = h.movedim(axis - present.dim() - 1, -2)
    if pooling == "present":
        cells = cells.where(counted, 0)
    count = counted.double()
    for other in range(-counted.dim(), -2):
        cells, count = cells.sum(dim=other, keepdim=True), count.sum(dim=other, keepdim=True)
    return cells / count.clamp(min=1)


def _along_time(x: Tensor, mixer: str, weights: Weights, params: dict[str, Any]) -> Tensor:
    cells = x.movedim(1, -2)
    sequences = cells.flatten(0, -3)
    if mixer == "fractal":
        mixed = fractal(sequences, **weights | params)
    else:
        mixed = hybrid(sequences, weights, **params)
    return mixed["out"].view(cells.shape).movedim(-2, 1)


def axial(
    x: Tensor,
    weights: Weights,
    layers: int,
    valid: Tensor | None = None,
    axes: list[int] | None = None,
    time: bool = False,
    per_line: bool = True,
    pooling: str = "present",
    gate: str = "softmax",
    qk_norm: bool = False,
    kernel_residual: bool = False,
    norm: bool = True,
    residual: bool = True,
    mixer: str = "none",
    mixer_params: dict[str, Any] | None = None,
) -> Outputs:
    first_axis = 2 if time else 1
    present = torch.ones(x.shape[first_axis:-1], dtype=torch.bool) if valid is None else valid
    axes = axes or list(range(present.dim()))

    def normed(y: Tensor, name: str) -> Tensor:
        return F.layer_norm(y, y.shape[-1:], **_under(name, weights)) if norm else y

    def contracted(h: Tensor, axis: int, i: int) -> Tensor:
        lines = h.movedim(first_axis + axis, -2)
        features = lines if per_line else _pooled(h, present, axis, pooling)
        q, k = (F.linear(features, weights[f"{name}.{i}.weight"]) for name in "qk")
        if qk_norm:
            q, k = rmsnorm(q)["out"], rmsnorm(k)["out"]
        scores = q @ k.mT / math.sqrt(h.shape[-1]) + weights[f"bias.{i}"]
        if kernel_residual:
            scores = scores + weights[f"gamma.{i}"] * torch.eye(scores.shape[-1]).double()
        if gate == "softmax":
            # Not -inf, which would give NaN on a line with no present cell.
            kernel = scores.where(present.movedim(axis, -1)[..., None, :], -1e300).softmax(dim=-1)
        else:
            kernel = F.leaky_relu(scores, 0.01)
        each_line = kernel.expand(*lines.shape[:-1], -1).flatten(0, -3)
        return cores.axial_contract(h, each_line, axis, valid, time)["out"]

    x = x.where(present[..., None], 0)
    for layer in range(layers):
        h = normed(x, f"norms.{layer}.")
        for j, axis in enumerate(axes):
            h = contracted(h, axis, layer * len(axes) + j)
        h = F.linear(h, **_under(f"out.{layer}.", weights))
        x = (x + h if residual else h).where(present[..., None], 0)
        if mixer != "none":
            h = normed(x, f"time_norms.{layer}.")
            h = _along_time(h, mixer, _under(f"mixers.{layer}.", weights), mixer_params or {})
            x = (x + h).where(present[..., None], 0)
    return {"out": x}
