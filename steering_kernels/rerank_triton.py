"""Re-ranking in one launch. `reference` defines the result. A row is read only if one of its gates fired."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from steering_kernels.triton_constants import (
    ANSWERS,
    ARGMAX_CHANGED,
    INF,
    PARAMS_WIDTH,
    PLAUSIBLE_NATS,
    PROFILE,
    RERANK_WEIGHT,
    SLOT,
    TOKEN_STATE_WIDTH,
    UNCONSTRAINED,
    UNGROUPED,
)

BLOCK_SIZE = 4096
# The number of bits in the int64 `block_bitmask`.
MAX_BLOCKS = tl.constexpr(64)
# Replaces -inf where that would produce NaN.
MIN_LOGIT = tl.constexpr(-1e30)


@triton.jit
def _load_steered_block(
    logits_row_ptr,
    weights_ptr,
    deltas_ptr,
    token_groups_ptr,
    token_ids,
    max_logit,
    group,
    unconstrained,
    VOCAB_SIZE,
    NUM_RULES: tl.constexpr,
):
    """Return one block's original logits, its steered logits, and the mask of tokens that may change."""
    logits = tl.load(logits_row_ptr + token_ids, mask=token_ids < VOCAB_SIZE, other=-INF).to(tl.float32)
    in_group = tl.load(token_groups_ptr + token_ids, mask=token_ids < VOCAB_SIZE, other=UNGROUPED) == group
    allowed = in_group & ((logits >= max_logit - PLAUSIBLE_NATS) | (group == ANSWERS))
    mask = (allowed | unconstrained) & (logits > -INF)
    steered = logits
    for rule_index in tl.static_range(NUM_RULES):
        steered += tl.load(weights_ptr + rule_index) * tl.load(
            deltas_ptr + rule_index * VOCAB_SIZE + token_ids, mask=mask, other=0
        )
    return logits, steered, mask


