"""The benchmark's workloads in eager PyTorch, on the device of their inputs.

Each function covers the options that its workload uses, and returns `out`.
"""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

Weights = Mapping[str, Tensor]
CausalSums = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

CHUNK = 64


def sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    grouped = q.shape[1] != k.shape[1]
    return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)


def causal_sdpa_with_gradients(
    q: Tensor, k: Tensor, v: Tensor, grad_out: Tensor
) -> dict[str, Tensor]:
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    with torch.enable_grad():
        out = sdpa(q, k, v, causal=True)
    grad_q, grad_k, grad_v = torch.autograd.grad(out, (q, k, v), grad_out)
    return {"out": out.detach(), "grad.q": grad_q, "grad.k": grad_k, "grad.v": grad_v}


def sdpa_folded_decode(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Pass a group's heads as queries, so that its keys are read once."""
    batch, heads, _, width = q.shape
    folded = q.view(batch, k.shape[1], -1, width)
    return sdpa(folded, k, v, causal=False).reshape(batch, heads, 1, -1)


def gather_pages(pool: Tensor, pages: Tensor) -> Tensor:
    """One sequence's keys [1,Hkv,L,D] from a pool [P,Hkv,S,D], in a single copy."""
    return pool.transpose(0, 1).index_select(1, pages).flatten(1, 2)[None]


def gather_head_pages(pool: Tensor, pages: Tensor) -> Tensor:
    """The same, with each head's part of a page as one row to select."""
    _, heads, _, width = pool.shape
    rows = pages * heads + torch.arange(heads, device=pool.device)[:, None]
    return pool.flatten(0, 1).index_select(0, rows.flatten()).view(1, heads, -1, width)


def paged_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_table: Tensor,
    kv_len: Tensor,
    gather: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    keys, values = (gather(pool, block_table[0])[:, :, : int(kv_len)] for pool in (k, v))
    return sdpa_folded_decode(q, keys, values)


def elu1(x: Tensor) -> Tensor:
    return functional.elu(x).add_(1)


def sums_at_once(a: Tensor, b: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Causal numerators and denominators, with all chunks in one batch of products."""
    a, b, v = (x.unflatten(2, (-1, CHUNK)) for x in (a, b, v))
    weights = (a @ b.mT).tril_()
    numerators = weights @ v
    states = (b[:, :, :-1].mT @ v[:, :, :-1]).cumsum_(2)
    numerators[:, :, 1:] += a[:, :, 1:] @ states
    denominators = weights.sum(-1, keepdim=True)
    denominators[:, :, 1:] += a[:, :, 1:] @ b[:, :, :-1].sum(3).cumsum_(2).unsqueeze(-1)
    return numerators.flatten(2, 3), denominators.flatten(2, 3)


def sums_in_turn(a: Tensor, b: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The same with a loop over the chunks, whose temporaries stay in cache."""
    shape = (*v.shape[:3], -1)
    a, b, v = (x.flatten(0, 1) for x in (a, b, v))
    s = v.new_zeros(v.shape[0], a.shape[-1], v.shape[-1])
    z = v.new_zeros(v.shape[0], a.shape[-1], 1)
    numerators, denominators = [], []
    for own_a, own_b, own_v in zip(*(x.split(CHUNK, 1) for x in (a, b, v)), strict=True):
        weights = torch.bmm(own_a, own_b.mT).tril_()
        numerators.append(torch.bmm(weights, own_v).baddbmm_(own_a, s))
        denominators.append(weights.sum(-1, keepdim=True).baddbmm_(own_a, z))
        s.baddbmm_(own_b.mT, own_v)
        z += own_b.sum(1).unsqueeze(-1)
    return torch.cat(numerators, 1).view(shape), torch.cat(denominators, 1).view(shape)


def chunked_linear(q: Tensor, k: Tensor, v: Tensor, sums: CausalSums = sums_at_once) -> Tensor:
    numerators, denominators = sums(elu1(q), elu1(k), v)
    return numerators.mul_(torch.where(denominators > 1e-10, 1 / (denominators + 1e-20), 0))


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2).contiguous()


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def fractal(x: Tensor, weights: Weights, heads: int, sums: CausalSums = sums_at_once) -> Tensor:
    q, k, v = (
        split_heads(functional.linear(x, weight.T, bias), heads)
        for weight, bias in zip(weights["w_qkv"], weights["b_qkv"], strict=True)
    )
    y = torch.zeros_like(v)
    for level, share in enumerate(weights["level_logits"].softmax(0)):
        offset = ((1 + math.sqrt(5)) / 2) ** (-2 * level)
        y.addcmul_(chunked_linear(q + offset, k + offset, v, sums), share)
    return functional.linear(join_heads(y), weights["w_out"].T, weights["b_out"])


def hybrid(x: Tensor, weights: Weights, sums: CausalSums = sums_at_once) -> Tensor:
    route = functional.linear(x, weights["alpha_router.0.weight"], weights["alpha_router.0.bias"])
    q, k, v = (
        split_heads(functional.linear(x, weights[f"{name}_proj.weight"]), route.shape[-1])
        for name in "qkv"
    )
    pairs = q.shape[-1] // 2
    steps = torch.arange(pairs, dtype=torch.float64, device=x.device)
    positions = torch.arange(x.shape[1], dtype=torch.float64, device=x.device)
    angles = torch.outer(positions, 10000 ** (-steps / pairs))
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)

    def rotate(heads: Tensor) -> Tensor:
        a, b = heads.chunk(2, -1)
        return torch.cat([(a * cos).addcmul_(b, sin, value=-1), (b * cos).addcmul_(a, sin)], -1)

    q, k = rotate(q), rotate(k)
    numerators, denominators = sums(elu1(q), elu1(k), v)
    linear = numerators.div_(denominators + 1e-6)
    blended = linear.lerp_(sdpa(q, k, v, causal=True), route.sigmoid().mT.unsqueeze(-1))
    return functional.linear(join_heads(blended), weights["o_proj.weight"])


