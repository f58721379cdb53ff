"""The worker's part of a rollback: it rewinds a request's state, and constrains its next token.

Neither needs a host synchronization.
"""

import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.states import RequestState

from groundsteer.steering.request_args import RollbackConstraint
from steering_kernels import layout

# The logit bias that bans or forces a token. It is finite, so that a request that allows no other token
# can still sample one.
CONSTRAINT_LOGIT_BIAS = 200


def rewind_request_state(states: RequestState, sampler: Sampler | None, slot: int, num_tokens: int) -> None:
    """Make the request in `slot` `num_tokens` long, with its last token as the next input.

    These writes are queued after those of any step in flight, which they replace.
    """
    token_ids = states.all_token_ids.gpu[slot]
    states.total_len.gpu[slot].fill_(num_tokens)
    states.num_computed_tokens.gpu[slot].fill_(num_tokens - 1)
    states.last_sampled_tokens[slot].copy_(token_ids[num_tokens - 1])
    if sampler and sampler.penalties_state.use_penalty[slot]:
        output_token_ids = token_ids[states.prompt_len.np[slot] : num_tokens]
        counts = sampler.penalties_state.output_bin_counts[slot]
        counts.zero_().index_add_(0, output_token_ids, torch.ones_like(output_token_ids))


def _constrain_row(logits: Tensor, token_state_row: Tensor, constraint: RollbackConstraint) -> None:
    if constraint.forced_token_id is not None:
        logits[constraint.forced_token_id] += CONSTRAINT_LOGIT_BIAS
    if constraint.banned_token_id is not None:
        max_logit = logits.max().float()
        logits[constraint.banned_token_id] -= CONSTRAINT_LOGIT_BIAS
        token_state_row[layout.RETRY_GAP] = max_logit - logits.max()


def consume_constraints(
    constraints_by_slot: dict[int, RollbackConstraint], batch: InputBatch, logits: Tensor, token_state: Tensor
) -> None:
    """Apply to `logits`, and remove, the constraint of each request that samples a token in this step."""
    for index, slot in enumerate(batch.idx_mapping_np.tolist()):
        if slot in constraints_by_slot:
            num_computed_tokens = (
                batch.num_computed_prefill_tokens_np[index] + batch.num_scheduled_tokens[index]
            )
            if num_computed_tokens >= batch.prefill_len_np[index]:
                row = int(batch.cu_num_logits_np[index])
                _constrain_row(logits[row], token_state[row], constraints_by_slot.pop(slot))