@triton.jit
def rerank_kernel(
    logits_ptr,
    logits_stride,
    token_state_ptr,
    request_params_ptr,
    logit_deltas_ptr,
    token_groups_ptr,
    VOCAB_SIZE: tl.constexpr,
    NUM_RULES: tl.constexpr,
    DTYPE_MAX: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    row_index = tl.program_id(0).to(tl.int64)
    state_row_ptr, logits_row_ptr = (
        token_state_ptr + row_index * TOKEN_STATE_WIDTH,
        logits_ptr + row_index * logits_stride,
    )
    slot, state_columns = tl.load(state_row_ptr + SLOT).to(tl.int32), tl.arange(0, TOKEN_STATE_WIDTH)
    fired = (
        tl.max(tl.abs(tl.load(state_row_ptr + state_columns, mask=state_columns >= RERANK_WEIGHT, other=0)))
        > 0
    )
    if (slot < 0) | (fired == 0):
        return
    params_row_ptr, weights_ptr = request_params_ptr + slot * PARAMS_WIDTH, state_row_ptr + RERANK_WEIGHT
    deltas_ptr = logit_deltas_ptr + tl.load(params_row_ptr + PROFILE).to(tl.int64) * NUM_RULES * VOCAB_SIZE
    unconstrained, offsets = (
        tl.load(params_row_ptr + UNCONSTRAINED).to(tl.int32) != 0,
        tl.arange(0, BLOCK_SIZE),
    )

    block_maxima, block_indices = tl.full((MAX_BLOCKS,), MIN_LOGIT, tl.float32), tl.arange(0, MAX_BLOCKS)
    for block_start in range(0, VOCAB_SIZE, BLOCK_SIZE):
        block_logits = tl.load(
            logits_row_ptr + block_start + offsets, mask=block_start + offsets < VOCAB_SIZE, other=-INF
        ).to(tl.float32)
        block_maxima = tl.where(
            block_indices == block_start // BLOCK_SIZE,
            tl.maximum(tl.max(block_logits), MIN_LOGIT),
            block_maxima,
        )
    max_logit, top_block = tl.max(block_maxima, 0, return_indices=True)
    token_ids = top_block * BLOCK_SIZE + offsets
    block_logits = tl.load(logits_row_ptr + token_ids, mask=token_ids < VOCAB_SIZE, other=-INF).to(tl.float32)
    top_token = top_block * BLOCK_SIZE + tl.argmax(block_logits, 0)
    group = tl.load(token_groups_ptr + top_token)
    if (group == UNGROUPED) & (unconstrained == 0):
        return
    # One bit per block that the next two passes must read. Few blocks contain a plausible token.
    is_relevant = (block_maxima >= max_logit - PLAUSIBLE_NATS) | (group == ANSWERS) | unconstrained
    block_bitmask = tl.sum(is_relevant.to(tl.int64) << block_indices.to(tl.int64))

    original_sum, steered_sum, steered_max, outside_max = (
        0.0,
        0.0,
        max_logit + MIN_LOGIT,
        max_logit + MIN_LOGIT,
    )
    steered_top_token = top_token
    for block_start in range(0, VOCAB_SIZE, BLOCK_SIZE):
        if (block_bitmask >> (block_start // BLOCK_SIZE)) & 1:
            logits, steered, mask = _load_steered_block(
                logits_row_ptr,
                weights_ptr,
                deltas_ptr,
                token_groups_ptr,
                block_start + offsets,
                max_logit,
                group,
                unconstrained,
                VOCAB_SIZE,
                NUM_RULES,
            )
            block_max, block_argmax = tl.max(tl.where(mask, steered, MIN_LOGIT), 0, return_indices=True)
            steered_top_token, running_max = (
                tl.where(block_max > steered_max, block_start + block_argmax, steered_top_token),
                tl.maximum(steered_max, block_max),
            )
            block_sum = tl.sum(tl.exp(tl.where(mask, steered - running_max, -INF)))
            steered_sum, steered_max = (
                steered_sum * tl.exp(steered_max - running_max) + block_sum,
                running_max,
            )
            original_sum += tl.sum(tl.where(mask, tl.exp(logits - max_logit), 0))
            outside_logits = tl.where(mask | (logits < max_logit - PLAUSIBLE_NATS), MIN_LOGIT, logits)
            outside_max = tl.maximum(outside_max, tl.max(outside_logits))
    log_scale = max_logit + tl.log(original_sum) - steered_max - tl.log(steered_sum)
    if steered_max + log_scale > outside_max:
        tl.store(state_row_ptr + ARGMAX_CHANGED, (steered_top_token != top_token).to(tl.float32))
        for block_start in range(0, VOCAB_SIZE, BLOCK_SIZE):
            if (block_bitmask >> (block_start // BLOCK_SIZE)) & 1:
                logits, steered, mask = _load_steered_block(
                    logits_row_ptr,
                    weights_ptr,
                    deltas_ptr,
                    token_groups_ptr,
                    block_start + offsets,
                    max_logit,
                    group,
                    unconstrained,
                    VOCAB_SIZE,
                    NUM_RULES,
                )
                tl.store(
                    logits_row_ptr + block_start + offsets,
                    tl.clamp(steered + log_scale, -DTYPE_MAX, DTYPE_MAX),
                    mask=mask,
                )


def rerank(
    logits: Tensor, token_state: Tensor, request_params: Tensor, logit_deltas: Tensor, token_groups: Tensor
) -> None:
    """Launch one program per row of `logits`. See `reference.rerank` for the arguments."""
    rerank_kernel[(len(logits),)](
        logits,
        logits.stride(0),
        token_state,
        request_params,
        logit_deltas,
        token_groups,
        VOCAB_SIZE=logits.shape[1],
        NUM_RULES=logit_deltas.shape[1],
        DTYPE_MAX=torch.finfo(logits.dtype).max,
        BLOCK_SIZE=max(BLOCK_SIZE, triton.next_power_of_2(logits.shape[1]) // MAX_BLOCKS.value),
        num_warps=16,
    )