def attend_per_line(h: Tensor, present: Tensor, axis: int, own: Weights) -> Tensor:
    lines = h.movedim(axis + 1, -2).contiguous()
    flat = lines.view(h.shape[0], -1, *lines.shape[-2:])
    # Finite, so that a line with no present cell gives no NaN. Its result is never read.
    hidden = (present.movedim(axis, -1).reshape(1, -1, 1, flat.shape[2]) - 1) * 1e30
    q, k = functional.linear(flat, own["q"]), functional.linear(flat, own["k"])
    out = functional.scaled_dot_product_attention(q, k, flat, attn_mask=own["bias"] + hidden)
    return out.reshape(lines.shape).movedim(-2, axis + 1)


def attend_pooled(h: Tensor, present: Tensor, axis: int, own: Weights) -> Tensor:
    """One kernel for all lines, renormalized afterwards, with no transposed copy of `h`."""
    batch, length, channels = h.shape[0], present.shape[axis], h.shape[-1]
    outer = math.prod(present.shape[:axis])
    cells = present.view(outer, length, -1)
    kept = (h * present.unsqueeze(-1)).view(batch, outer, length, -1, channels)
    features = kept.sum((1, 3)) / cells.sum((0, 2)).clamp(min=1).unsqueeze(-1)
    scores = functional.linear(features, own["q"]) @ functional.linear(features, own["k"]).mT
    kernel = (scores / math.sqrt(channels) + own["bias"]).softmax(-1).unsqueeze(1)
    sums = (kernel @ cells).clamp_(min=torch.finfo(h.dtype).tiny).unsqueeze(-1)
    return (kernel @ kept.flatten(3)).view(kept.shape).div_(sums).view(h.shape)


def axial(x: Tensor, valid: Tensor, weights: Weights, layers: int, per_line: bool) -> Tensor:
    present = valid.to(x.dtype)
    attend = attend_per_line if per_line else attend_pooled
    x = torch.where(valid.unsqueeze(-1), x, 0)
    for layer in range(layers):
        gains, shifts = weights[f"norms.{layer}.weight"], weights[f"norms.{layer}.bias"]
        h = functional.layer_norm(x, x.shape[-1:], gains, shifts)
        for axis in range(valid.dim()):
            index = layer * valid.dim() + axis
            own = {name: weights[f"{name}.{index}.weight"] for name in "qk"}
            h = attend(h, present, axis, own | {"bias": weights[f"bias.{index}"]})
        h = functional.linear(h, weights[f"out.{layer}.weight"], weights[f"out.{layer}.bias"])
        x = h.add_(x).mul_(present.unsqueeze(-1))
    return x
