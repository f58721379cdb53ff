"""The paged attention backend: a Numba kernel for float32 decoding, and PyTorch for everything else."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionLayer,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec

from calibration_artifacts.errors import UserError
from groundsteer.vllm_adapter.cpu import numba_kernels
from groundsteer.vllm_adapter.cpu.sdpa import compute_attention, prefers_matmul

# The size of the keys and values that are gathered for one call, chosen to fit a core's L2 cache.
GROUP_BYTES = 768 << 10
# Attention by matmul makes more calls for each group, so it gains from larger groups.
MATMUL_GROUP_BYTES = 3 << 20
# Far above any real key or value, and low enough that its product with a real query is finite.
MAX_CACHED_MAGNITUDE = 1e15


@dataclass
class RequestGroup:
    """Requests with equal query lengths and similar sequence lengths, which share one attention call."""

    token_indices: Tensor  # [num_reqs * query_len], into the batch
    block_ids: Tensor  # [num_reqs * num_blocks], into the KV cache
    distance: Tensor  # [num_reqs, 1, query_len, kv_len]: query position minus key position
    bidirectional: Tensor | bool  # true where the query and the key belong to the same image
    masks: dict[int, Tensor] = field(default_factory=dict)  # by sliding window

    def get_mask(self, sliding_window: int, num_queries_per_kv: int, dtype: torch.dtype) -> Tensor:
        """Return the additive mask, [num_reqs, 1, query_len * num_queries_per_kv, kv_len]."""
        if sliding_window not in self.masks:
            visible = (self.distance >= 0) | self.bidirectional
            if sliding_window > 0:
                visible &= self.distance < sliding_window
            mask = torch.where(visible, 0.0, -torch.inf).to(dtype)
            self.masks[sliding_window] = mask.repeat_interleave(num_queries_per_kv, 2)
        return self.masks[sliding_window]


class DecodeBatch(NamedTuple):
    """Requests with one query token each, in the argument order of `numba_kernels.decode_attention`."""

    token_indices: np.ndarray  # [num_reqs], into the batch
    block_table: np.ndarray  # [num_reqs, num_blocks], into the KV cache
    seq_lens: np.ndarray  # [num_reqs]
    threads_per_request: int


@dataclass
class SdpaMetadata:
    groups: list[RequestGroup]
    decode_batch: DecodeBatch | None = None


class SdpaMetadataBuilder(AttentionMetadataBuilder[SdpaMetadata]):
    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.block_size = kv_cache_spec.block_size
        self.use_decode_kernel = kv_cache_spec.dtype == torch.float32
        group_bytes = MATMUL_GROUP_BYTES if prefers_matmul(kv_cache_spec.dtype) else GROUP_BYTES
        self.max_group_tokens = group_bytes * self.block_size // kv_cache_spec.page_size_bytes

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> SdpaMetadata:
        """Split the batch into one decode batch and groups of at most `max_group_tokens` cached tokens."""
        batch = common_attn_metadata
        seq_lens, query_lens = batch.seq_lens.tolist(), batch.query_start_loc.diff().tolist()
        order = sorted(range(batch.num_reqs), key=lambda index: (query_lens[index], -seq_lens[index]))
        metadata = SdpaMetadata([])
        for query_len, req_indices in groupby(order, query_lens.__getitem__):
            remaining = list(req_indices) if query_len else []
            if query_len == 1 and self.use_decode_kernel:
                metadata.decode_batch = self._build_decode_batch(batch, remaining)
                continue
            while remaining:
                max_seq_len = seq_lens[remaining[0]]
                group_indices = remaining[: max(1, self.max_group_tokens // max_seq_len)]
                del remaining[: len(group_indices)]
                num_blocks = -(-max_seq_len // self.block_size)
                metadata.groups.append(self._build_group(batch, group_indices, query_len, num_blocks))
        return metadata

    def _build_decode_batch(self, batch: CommonAttentionMetadata, longest_first: list[int]) -> DecodeBatch:
        num_threads = numba_kernels.sync_num_threads()
        # Order requests round-robin, because prange gives each thread a contiguous range.
        order = [index for thread in range(num_threads) for index in longest_first[thread::num_threads]]
        return DecodeBatch(
            token_indices=batch.query_start_loc.numpy()[order],
            block_table=batch.block_table_tensor.numpy()[order],
            seq_lens=batch.seq_lens.numpy()[order],
            threads_per_request=max(1, num_threads // len(order)),
        )

    def _build_group(
        self, batch: CommonAttentionMetadata, req_indices: list[int], query_len: int, num_blocks: int
    ) -> RequestGroup:
        indices, query_offsets = torch.tensor(req_indices), torch.arange(query_len)
        query_pos = (batch.seq_lens[indices, None] - query_len + query_offsets)[:, None, :, None]
        key_pos = torch.arange(num_blocks * self.block_size)
        bidirectional: Tensor | bool = False
        if batch.mm_req_doc_ranges and query_len > 1:
            for row, req_index in enumerate(req_indices):
                is_row = (torch.arange(len(req_indices)) == row).view(-1, 1, 1, 1)
                in_request = is_row & (key_pos < batch.seq_lens[req_index])
                for first, last in batch.mm_req_doc_ranges.get(req_index, []):
                    query_in_image = (first <= query_pos) & (query_pos <= last)
                    key_in_image = (first <= key_pos) & (key_pos <= last)
                    bidirectional = bidirectional | in_request & query_in_image & key_in_image
        return RequestGroup(
            token_indices=(batch.query_start_loc[indices, None] + query_offsets).flatten(),
            block_ids=batch.block_table_tensor[indices, :num_blocks].flatten(),
            distance=query_pos - key_pos,
            bidirectional=bidirectional,
        )


def _view_token_major(kv_cache: Tensor) -> Tensor:
    """Reinterpret vLLM's allocation as [num_blocks, block_size, 2, num_kv_heads, head_size]."""
    num_blocks, num_kv_heads, block_size, _ = kv_cache.shape
    return kv_cache.view(num_blocks, block_size, 2, num_kv_heads, -1)


