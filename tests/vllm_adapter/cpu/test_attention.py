"""Compares paged attention with a float64 reference implementation."""

import random
from types import SimpleNamespace

import pytest
import torch

from tests.servers import HAS_GPU

if HAS_GPU:
    pytest.skip("the CPU adapter is disabled", allow_module_level=True)

from groundsteer.vllm_adapter.cpu import numba_kernels
from groundsteer.vllm_adapter.cpu.attention import SdpaImpl, SdpaMetadataBuilder

BLOCK_SIZE, BLOCKS_PER_REQUEST = 4, 8


def run_attention(layer, kv_cache, block_table, sequences, query_lens):
    """Attend from the last `query_len` tokens of each sequence, a triple of queries, keys and values."""
    for block_ids, (_, keys, values) in zip(block_table, sequences):
        positions = torch.arange(len(keys))
        slot_mapping = block_ids[positions // BLOCK_SIZE].long() * BLOCK_SIZE + positions % BLOCK_SIZE
        SdpaImpl.do_kv_cache_update(layer, None, keys, values, kv_cache, slot_mapping)
    batch = SimpleNamespace(
        num_reqs=len(query_lens),
        seq_lens=torch.tensor([len(keys) for _, keys, _ in sequences]).int(),
        query_start_loc=torch.tensor([0, *query_lens]).cumsum(0).int(),
        block_table_tensor=block_table,
        mm_req_doc_ranges=None,
    )
    spec = SimpleNamespace(block_size=BLOCK_SIZE, dtype=kv_cache.dtype, page_size_bytes=kv_cache[0].nbytes)
    metadata = SdpaMetadataBuilder(spec, [], None, "cpu").build(0, batch)
    query = torch.cat([queries[-query_len:] for (queries, _, _), query_len in zip(sequences, query_lens)])
    return SdpaImpl.forward(layer, None, query, None, None, kv_cache, metadata, torch.empty_like(query))


def make_layer(num_kv_heads, num_queries_per_kv, head_size, sliding_window=-1):
    return SimpleNamespace(
        num_kv_heads=num_kv_heads,
        num_queries_per_kv=num_queries_per_kv,
        head_size=head_size,
        sliding_window=sliding_window,
        scale=head_size**-0.5,
    )


def compute_reference_attention(layer, queries, keys, values):
    keys, values = (x.double().repeat_interleave(layer.num_queries_per_kv, 1) for x in (keys, values))
    distance = torch.arange(len(keys))[:, None] - torch.arange(len(keys))
    is_masked = (distance < 0) | ((distance >= layer.sliding_window) & (layer.sliding_window > 0))
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys) * layer.scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(is_masked, -torch.inf).softmax(-1), values)


@pytest.mark.parametrize("seed", range(24))
def test_mixed_prefill_and_decode_batch_matches_the_reference(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype, tolerance = (torch.bfloat16, 0.1) if seed % 4 == 3 else (torch.float32, 1e-4)
    num_kv_heads, num_queries_per_kv, head_size = (
        rng.randint(1, 3),
        rng.randint(1, 4),
        rng.choice([6, 64, 80]),
    )
    layer = make_layer(num_kv_heads, num_queries_per_kv, head_size, sliding_window=rng.choice([-1, 1, 5]))
    seq_lens = [rng.randint(1, BLOCK_SIZE * BLOCKS_PER_REQUEST) for _ in range(rng.randint(1, 7))]
    query_lens = [rng.choice([1, 1, rng.randint(1, seq_len)]) for seq_len in seq_lens]
    # Large queries give scores whose exponentials overflow unless the maximum is subtracted.
    query_scale = 100 if seed % 4 == 0 else 1
    qkv_specs = (num_kv_heads * num_queries_per_kv, query_scale), (num_kv_heads, 1), (num_kv_heads, 1)
    sequences = [
        [(torch.randn(seq_len, num_heads, head_size) * scale).to(dtype) for num_heads, scale in qkv_specs]
        for seq_len in seq_lens
    ]
    block_table = (torch.randperm(len(seq_lens) * BLOCKS_PER_REQUEST) + 1).view(-1, BLOCKS_PER_REQUEST).int()
    # The pages of a hybrid model are padded, so the cache may be strided.
    cache_shape = block_table.numel() + 1, rng.randint(1, 2), num_kv_heads, BLOCK_SIZE, 2 * head_size
    kv_cache = torch.zeros(cache_shape, dtype=dtype)[:, 0]
    expected = [
        compute_reference_attention(layer, *sequence)[-query_len:]
        for sequence, query_len in zip(sequences, query_lens)
    ]
    actual = run_attention(layer, kv_cache, block_table, sequences, query_lens)
    torch.testing.assert_close(actual.double(), torch.cat(expected), atol=tolerance, rtol=0)


def test_decode_is_bit_identical_for_any_thread_count(monkeypatch):
    torch.manual_seed(0)
    numba_kernels.sync_num_threads()
    layer, block_table = make_layer(3, 3, 64), torch.arange(1, BLOCKS_PER_REQUEST + 1)[None].int()
    kv_cache = torch.zeros(BLOCKS_PER_REQUEST + 1, 3, BLOCK_SIZE, 128)
    sequence = [torch.randn(30, num_heads, 64) for num_heads in (9, 3, 3)]
    expected = run_attention(layer, kv_cache, block_table, [sequence], [1])
    for num_threads in (1, 2, 4, 64):
        monkeypatch.setattr(numba_kernels, "sync_num_threads", lambda num_threads=num_threads: num_threads)
        assert run_attention(layer, kv_cache, block_table, [sequence], [1]).equal(expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("query_len", [1, 2])
@pytest.mark.parametrize("stale_value", [torch.nan, torch.inf, -torch.inf, 3e38])
def test_stale_block_contents_do_not_affect_the_output(stale_value, query_len, dtype):
    layer, kv_cache = make_layer(1, 1, 8), torch.zeros(2, 1, BLOCK_SIZE, 16, dtype=dtype)
    stale = torch.full((BLOCK_SIZE, 1, 8), stale_value, dtype=dtype)
    SdpaImpl.do_kv_cache_update(layer, None, stale, stale, kv_cache, torch.arange(BLOCK_SIZE, 2 * BLOCK_SIZE))
    ones = torch.ones(query_len, 1, 8, dtype=dtype)
    output = run_attention(layer, kv_cache, torch.tensor([[1]]).int(), [(ones, ones, ones)], [query_len])
    assert output.equal(ones)


def test_padding_tokens_are_not_written_to_allocated_blocks():
    kv_cache, ones = torch.zeros(3, 1, BLOCK_SIZE, 16), torch.ones(2, 1, 8)
    SdpaImpl.do_kv_cache_update(None, None, ones, ones, kv_cache, torch.tensor([-1, BLOCK_SIZE]))
    assert kv_cache[1].sum() == 16 and not kv_cache[2].any()
