"""FlashAttention 2 on a paged cache. It needs an NVIDIA GPU, and has NOT BEEN RUN on one.

python flash_attention_paged.py
"""

import sys
from collections.abc import Callable

import attncheck
import torch
from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from torch import Tensor


def with_kvcache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_table: Tensor,
    kv_len: Tensor,
    scale: float,
    softcap: float,
    window_left: int | None,
    causal: bool,
) -> Tensor:
    return flash_attn_with_kvcache(
        q,
        k,
        v,
        cache_seqlens=kv_len,
        block_table=block_table,
        softmax_scale=scale,
        causal=causal,
        window_size=(-1 if window_left is None else window_left, -1),
        softcap=softcap,
    )


def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    block_table: Tensor,
    kv_len: Tensor,
    scale: float,
    causal: bool,
) -> Tensor:
    out = flash_attn_varlen_func(
        q[0],
        k,
        v,
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_k=torch.nn.functional.pad(kv_len.cumsum(0, dtype=torch.int32), (1, 0)),
        max_seqlen_q=int(cu_seqlens.diff().max()),
        max_seqlen_k=int(kv_len.max()),
        softmax_scale=scale,
        causal=causal,
        block_table=block_table,
    )
    return out[None]


NEEDS = {with_kvcache: ["block_table"], varlen: ["block_table", "cu_seqlens"]}


def check(
    kernel: Callable[..., Tensor], device: str = "cuda", cases: int | None = None
) -> attncheck.Report:
    return attncheck.check(
        kernel,
        variant="softmax",
        dtype=["f16", "bf16"],
        always=NEEDS[kernel],
        params={"causal": True, "align": "bottom_right"},
        dims={"S": "256n", "D": [64, 128, 256], "Dv": "D", "B": "1n", "Lq": "1n"},
        layout="bshd",
        device=device,
        cases=cases,
    )


if __name__ == "__main__":
    reports = [check(with_kvcache), check(varlen)]
    print(*reports, sep="\n")
    sys.exit(0 if all(reports) else 1)