class SdpaImpl(CPUAttentionBackendImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        modifies_scores = self.logits_soft_cap or self.alibi_slopes is not None or self.sinks is not None
        if modifies_scores or self.attn_type != AttentionType.DECODER:
            raise UserError("Soft caps, ALiBi, sinks and cross-attention need a GPU or a CPU build of vLLM")

    def do_kv_cache_update(
        self, layer: torch.nn.Module, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        """Write `key` and `value` to their slots, clamped and with NaN replaced by 0.

        Masked slots, which may hold another request's data, still enter the matmuls, where an additive
        mask cannot cancel a NaN or an infinity.
        """
        if not kv_cache.numel():
            return
        cache = _view_token_major(kv_cache)
        if kv_cache.dtype == torch.float32:
            cache_array, slots = cache.numpy(), slot_mapping.numpy()[: key.shape[0]]
            for kv_index, states in ((numba_kernels.KEY, key), (numba_kernels.VALUE, value)):
                numba_kernels.write_kv_cache(
                    states.contiguous().numpy(), slots, MAX_CACHED_MAGNITUDE, cache_array, kv_index
                )
        else:
            key_value = torch.stack([key, value], 1)[: len(slot_mapping)].nan_to_num_()
            limit = min(MAX_CACHED_MAGNITUDE, torch.finfo(key_value.dtype).max)
            # Padding tokens have slot -1. They go to block 0, which vLLM reserves and no request reads.
            clamped, block_size = slot_mapping.clamp_min(0), kv_cache.shape[2]
            cache[clamped // block_size, clamped % block_size] = key_value.clamp_(-limit, limit)

    def forward(
        self,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: SdpaMetadata | None,  # type: ignore[override]
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """Attend over `kv_cache`. `query` and `output` are [num_tokens, num_heads, head_size]."""
        if attn_metadata is None:
            return output.zero_()
        cache = _view_token_major(kv_cache)
        if decode_batch := attn_metadata.decode_batch:
            arrays = query.contiguous().numpy(), cache.numpy(), *decode_batch
            numba_kernels.decode_attention(*arrays, self.sliding_window, self.scale, output.numpy())
        num_kv_heads, num_queries_per_kv = self.num_kv_heads, self.num_queries_per_kv
        head_size = self.head_size
        for group in attn_metadata.groups:
            num_reqs = len(group.distance)
            key_value = cache.index_select(0, group.block_ids).view(num_reqs, -1, 2, num_kv_heads, head_size)
            keys, values = key_value.permute(2, 0, 3, 1, 4)
            # Query heads that share a KV head become extra query rows, so that keys are not repeated.
            queries = query.index_select(0, group.token_indices)
            queries = queries.view(num_reqs, -1, num_kv_heads, num_queries_per_kv, head_size)
            mask = group.get_mask(self.sliding_window, num_queries_per_kv, query.dtype)
            result = compute_attention(queries.transpose(1, 2).flatten(2, 3), keys, values, mask, self.scale)
            result = result.unflatten(2, (-1, num_queries_per_kv)).transpose(1, 2)
            result = result.reshape(-1, num_kv_heads * num_queries_per_kv, head_size)
            output.index_copy_(0, group.token_indices, result)
        return output


class SdpaBackend(CPUAttentionBackend):
    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: KVCacheSpec | None = None) -> list[int | MultipleOf]:
        return [MultipleOf(1)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        """Small blocks need less padding, and let the prefix cache cover most of a one-tile image."""
        return 16

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @staticmethod
    def get_impl_cls() -> type[SdpaImpl]:
        return SdpaImpl

    @staticmethod
    def get_builder_cls() -> type[SdpaMetadataBuilder]:  # type: ignore[override]
        return SdpaMetadataBuilder
