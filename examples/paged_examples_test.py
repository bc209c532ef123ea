"""The paged examples, on stand-ins that have the libraries' signatures and run on the CPU."""

import itertools
import math
import runpy
import sys
import types
from pathlib import Path

import attncheck
import pytest
import torch

EXAMPLES = Path(__file__).parent
# Beside each example's own limits, to keep these tests quick. Sequences still cross pages of 256.
SMALL = {"Hq": "1..4", "D": 64, "Lq": "1..80", "Lk": "0..1100", "P": "1..300"}


def read_pages(pool, pages, length):
    """The first `length` rows of a sequence, from a pool [P,S,Hkv,D]."""
    place = torch.arange(length)
    return pool[pages[place // pool.shape[1]], place % pool.shape[1]]


def read_consecutive_pages(pool, pages, length):
    """The planted bug: only the first entry is looked up."""
    return read_pages(pool, (pages[:1] + torch.arange(len(pages))) % len(pool), length)


def attend(q, k, v, scale, causal, left=-1, softcap=0, sinks=None):
    """One sequence [L,H,D] with its last query at its last key. Returns out, and lse [L,H]."""
    grouped = q.float().unflatten(1, (k.shape[1], -1))
    scores = scale * torch.einsum("ihgd,jhd->ihgj", grouped, k.float())
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    hidden = (causal & (behind < 0)) | ((left >= 0) & (behind > left))
    scores = scores.masked_fill(hidden[:, None, None], -math.inf)
    sink = torch.full((q.shape[1],), -math.inf) if sinks is None else sinks
    sink = sink.view(*grouped.shape[1:3], 1).expand(len(q), -1, -1, -1)
    scores = torch.cat([scores, sink], -1)
    weights = scores.softmax(-1)[..., :-1].masked_fill(hidden[:, None, None], 0)
    out = torch.einsum("ihgj,jhd->ihgd", weights, v.float())
    return out.flatten(1, 2).to(q.dtype), scores.logsumexp(-1).flatten(1)


def attend_packed(read, q, k, v, offsets, tables, lengths, *options):
    results = [
        attend(q[first:end], read(k, pages, length), read(v, pages, length), *options)
        for (first, end), pages, length in zip(
            itertools.pairwise(offsets.tolist()), tables, lengths.tolist(), strict=True
        )
    ]
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def require_int32(*tensors):
    assert all(tensor.dtype == torch.int32 for tensor in tensors)


def flash_attn_module(read):
    def flash_attn_with_kvcache(
        q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
        cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None,
        causal=False, window_size=(-1, -1), softcap=0.0, rotary_interleaved=True,
        alibi_slopes=None, num_splits=0, return_softmax_lse=False,
    ):  # fmt: skip
        require_int32(cache_seqlens, block_table)
        assert k_cache.shape[1] % 256 == 0
        offsets = torch.arange(len(q) + 1) * q.shape[1]
        cache = (k_cache, v_cache, offsets, block_table, cache_seqlens)
        options = (softmax_scale, causal, window_size[0], softcap)
        return attend_packed(read, q.flatten(0, 1), *cache, *options)[0].view(q.shape)

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
        softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
        deterministic=False, return_attn_probs=False, block_table=None,
    ):  # fmt: skip
        require_int32(cu_seqlens_q, cu_seqlens_k, block_table)
        lengths = cu_seqlens_k.diff()
        assert k.shape[1] % 256 == 0
        assert max_seqlen_q >= cu_seqlens_q.diff().max() and max_seqlen_k >= lengths.max()
        options = (softmax_scale, causal, window_size[0], softcap)
        return attend_packed(read, q, k, v, cu_seqlens_q, block_table, lengths, *options)[0]

    return types.SimpleNamespace(
        flash_attn_with_kvcache=flash_attn_with_kvcache,
        flash_attn_varlen_func=flash_attn_varlen_func,
    )


def vllm_module(read):
    def unified_attention(
        q, k, v, out, cu_seqlens_q, max_seqlen_q, seqused_k, max_seqlen_k, softmax_scale, causal,
        window_size, block_table, softcap, q_descale, k_descale, v_descale, alibi_slopes=None,
        output_scale=None, qq_bias=None, sinks=None,
    ):  # fmt: skip
        require_int32(cu_seqlens_q, seqused_k, block_table)
        assert causal and q_descale is None and k.shape[1] % 16 == 0
        assert max_seqlen_q >= cu_seqlens_q.diff().max() and max_seqlen_k >= seqused_k.max()
        options = (softmax_scale, causal, window_size[0], softcap, sinks)
        out.copy_(attend_packed(read, q, k, v, cu_seqlens_q, block_table, seqused_k, *options)[0])

    return types.SimpleNamespace(unified_attention=unified_attention)


def flashinfer_module(read):
    class BatchPrefillWithPagedKVCacheWrapper:
        def __init__(self, float_workspace_buffer, kv_layout="NHD"):
            assert float_workspace_buffer.dtype == torch.uint8 and kv_layout == "NHD"

        def plan(
            self, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len,
            num_qo_heads, num_kv_heads, head_dim_qk, page_size, head_dim_vo=None, custom_mask=None,
            packed_custom_mask=None, causal=False, pos_encoding_mode="NONE",
            use_fp16_qk_reduction=False, sm_scale=None, window_left=-1, logits_soft_cap=None,
            rope_scale=None, rope_theta=None, q_data_type="float16", kv_data_type=None,
        ):  # fmt: skip
            require_int32(qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len)
            pages = paged_kv_indptr.diff()
            lengths = (pages - 1).clamp(min=0) * page_size + paged_kv_last_page_len
            self.cache = (qo_indptr, paged_kv_indices.split(pages.tolist()), lengths)
            self.options = (sm_scale, causal, window_left, logits_soft_cap or 0)
            self.planned = (q_data_type, num_qo_heads, page_size, num_kv_heads, head_dim_qk)

        def run(self, q, paged_kv_cache, *args, return_lse=False):
            k, v = paged_kv_cache
            assert self.planned == (q.dtype, q.shape[1], *k.shape[1:])
            out, lse = attend_packed(read, q, k, v, *self.cache, *self.options)
            return (out, lse / math.log(2)) if return_lse else out

    return types.SimpleNamespace(
        BatchPrefillWithPagedKVCacheWrapper=BatchPrefillWithPagedKVCacheWrapper
    )


# The example, and the name of its function where it has several.
CALLS = {
    "kvcache": ("flash_attention_paged.py", ["with_kvcache"]),
    "varlen": ("flash_attention_paged.py", ["varlen"]),
    "vllm": ("vllm_paged.py", []),
    "flashinfer": ("flashinfer_paged.py", []),
}


@pytest.fixture(params=CALLS)
def check_example(request, monkeypatch):
    check = attncheck.check

    def check_small_cases(kernel, dims, **options):
        return check(kernel, dims=dims | SMALL, **options | {"dtype": "bf16"})

    def run(read):
        monkeypatch.setattr(attncheck, "check", check_small_cases)
        monkeypatch.setitem(sys.modules, "flash_attn", flash_attn_module(read))
        monkeypatch.setitem(sys.modules, "flashinfer", flashinfer_module(read))
        monkeypatch.setitem(
            sys.modules, "vllm.v1.attention.ops.triton_unified_attention", vllm_module(read)
        )
        file, functions = CALLS[request.param]
        example = runpy.run_path(EXAMPLES / file)
        return example["check"](*(example[name] for name in functions), device="cpu", cases=16)

    return run


def test_a_right_stand_in_passes(check_example):
    report = check_example(read_pages)
    assert report.passed, report


def test_a_stand_in_that_takes_pages_as_consecutive_fails(check_example):
    report = check_example(read_consecutive_pages)
    assert report.verdict == "fail", report
    assert "pages taken to follow each sequence's first one" in str(report), report
