"""vLLM's Triton kernel for batches that mix prefill and decode. It has NOT BEEN RUN on a GPU.

python vllm_paged.py
"""

import sys

import attncheck
from torch import Tensor
from vllm.v1.attention.ops.triton_unified_attention import unified_attention


def vllm_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens: Tensor,
    block_table: Tensor,
    kv_len: Tensor,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
    window_left: int | None,
    causal: bool,
) -> None:
    unified_attention(
        q[0],
        k,
        v,
        out[0],
        cu_seqlens_q=cu_seqlens,
        max_seqlen_q=int(cu_seqlens.diff().max()),
        seqused_k=kv_len,
        max_seqlen_k=int(kv_len.max()),
        softmax_scale=scale,
        causal=causal,
        window_size=(-1, -1) if window_left is None else (window_left, 0),
        block_table=block_table,
        softcap=softcap,
        q_descale=None,
        k_descale=None,
        v_descale=None,
        sinks=sinks,
    )


def check(device: str = "cuda", cases: int | None = None) -> attncheck.Report:
    return attncheck.check(
        vllm_attention,
        variant="softmax",
        dtype=["f16", "bf16"],
        always=["block_table", "cu_seqlens"],
        params={"causal": True, "align": "bottom_right"},
        dims={"S": "16n", "D": [64, 128, 256], "Dv": "D", "Lq": "1n"},
        layout="bshd",
        device=device,
        cases=cases,
    )


if __name__ == "__main__":
    print(report := check())
    sys.exit(0 if report.passed else 1)
