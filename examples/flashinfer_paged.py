"""FlashInfer's paged prefill, which also decodes. It has NOT BEEN RUN on a GPU.

python flashinfer_paged.py
"""

import functools
import sys

import attncheck
import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper
from torch import Tensor


@functools.cache
def workspace_on(device: torch.device) -> Tensor:
    """Of the size that FlashInfer recommends."""
    return torch.zeros(128 * 2**20, dtype=torch.uint8, device=device)


def flashinfer_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor,
    scale: float,
    softcap: float,
    window_left: int | None,
    causal: bool,
) -> dict[str, Tensor]:
    wrapper = BatchPrefillWithPagedKVCacheWrapper(workspace_on(q.device), kv_layout="NHD")
    wrapper.plan(
        cu_seqlens,
        kv_indptr,
        kv_indices,
        kv_last_page_len,
        num_qo_heads=q.shape[2],
        num_kv_heads=k.shape[2],
        head_dim_qk=q.shape[3],
        page_size=k.shape[1],
        causal=causal,
        sm_scale=scale,
        window_left=-1 if window_left is None else window_left,
        logits_soft_cap=softcap,
        q_data_type=q.dtype,
    )
    out, lse = wrapper.run(q[0], (k, v), return_lse=True)
    return {"out": out[None], "lse": lse.T[None]}


def check(device: str = "cuda", cases: int | None = None) -> attncheck.Report:
    return attncheck.check(
        flashinfer_attention,
        variant="softmax",
        dtype=["f16", "bf16"],
        always=["kv_indptr", "cu_seqlens"],
        params={"align": "bottom_right", "lse_base": "2"},
        dims={"D": [64, 128, 256], "Dv": "D", "Lq": "1n"},
        layout="bshd",
        device=device,
        cases=cases,
    )


if __name__ == "__main__":
    print(report := check())
    sys.exit(0 if report.passed else 1)
