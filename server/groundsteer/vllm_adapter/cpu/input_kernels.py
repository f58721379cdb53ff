"""The model runner's per-step input kernels, on NumPy views. Signatures and shapes are those of vLLM's.

A slot is a request's index in the runner's persistent state, and `idx_mapping` maps batch indices to slots.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.block_table import BlockTables
    from vllm.v1.worker.gpu.buffer_utils import FusedStagedWriter, StagedWriteTensor


def _locate_tokens(query_start_loc: Tensor, num_reqs: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each token's batch index, and its offset among that request's tokens."""
    starts = query_start_loc.numpy()[: num_reqs + 1]
    req_indices = np.repeat(np.arange(num_reqs), np.diff(starts))
    return req_indices, np.arange(len(req_indices)) - starts[req_indices]


def apply_write(
    output: Tensor,
    output_stride: int,
    write_indices: Tensor,
    write_starts: Tensor,
    write_contents: Tensor,
    write_cu_lens: Tensor,
    *_: object,
    **__: object,
) -> None:
    """Copy each staged write into its row of `output`."""
    flat_output, contents, begin = output.view(-1).numpy(), write_contents.numpy(), 0
    for row, start, end in zip(write_indices.tolist(), write_starts.tolist(), write_cu_lens.tolist()):
        flat_output[row * output_stride + start :][: end - begin] = contents[begin:end]
        begin = end


def apply_staged_writes(
    self: FusedStagedWriter, tensors: Sequence[StagedWriteTensor], output_ptrs: Tensor, output_strides: Tensor
) -> None:
    """Apply each tensor's writes separately, because `apply_write` cannot dereference `output_ptrs`."""
    for tensor in tensors:
        tensor.apply_write()


def prepare_prefill_inputs(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    """Copy the scheduled prompt tokens to `input_ids`, and those that follow to `next_prefill_tokens`."""
    starts, num_lookahead = query_start_loc.tolist(), len(next_prefill_tokens)
    num_computed, prefill_lens = num_computed_tokens.numpy(), prefill_len.numpy()
    for slot, start, stop in zip(idx_mapping.tolist(), starts, starts[1:]):
        if num_computed[slot] < prefill_lens[slot]:
            token_ids, end = all_token_ids.numpy()[slot], num_computed[slot] + stop - start
            input_ids.numpy()[start:stop] = token_ids[num_computed[slot] : end]
            lookahead = token_ids[end : prefill_lens[slot]][:num_lookahead]
            next_prefill_tokens.numpy()[:, slot] = np.pad(lookahead, (0, num_lookahead - len(lookahead)))


def prepare_pos_seq_lens(
    idx_mapping: Tensor, query_start_loc: Tensor, num_computed_tokens: Tensor, pos: Tensor, seq_lens: Tensor
) -> None:
    """Write each token's position to `pos`, and each request's length after this step to `seq_lens`."""
    num_computed = num_computed_tokens.numpy()[idx_mapping.numpy()]
    num_reqs = len(num_computed)
    req_indices, offsets = _locate_tokens(query_start_loc, num_reqs)
    pos.numpy()[: len(offsets)] = num_computed[req_indices] + offsets
    seq_lens.numpy()[:num_reqs] = num_computed + np.diff(query_start_loc.numpy()[: num_reqs + 1])
    seq_lens.numpy()[num_reqs:] = 0


def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int = 1,
) -> Tensor:
    """Write the sampled and draft tokens to `input_ids`. Return the token indices that need logits."""
    req_indices, offsets = _locate_tokens(cu_num_logits, len(idx_mapping))
    slots = idx_mapping.numpy()[req_indices]
    distance_to_end = np.diff(cu_num_logits.numpy())[req_indices] - offsets
    logits_indices = query_start_loc.numpy()[req_indices + 1] - distance_to_end
    lengths, prefill_lens = seq_lens.numpy()[req_indices], prefill_len.numpy()[slots]
    is_sampled = (offsets < num_new_sampled_tokens) & (lengths - distance_to_end >= prefill_lens)
    input_ids.numpy()[logits_indices[is_sampled]] = last_sampled_tokens.numpy()[slots[is_sampled], 0]
    is_draft = (offsets >= num_new_sampled_tokens) & (lengths > prefill_lens)
    draft_indices = offsets[is_draft] - num_new_sampled_tokens
    input_ids.numpy()[logits_indices[is_draft]] = draft_tokens.numpy()[slots[is_draft], draft_indices]
    return torch.from_numpy(logits_indices.astype(np.int64))


