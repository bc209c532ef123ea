"""The example of quantized and latent caches, on stand-ins with the libraries' signatures."""

import math
import runpy
import sys
import types
from pathlib import Path

import attncheck
import pytest
import torch

EXAMPLES = Path(__file__).parent
PAGED = runpy.run_path(EXAMPLES / "paged_examples_test.py")
# Beside the example's own limits, to keep these tests quick.
SMALL = {"B": "1..3", "Hq": "1..4", "Lq": "1..4", "Lk": "0..140", "P": "1..40"}


def attend_pages(q, k, v, table, lengths, scale, causal, descales=None):
    results = []
    for n, (pages, length) in enumerate(zip(table, lengths.tolist(), strict=True)):
        rows = [q[n].float(), *(PAGED["read_pages"](x.float(), pages, length) for x in (k, v))]
        for i, descale in enumerate(descales or []):
            rows[i] = (
                rows[i] * descale[n].repeat_interleave(rows[i].shape[1] // k.shape[2])[:, None]
            )
        results.append(PAGED["attend"](*rows, scale, causal))
    out, lse = (torch.stack(parts) for parts in zip(*results, strict=True))
    return out.bfloat16(), lse.transpose(1, 2)


@pytest.fixture
def example(monkeypatch):
    faults = set()

    def flash_attn_with_kvcache(
        q, k_cache, v_cache, k=None, v=None, qv=None, cache_seqlens=None, page_table=None,
        q_descale=None, k_descale=None, v_descale=None, softmax_scale=None, causal=False,
    ):  # fmt: skip
        assert q.dtype == k_cache.dtype == v_cache.dtype == torch.float8_e4m3fn
        assert q_descale.shape == (len(q), k_cache.shape[2]) and q_descale.dtype == torch.float32
        descales = (q_descale, k_descale, k_descale if faults else v_descale)
        cache = (k_cache, v_cache, page_table, cache_seqlens)
        return attend_pages(q, *cache, softmax_scale, causal, descales)[0]

    def flash_mla_with_kvcache(
        q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata,
        num_splits=None, softmax_scale=None, causal=False,
    ):  # fmt: skip
        assert k_cache.shape[1:] == (64, 1, 576) and head_dim_v == 512
        values = k_cache[..., 64:] if faults else k_cache[..., :512]
        out, lse = attend_pages(
            q, k_cache, values, block_table, cache_seqlens, softmax_scale, causal
        )
        return out, lse.masked_fill(lse == -math.inf, math.inf)

    fa3 = types.SimpleNamespace(flash_attn_with_kvcache=flash_attn_with_kvcache)
    mla = types.SimpleNamespace(
        flash_mla_with_kvcache=flash_mla_with_kvcache, get_mla_metadata=lambda: (object(), None)
    )
    monkeypatch.setitem(sys.modules, "flash_attn_interface", fa3)
    monkeypatch.setitem(sys.modules, "flash_mla", mla)
    check = attncheck.check
    monkeypatch.setattr(
        attncheck,
        "check",
        lambda kernel, dims, **options: check(kernel, dims=dims | SMALL, **options),
    )
    return runpy.run_path(EXAMPLES / "quantized_caches.py"), faults


@pytest.mark.parametrize("name", ["check_fp8", "check_latent"])
def test_a_right_stand_in_passes_and_one_with_the_wrong_values_fails(example, name):
    functions, faults = example
    report = functions[name](device="cpu", cases=12)
    assert report.passed, report
    faults.add("wrong values")
    assert functions[name](device="cpu", cases=1).verdict == "fail"
