"""PyTorch's experimental paged FlexAttention, unfused and compiled for the CPU."""

import pytest
import torch
from torch.nn.attention.experimental._paged_attention import PagedAttention
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

pytestmark = [
    pytest.mark.peer,
    pytest.mark.filterwarnings("ignore:flex_attention called without"),
]
# The unfused form scores every slot of the pool, so the pool stays small.
ANY_SHAPE = {"B": "1..4", "Lq": "1..100", "Lk": "1..400", "S": "1..128", "P": "1..512"}
# One shape, so one compilation.
ONE_SHAPE = {"B": 3, "Hq": 4, "Hkv": 2, "Lq": 5, "Lk": 150, "D": 32, "Dv": 32, "S": 16, "P": 64}


def pager_for(pool, block_table, kv_len):
    """PyTorch's pager, in the state in which `reserve` would leave it for this table."""
    pages, _, slots, _ = pool.shape
    pager = PagedAttention(pages, slots, len(block_table), device="cpu")
    for n, length in enumerate(kv_len.tolist()):
        used = block_table[n, : -(-length // slots)].long()
        pager.page_table[n, : len(used)] = used
        pager.physical_to_logical[n, used] = torch.arange(len(used))
    return pager


def as_cache(pool):
    return pool.transpose(0, 1).flatten(1, 2)[None].contiguous()


def paged_flex_with(attention):
    def paged_flex(q, k, v, block_table, kv_len, causal, scale):
        batch, _, queries, _ = q.shape
        pages, _, slots, _ = k.shape
        pager = pager_for(k, block_table, kv_len)
        lengths = kv_len.long()
        # The last key that each query sees.
        last = (lengths[:, None] - 1).repeat(1, queries)
        last -= torch.arange(queries).flip(0) if causal else 0
        logical = create_block_mask(
            lambda b, h, i, j: j <= last[b, i],
            *(batch, None, queries, pages * slots, "cpu"),
            BLOCK_SIZE=(128, slots),
        )
        return attention(
            *(q.contiguous(), as_cache(k), as_cache(v)),
            block_mask=pager.convert_logical_block_mask(logical, kv_len=lengths),
            scale=scale,
            enable_gqa=True,
        )

    return paged_flex


@pytest.fixture
def paged_gate(gate):
    def run(attention, **options):
        fixed = {"dtype": "bf16", "always": ["block_table"], "params": {"align": "bottom_right"}}
        return gate(paged_flex_with(attention), **fixed, **options)

    return run


def test_unfused_passes(paged_gate):
    assert paged_gate(flex_attention, dims=ANY_SHAPE, cases=48).passed


def test_compiled_passes(paged_gate):
    torch.compiler.reset()
    compiled = torch.compile(flex_attention)
    assert paged_gate(compiled, dims=ONE_SHAPE, cases=48).passed
