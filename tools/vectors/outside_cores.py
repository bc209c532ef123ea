"""The core variants in plain PyTorch, written from docs/variants.md.

They share nothing with reference/. Each takes a case's tensors in f64 and its parameters as
keywords, and knows only the options that the stored vectors use.
"""

import math

import torch
from torch import Tensor

Outputs = dict[str, Tensor]


def visible_keys(
    queries: int,
    keys: int,
    kv_len: Tensor | None = None,
    causal: bool = False,
    align: str = "top_left",
    window_left: float = math.inf,
    window_right: float = math.inf,
) -> tuple[Tensor, Tensor]:
    """Which keys a query sees, and how far ahead of it each lies: both [B or 1, 1, Lq, Lk]."""
    lengths = (torch.tensor([keys]) if kv_len is None else kv_len).view(-1, 1, 1, 1)
    shift = lengths - queries if align == "bottom_right" else torch.zeros_like(lengths)
    ahead = torch.arange(keys) - (torch.arange(queries)[:, None] + shift)
    in_window = (ahead >= -window_left) & (ahead <= (0 if causal else window_right))
    return in_window & (torch.arange(keys) < lengths), ahead


def softmax(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_len: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    scale: float | None = None,
    softcap: float = 0,
    causal: bool = False,
    align: str = "top_left",
    window_left: float = math.inf,
    window_right: float = math.inf,
) -> Outputs:
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    visible, ahead = visible_keys(
        q.shape[2], k.shape[2], kv_len, causal, align, window_left, window_right
    )
    if mask is not None:
        visible = visible & mask
    # A key that no query sees may hold NaN.
    k, v = (x.where(visible.any(dim=2)[..., None], 0) for x in (k, v))

    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * ahead.abs()
    scores = scores.where(visible, -math.inf)

    sink = q.new_full(q.shape[1:2], -math.inf) if sinks is None else sinks
    lse = torch.cat([scores, sink[:, None, None].expand(*q.shape[:3], 1)], dim=3).logsumexp(dim=3)
    weights = torch.exp(scores - lse.where(lse.isfinite(), 0)[..., None])
    return {"out": weights @ v, "lse": lse}


def elu1(x: Tensor) -> Tensor:
    return torch.where(x > 0, x + 1, x.exp())


def linear(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state_s: Tensor | None = None,
    state_z: Tensor | None = None,
    feature_map: str = "elu1",
    offset: float | Tensor = 0,
    scale: float = 1,
    causal: bool = True,
    normalize: str = "guard",
    epsilon: float = 1e-6,
) -> Outputs:
    a, b = (elu1(x + offset) if feature_map == "elu1" else x + offset for x in (q, k))
    a = scale * a
    if state_s is None:
        state_s = q.new_zeros(*q.shape[:2], q.shape[3], v.shape[3])
    if state_z is None:
        state_z = q.new_zeros(*q.shape[:2], q.shape[3])

    weights = (a @ b.mT).tril() if causal else a @ b.mT
    out = weights @ v + a @ state_s
    divisor = weights.sum(dim=3, keepdim=True) + a @ state_z[..., None]
    if normalize == "guard":
        out = torch.where(divisor.abs() <= 1e-10, 0, out / (divisor + 1e-20))
    elif normalize == "epsilon":
        out = out / (divisor + epsilon)
    return {"out": out, "final_s": state_s + b.mT @ v, "final_z": state_z + b.sum(dim=2)}


def rope(
    x: Tensor,
    positions: Tensor | None = None,
    base: float = 10000,
    position_offset: int = 0,
    rotary_dim: int | None = None,
    interleaved: bool = False,
) -> Outputs:
    width = rotary_dim or x.shape[3]
    pairs = torch.arange(width // 2)
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + width // 2)
    if positions is None:
        positions = torch.arange(x.shape[2])[None]
    angles = (positions + position_offset)[:, None, :, None] * base ** (-2 * pairs.double() / width)

    turned = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * angles)
    out = x.clone()
    out[..., first], out[..., second] = turned.real, turned.imag
    return {"out": out}


def axial_contract(
    x: Tensor, kernel: Tensor, axis: int, valid: Tensor | None = None, time: bool = False
) -> Outputs:
    place = axis + (2 if time else 1)
    lines = x.movedim(place, -2)
    if kernel.dim() == 3:
        kernel = kernel.view(*lines.shape[:-2], *kernel.shape[1:])
    if valid is not None:
        present = valid.movedim(axis, -1)
        lines = lines.where(present[..., None], 0)
        kernel = kernel.where(present[..., None, :], 0)
        total, size = kernel.sum(dim=-1, keepdim=True), kernel.abs().sum(dim=-1, keepdim=True)
        kernel = kernel / total.where(total.abs() > 1e-3 * size, 1)
    return {"out": (kernel @ lines).movedim(-2, place)}