def get_num_sampled_and_rejected(
    num_sampled: Tensor,
    seq_lens: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    prefill_len: Tensor,
    single_token: bool = False,
) -> tuple[Tensor, Tensor]:
    """Count each request's sampled and rejected tokens. Both are 0 until its prefill is complete."""
    counts = num_sampled.numpy()
    is_prefilled = seq_lens.numpy()[: len(counts)] >= prefill_len.numpy()[idx_mapping.numpy()]
    counts[:] = (1 if single_token else counts) * is_prefilled
    num_rejected = (np.diff(cu_num_logits.numpy()[: len(counts) + 1]) - counts) * is_prefilled
    return num_sampled, torch.from_numpy(num_rejected.astype(counts.dtype))


def post_update(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
    draft_tokens: Tensor | None = None,
    draft_tokens_out: Tensor | None = None,
) -> None:
    """Append the sampled tokens to each request's state. Requests with slot -1 are skipped."""
    active = np.flatnonzero(idx_mapping.numpy() >= 0)
    slots, counts = idx_mapping.numpy()[active], num_sampled.numpy()[active]
    if draft_tokens is not None and draft_tokens_out is not None:
        draft_tokens_out.numpy()[slots] = draft_tokens.numpy()[active]
    for step in range(counts.max(initial=0)):
        step_slots, token_ids = slots[counts > step], sampled_tokens.numpy()[active[counts > step], step]
        last_sampled_tokens.numpy()[step_slots, 0] = token_ids
        # Async scheduling may sample one token beyond the maximum sequence length. That token is dropped.
        positions = total_len.numpy()[step_slots]
        in_bounds = positions < all_token_ids.shape[1]
        all_token_ids.numpy()[step_slots[in_bounds], positions[in_bounds]] = token_ids[in_bounds]
        total_len.numpy()[step_slots] += 1
        if output_bin_counts is not None:
            output_bin_counts.numpy()[step_slots, token_ids] += 1
    query_lens = 0 if query_start_loc is None else np.diff(query_start_loc.numpy())[active]
    num_computed_tokens.numpy()[slots] += query_lens - num_rejected.numpy()[active]


def prepare_rope_positions(
    positions: Tensor,
    positions_stride: int,
    prefill_positions: Tensor,
    slot_stride: int,
    axis_stride: int,
    prefill_delta: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    prefill_lens: Tensor,
    input_positions: Tensor,
    BLOCK_SIZE: int,
    NUM_DIMS: int,
) -> None:
    """Write M-RoPE `positions`, [NUM_DIMS, num_tokens]: precomputed in prefill, and offset in decode."""
    req_indices, offsets = _locate_tokens(query_start_loc, len(idx_mapping))
    slots, token_positions = idx_mapping.numpy()[req_indices], input_positions.numpy()[: len(req_indices)]
    precomputed = prefill_positions.view(-1, NUM_DIMS, axis_stride).numpy()[slots, :, token_positions].T
    is_prefill = token_positions - offsets < prefill_lens.numpy()[slots]
    positions.numpy()[:NUM_DIMS, : len(slots)] = np.where(
        is_prefill, precomputed, token_positions + prefill_delta.numpy()[slots]
    )


def gather_block_tables(
    self: BlockTables,
    idx_mapping: Tensor,
    num_reqs_padded: int,
    out: tuple[Tensor, ...] | None = None,
    out_ptrs: Tensor | None = None,
    num_computed_tokens: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Gather the batch's block tables. Attention masks stale entries outside a sequence or its window."""
    slots, tables = idx_mapping.numpy(), out or self.input_block_tables
    for source, table, num_blocks in zip(self.block_tables, tables, self.num_blocks.np):
        max_num_blocks = num_blocks[slots].max()
        table.numpy()[: len(slots), :max_num_blocks] = source.gpu.numpy()[slots, :max_num_blocks]
        table.numpy()[len(slots) : num_reqs_padded] = 0
    return tuple(table[:num_reqs_padded] for table in tables)


def compute_slot_mappings(
    self: BlockTables,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    num_tokens_padded: int,
    out: Tensor | None = None,
) -> Tensor:
    """Return each token's KV cache slot, [num_kv_cache_groups, num_tokens_padded], with -1 for padding."""
    slot_mappings = self.slot_mappings if out is None else out
    req_slots = idx_mapping.numpy()[_locate_tokens(query_start_loc, len(idx_mapping))[0]]
    slot_mappings.numpy()[:, :num_tokens_padded] = -1
    for group, (table, block_size) in enumerate(zip(self.block_tables, self.block_sizes)):
        if self._slot_mapping_enabled[group]:
            block_indices, offsets = np.divmod(positions.numpy()[: len(req_slots)], block_size)
            slot_mappings.numpy()[group, : len(req_slots)] = np.where(
                req_slots >= 0, table.gpu.numpy()[req_slots, block_indices] * block_size + offsets, -1
            )
    return slot_mappings[:, :num_tokens_padded]
