"""Variants as public libraries compute them, in f64."""

import inspect
import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from outside_cores import Outputs, visible_keys
from torch import Tensor


def sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    align: str = "top_left",
) -> Outputs:
    if cu_seqlens is not None:
        key_starts = cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
        qs = q.split(cu_seqlens.diff().tolist(), dim=2)
        ks, vs = (x.split(key_starts.diff().tolist(), dim=2) for x in (k, v))
        outs = [
            sdpa(one_q, one_k, one_v, scale=scale, causal=causal, align=align)["out"]
            for one_q, one_k, one_v in zip(qs, ks, vs, strict=True)
        ]
        return {"out": torch.cat(outs, dim=2)}

    visible, _ = visible_keys(q.shape[2], k.shape[2], causal=causal, align=align)
    if mask is not None:
        visible = visible & mask
    attn_mask = visible if bias is None else bias.where(visible, -math.inf)
    return {"out": F.scaled_dot_product_attention(q, k, v, attn_mask, scale=scale, enable_gqa=True)}


def index_copy(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slot_mapping: Tensor
) -> Outputs:
    kept = slot_mapping >= 0

    def appended(pool: Tensor, tokens: Tensor) -> Tensor:
        pages = pool.transpose(1, 2)
        slots = pages.flatten(0, 1).index_copy(0, slot_mapping[kept], tokens[kept])
        return slots.view(pages.shape).transpose(1, 2)

    return {"k_cache": appended(k_cache, k), "v_cache": appended(v_cache, v)}


def _onnx_operator_in_f64() -> Any:
    """ONNX's reference casts everything to float32, so a copy of its module is loaded without."""
    from onnx.reference.ops import op_linear_attention

    names: dict[str, Any] = {"__name__": "op_linear_attention_f64"}
    exec(inspect.getsource(op_linear_attention).replace("np.float32", "np.float64"), names)
    return names["LinearAttention"]


def onnx_linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
    state_s: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    feature_map: str = "identity",
    normalize: str = "none",
) -> Outputs:
    if (feature_map, normalize) != ("identity", "none"):
        raise ValueError("ONNX's LinearAttention has no feature map and does not normalize")
    operator = _onnx_operator_in_f64()
    tokens = {"query": q, "key": k, "value": v, "decay": log_decay, "beta": beta}
    rule = "_".join(word for word, x in [("gated", log_decay), ("delta", beta)] if x is not None)
    starts = [0, q.shape[2]] if cu_seqlens is None else cu_seqlens.tolist()

    outs, finals = [], []
    for n, (start, end) in enumerate(itertools.pairwise(starts)):
        feeds = {
            name: x[:, :, start:end].transpose(1, 2).flatten(2).numpy()
            for name, x in tokens.items()
            if x is not None
        }
        if state_s is not None:
            feeds["past_state"] = (state_s if cu_seqlens is None else state_s[n : n + 1]).numpy()
        heads = {"q_num_heads": q.shape[1], "kv_num_heads": k.shape[1]}
        out, final = operator._run(
            None, **feeds, **heads, scale=scale, update_rule=rule or "linear"
        )
        outs.append(torch.from_numpy(out).unflatten(2, (q.shape[1], v.shape[3])).transpose(1, 2))
        finals.append(torch.from_numpy(final))
    return {"out": torch.cat(outs, dim=2), "final_s": torch.cat(finals)}
