"""Token state initialization and gated addition, one launch each. `reference` defines their results."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from steering_kernels.triton_constants import (
    ALPHA,
    EPSILON,
    FIRST_POSITION,
    INF,
    PARAMS_WIDTH,
    PROFILE,
    RETRY_GAP,
    RISK,
    SLOT,
    THRESHOLD,
    TOKEN_STATE_WIDTH,
    UNSET,
)


@triton.jit(do_not_specialize=["num_tokens"])
def init_token_state_kernel(
    token_state_ptr,
    slots_ptr,
    query_start_loc_ptr,
    positions_ptr,
    request_params_ptr,
    num_tokens,
    BLOCK_SIZE: tl.constexpr,
):
    request_index = tl.program_id(0)
    # The grid has num_requests + 1 programs: the last one resets the padding tokens.
    is_request = request_index < tl.num_programs(0) - 1
    slot = tl.load(slots_ptr + request_index, mask=is_request, other=0)
    first_position = tl.load(
        request_params_ptr + slot * PARAMS_WIDTH + FIRST_POSITION, mask=is_request, other=INF
    )
    query_end = tl.where(
        is_request, tl.load(query_start_loc_ptr + request_index + 1, mask=is_request, other=0), num_tokens
    )
    columns = tl.arange(0, TOKEN_STATE_WIDTH)[None, :]
    initial_values = tl.where(columns < RETRY_GAP, UNSET, 0.0)
    for block_start in range(tl.load(query_start_loc_ptr + request_index), query_end, BLOCK_SIZE):
        token_indices = block_start + tl.arange(0, BLOCK_SIZE)[:, None]
        positions = tl.load(positions_ptr + token_indices, mask=token_indices < query_end, other=0)
        token_slots = tl.where(positions.to(tl.float32) >= first_position, slot, -1).to(tl.float32)
        tl.store(
            token_state_ptr + token_indices * TOKEN_STATE_WIDTH + columns,
            tl.where(columns == SLOT, token_slots, initial_values),
            token_indices < query_end,
        )


def init_token_state(
    token_state: Tensor, slots: Tensor, query_start_loc: Tensor, positions: Tensor, request_params: Tensor
) -> None:
    """Launch one program per request. See `reference.init_token_state` for the arguments."""
    init_token_state_kernel[(len(slots) + 1,)](
        token_state, slots, query_start_loc, positions, request_params, len(token_state), BLOCK_SIZE=32
    )


@triton.jit
def gated_add_kernel(
    hidden_states_ptr,
    hidden_states_stride,
    residual_ptr,
    residual_stride,
    token_state_ptr,
    request_params_ptr,
    gates_ptr,
    offsets_ptr,
    steering_vectors_ptr,
    gate_indices_ptr,
    weight_columns_ptr,
    HIDDEN_SIZE: tl.constexpr,
    NUM_RULES: tl.constexpr,
    NUM_CONDITIONS: tl.constexpr,
    DTYPE_MAX: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    token_index = tl.program_id(0).to(tl.int64)
    state_row_ptr = token_state_ptr + token_index * TOKEN_STATE_WIDTH
    slot = tl.load(state_row_ptr + SLOT).to(tl.int32)
    if slot < 0:
        return
    params_row_ptr = request_params_ptr + slot * PARAMS_WIDTH
    first_rule = tl.load(params_row_ptr + PROFILE).to(tl.int32) * NUM_RULES
    columns = tl.arange(0, BLOCK_SIZE)
    mask = columns < HIDDEN_SIZE
    hidden_state = tl.load(
        hidden_states_ptr + token_index * hidden_states_stride + columns, mask=mask, other=0
    ).to(tl.float32)
    residual_stream = hidden_state
    if residual_ptr is not None:
        residual_stream += tl.load(
            residual_ptr + token_index * residual_stride + columns, mask=mask, other=0
        ).to(tl.float32)
    norm = tl.maximum(tl.sqrt(tl.sum(residual_stream * residual_stream)), EPSILON)
    normalized = residual_stream / norm

    state_columns = tl.arange(0, TOKEN_STATE_WIDTH)
    state_row = tl.load(state_row_ptr + state_columns)
    is_modified = 0
    for rule_offset in range(NUM_RULES):
        rule_index = first_rule + rule_offset
        gate_index = tl.load(gate_indices_ptr + rule_index).to(tl.int32)
        threshold = tl.load(params_row_ptr + THRESHOLD + gate_index)
        if (threshold < INF) & (tl.load(offsets_ptr + rule_index * NUM_CONDITIONS) > -INF):
            risk = 1.0
            for condition_offset in tl.static_range(NUM_CONDITIONS):
                condition_index = rule_index * NUM_CONDITIONS + condition_offset
                gate = tl.load(gates_ptr + condition_index * HIDDEN_SIZE + columns, mask=mask, other=0)
                risk = tl.minimum(risk, tl.sum(normalized * gate) + tl.load(offsets_ptr + condition_index))
            risk = tl.maximum(risk, -1.0)
            state_row = tl.where(state_columns == gate_index + RISK, tl.maximum(state_row, risk), state_row)
            alpha = tl.load(params_row_ptr + ALPHA + gate_index)
            if (risk > threshold) & (alpha != 0):
                weight_column = tl.load(weight_columns_ptr + rule_index).to(tl.int32)
                if weight_column > 0:
                    state_row = tl.where(state_columns == weight_column, alpha / norm, state_row)
                elif steering_vectors_ptr is not None:
                    hidden_state += alpha * tl.load(
                        steering_vectors_ptr + rule_index * HIDDEN_SIZE + columns, mask=mask, other=0
                    )
                    is_modified = 1
    tl.store(state_row_ptr + state_columns, state_row)
    if is_modified:
        tl.store(
            hidden_states_ptr + token_index * hidden_states_stride + columns,
            tl.clamp(hidden_state, -DTYPE_MAX, DTYPE_MAX),
            mask=mask,
        )


def gated_add(
    hidden_states: Tensor,
    residual: Tensor | None,
    token_state: Tensor,
    request_params: Tensor,
    gates: Tensor,
    offsets: Tensor,
    steering_vectors: Tensor | None,
    gate_indices: Tensor,
    weight_columns: Tensor,
) -> None:
    """Launch one program per token. See `reference.gated_add` for the arguments."""
    num_tokens, hidden_size = hidden_states.shape
    block_size = triton.next_power_of_2(hidden_size)
    gated_add_kernel[(num_tokens,)](
        hidden_states,
        hidden_states.stride(0),
        residual,
        0 if residual is None else residual.stride(0),
        token_state,
        request_params,
        gates,
        offsets,
        steering_vectors,
        gate_indices,
        weight_columns,
        HIDDEN_SIZE=hidden_size,
        NUM_RULES=gates.shape[1],
        NUM_CONDITIONS=gates.shape[2],
        DTYPE_MAX=torch.finfo(hidden_states.dtype).max,
        BLOCK_SIZE=block_size,
        num_warps=min(16, max(1, block_size // 512)),
    )
