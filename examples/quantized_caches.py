"""The calls of FlashAttention 3 on an fp8 cache, and of FlashMLA on a latent one.

They need a Hopper GPU, and have NOT BEEN RUN on one.

python quantized_caches.py
"""

import sys
from typing import Any

import attncheck
from flash_attn_interface import flash_attn_with_kvcache
from flash_mla import flash_mla_with_kvcache, get_mla_metadata
from torch import Tensor


def fp8_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_descale: Tensor,
    k_descale: Tensor,
    v_descale: Tensor,
    block_table: Tensor,
    kv_len: Tensor,
    scale: float,
    causal: bool,
) -> Any:
    return flash_attn_with_kvcache(
        q,
        k,
        v,
        cache_seqlens=kv_len,
        page_table=block_table,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        softmax_scale=scale,
        causal=causal,
    )


def check_fp8(device: str = "cuda", cases: int | None = None) -> attncheck.Report:
    return attncheck.check(
        fp8_decode,
        dtype="e4m3",
        precision="fp8",
        params={"descale": "head", "align": "bottom_right"},
        dims={"D": [64, 128], "Dv": "D", "B": "1n", "Lq": "1n"},
        always="block_table",
        layout="bshd",
        device=device,
        cases=cases,
    )


def latent_decode(
    q: Tensor,
    k: Tensor,
    value_dim: int,
    block_table: Tensor,
    kv_len: Tensor,
    scale: float,
    causal: bool,
) -> dict[str, Any]:
    metadata, splits = get_mla_metadata()
    out, lse = flash_mla_with_kvcache(
        q, k, block_table, kv_len, value_dim, metadata, splits, softmax_scale=scale, causal=causal
    )
    return {"out": out, "lse": lse}


def check_latent(device: str = "cuda", cases: int | None = None) -> attncheck.Report:
    return attncheck.check(
        latent_decode,
        dtype="bf16",
        params={"value_dim": 512, "align": "bottom_right", "lse_empty": "inf"},
        dims={"D": 576, "S": 64, "Hkv": 1, "B": "1n", "Lq": "1..4"},
        always="block_table",
        layout="bshd",
        device=device,
        cases=cases,
    )


if __name__ == "__main__":
    reports = [check_fp8(), check_latent()]
    print(*reports, sep="\n")
    sys.exit(0 if all(reports) else 1)
