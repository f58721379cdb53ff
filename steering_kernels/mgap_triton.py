"""MGAP in two launches, which read the logits twice and write them once. `reference` has the formula.

The entropy depends on a whole row, so it must be computed before any logit changes. `mgap_reduce_kernel`
reduces slices of each row in parallel, so that a batch of one still occupies the GPU. `mgap_update_kernel`
combines the slices' statistics and applies the update.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from steering_kernels.triton_constants import (
    BETA,
    DELTA,
    ENTROPY,
    EPSILON,
    INF,
    MGAP_ALPHA,
    MGAP_LAMBDA,
    PARAMS_WIDTH,
    RANK_START,
    RANK_STOP,
    SLOT,
    TOKEN_STATE_WIDTH,
)

SLICE_SIZE = 8192
# `tl.dot` needs at least 16 along each axis.
BLOCK_ROWS = tl.constexpr(16)
BLOCK_RANKS = tl.constexpr(16)
BLOCK_COLUMNS = 256
# A scratch row holds five statistics of `num_slices` values each, followed by Vᵀh. With x = logits - max,
# they are max, Σeˣ, Σx·eˣ, ‖h‖ and the slice's part of ‖Vᵀh‖².
NUM_STATISTICS = tl.constexpr(5)


@triton.jit
def mgap_reduce_kernel(
    logits_ptr,
    logits_stride,
    hidden_states_ptr,
    hidden_states_stride,
    token_state_ptr,
    request_params_ptr,
    basis_ptr,
    scratch_ptr,
    VOCAB_SIZE: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    NUM_RANKS: tl.constexpr,
    NUM_SLICES: tl.constexpr,
    SLICE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    slice_index, row_index = tl.program_id(0), tl.program_id(1).to(tl.int64)
    slot = tl.load(token_state_ptr + row_index * TOKEN_STATE_WIDTH + SLOT).to(tl.int32)
    if slot < 0:
        return
    rank_start = tl.load(request_params_ptr + slot * PARAMS_WIDTH + RANK_START).to(tl.int32)
    rank_stop = tl.load(request_params_ptr + slot * PARAMS_WIDTH + RANK_STOP).to(tl.int32)
    if rank_start == rank_stop:
        return
    scratch_row_ptr = scratch_ptr + row_index * (NUM_STATISTICS * NUM_SLICES + NUM_RANKS)

    token_ids = slice_index * SLICE_SIZE + tl.arange(0, SLICE_SIZE)
    logits = tl.load(
        logits_ptr + row_index * logits_stride + token_ids, mask=token_ids < VOCAB_SIZE, other=-INF
    ).to(tl.float32)
    # A finite lower bound prevents NaN from masked tokens and fully masked slices.
    logits = tl.maximum(logits, -1e30)
    max_logit = tl.max(logits)
    exp_logits = tl.exp(logits - max_logit)
    tl.store(scratch_row_ptr + slice_index, max_logit)
    tl.store(scratch_row_ptr + NUM_SLICES + slice_index, tl.sum(exp_logits))
    tl.store(scratch_row_ptr + 2 * NUM_SLICES + slice_index, tl.sum(exp_logits * (logits - max_logit)))

    columns = tl.arange(0, BLOCK_SIZE)
    hidden_state = tl.load(
        hidden_states_ptr + row_index * hidden_states_stride + columns, mask=columns < HIDDEN_SIZE, other=0
    ).to(tl.float32)
    tl.store(scratch_row_ptr + 3 * NUM_SLICES + slice_index, tl.sqrt(tl.sum(hidden_state * hidden_state)))
    squared_norm = 0.0
    for rank in range(rank_start + slice_index, rank_stop, NUM_SLICES):
        coefficient = tl.sum(
            hidden_state
            * tl.load(basis_ptr + rank * HIDDEN_SIZE + columns, mask=columns < HIDDEN_SIZE, other=0)
        )
        tl.store(scratch_row_ptr + NUM_STATISTICS * NUM_SLICES + rank, coefficient)
        squared_norm += coefficient * coefficient
    tl.store(scratch_row_ptr + 4 * NUM_SLICES + slice_index, squared_norm)


@triton.jit(do_not_specialize=["num_rows"])
def mgap_update_kernel(
    target_ptr,
    target_stride,
    directions_ptr,
    token_state_ptr,
    request_params_ptr,
    scratch_ptr,
    num_rows,
    NUM_COLUMNS: tl.constexpr,
    NUM_RANKS: tl.constexpr,
    NUM_SLICES: tl.constexpr,
    SLICE_BLOCK_SIZE: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    DTYPE_MAX: tl.constexpr,
):
    rows = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)
    slots = tl.load(token_state_ptr + rows * TOKEN_STATE_WIDTH + SLOT, mask=rows < num_rows, other=-1).to(
        tl.int32
    )
    params_row_ptrs = request_params_ptr + slots * PARAMS_WIDTH
    rank_start = tl.load(params_row_ptrs + RANK_START, mask=slots >= 0, other=0).to(tl.int32)
    rank_stop = tl.load(params_row_ptrs + RANK_STOP, mask=slots >= 0, other=0).to(tl.int32)
    enabled = rank_stop > rank_start

    scratch_row_ptrs = scratch_ptr + rows * (NUM_STATISTICS * NUM_SLICES + NUM_RANKS)
    slice_indices = tl.arange(0, SLICE_BLOCK_SIZE)[None, :]
    statistics_ptrs, slice_mask = (
        scratch_row_ptrs[:, None] + slice_indices,
        enabled[:, None] & (slice_indices < NUM_SLICES),
    )
    slice_max = tl.load(statistics_ptrs, mask=slice_mask, other=-1e30)
    max_offset = slice_max - tl.max(slice_max, 1)[:, None]
    exp_sum = tl.load(statistics_ptrs + NUM_SLICES, mask=slice_mask, other=0)
    weighted_sum = tl.load(statistics_ptrs + 2 * NUM_SLICES, mask=slice_mask, other=0)
    scale = tl.exp(max_offset)
    normalizer = tl.maximum(tl.sum(scale * exp_sum, 1), EPSILON)
    entropy = tl.maximum(
        tl.log(normalizer) - tl.sum(scale * (weighted_sum + max_offset * exp_sum), 1) / normalizer, 0.0
    )
    norm = tl.maximum(tl.load(scratch_row_ptrs + 3 * NUM_SLICES, mask=enabled, other=1), EPSILON)
    delta = tl.maximum(
        1 - tl.sqrt(tl.sum(tl.load(statistics_ptrs + 4 * NUM_SLICES, mask=slice_mask, other=0), 1)) / norm,
        0.0,
    )
    decay = tl.exp(-2 * tl.load(params_row_ptrs + MGAP_LAMBDA, mask=enabled, other=0) * entropy)
    beta = tl.load(params_row_ptrs + MGAP_ALPHA, mask=enabled, other=0) * (1 - decay) / (1 + decay) * delta
    if tl.program_id(1) == 0:
        tl.store(token_state_ptr + rows * TOKEN_STATE_WIDTH + ENTROPY, entropy, mask=enabled)
        tl.store(token_state_ptr + rows * TOKEN_STATE_WIDTH + DELTA, delta, mask=enabled)
        tl.store(token_state_ptr + rows * TOKEN_STATE_WIDTH + BETA, beta, mask=enabled)

    needs_update = beta != 0
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    target_ptrs, target_mask = (
        target_ptr + rows[:, None] * target_stride + columns,
        needs_update[:, None] & (columns < NUM_COLUMNS),
    )
    original = tl.load(target_ptrs, mask=target_mask, other=0).to(tl.float32)
    updated = original
    # Read only the ranks that this block's rows use, so the cost is independent of the loaded profile count.
    last_rank = tl.max(tl.where(needs_update, rank_stop, 0))
    for first_rank in range(tl.min(tl.where(needs_update, rank_start, NUM_RANKS)), last_rank, BLOCK_RANKS):
        ranks = first_rank + tl.arange(0, BLOCK_RANKS)
        rank_mask = (
            needs_update[:, None]
            & (ranks[None, :] >= rank_start[:, None])
            & (ranks[None, :] < rank_stop[:, None])
        )
        coefficients = tl.load(
            scratch_row_ptrs[:, None] + NUM_STATISTICS * NUM_SLICES + ranks[None, :], mask=rank_mask, other=0
        )
        direction_mask = (ranks[:, None] < last_rank) & (columns < NUM_COLUMNS)
        directions = tl.load(
            directions_ptr + ranks[:, None] * NUM_COLUMNS + columns, mask=direction_mask, other=0
        )
        updated = tl.dot(-beta[:, None] * coefficients, directions, updated, input_precision="tf32x3")
    tl.store(
        target_ptrs,
        tl.where(original == -INF, original, tl.clamp(updated, -DTYPE_MAX, DTYPE_MAX)),
        mask=target_mask,
    )


def mgap(
    logits: Tensor,
    hidden_states: Tensor,
    token_state: Tensor,
    request_params: Tensor,
    basis: Tensor,
    head_basis: Tensor | None,
) -> None:
    """Launch the reduction and the update. See `reference.mgap` for the arguments."""
    (num_rows, vocab_size), (num_ranks, hidden_size) = logits.shape, basis.shape
    num_slices = triton.cdiv(vocab_size, SLICE_SIZE)
    scratch = basis.new_empty(num_rows, NUM_STATISTICS.value * num_slices + num_ranks)
    mgap_reduce_kernel[(num_slices, num_rows)](
        logits,
        logits.stride(0),
        hidden_states,
        hidden_states.stride(0),
        token_state,
        request_params,
        basis,
        scratch,
        VOCAB_SIZE=vocab_size,
        HIDDEN_SIZE=hidden_size,
        NUM_RANKS=num_ranks,
        NUM_SLICES=num_slices,
        SLICE_SIZE=SLICE_SIZE,
        BLOCK_SIZE=triton.next_power_of_2(hidden_size),
        num_warps=8,
    )
    target, directions = (hidden_states, basis) if head_basis is None else (logits, head_basis)
    num_columns = target.shape[1]
    mgap_update_kernel[(triton.cdiv(num_rows, BLOCK_ROWS.value), triton.cdiv(num_columns, BLOCK_COLUMNS))](
        target,
        target.stride(0),
        directions,
        token_state,
        request_params,
        scratch,
        num_rows,
        NUM_COLUMNS=num_columns,
        NUM_RANKS=num_ranks,
        NUM_SLICES=num_slices,
        SLICE_BLOCK_SIZE=triton.next_power_of_2(num_slices),
        BLOCK_COLUMNS=BLOCK_COLUMNS,
        DTYPE_MAX=torch.finfo(target.dtype).max,
        num_warps=4,
        num_stages=1,
    )
