"""Disables re-ranking (the `guard` method) while a request is reasoning.

The state is on the device, because with async scheduling the host receives a delimiter one step late.
"""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from groundsteer.steering.reasoning import ReasoningDelimiters
from steering_kernels import layout
from steering_kernels.methods import RERANKING_METHODS

# The risk of a gate where no rule applies.
LOWEST_RISK = -1.0


class ReasoningMask:
    def __init__(
        self, delimiters: ReasoningDelimiters, num_slots: int, vocab_size: int, device: torch.device
    ):
        self.delimiters = delimiters
        # [num_slots + 1]. The last entry stays False, for rows whose slot is -1.
        self.is_reasoning = torch.zeros(num_slots + 1, dtype=torch.bool, device=device)
        # [vocab_size]: 1 for a token that starts reasoning, -1 for one that ends it, and otherwise 0.
        transitions = torch.zeros(vocab_size, dtype=torch.int8)
        transitions[list(delimiters.end_token_ids)] = -1
        transitions[list(delimiters.start_token_ids)] = 1
        self.transitions = transitions.to(device)

    def add_request(self, slot: int, starts_in_reasoning: bool, output_token_ids: Sequence[int]) -> None:
        """`output_token_ids` is not empty for a request that resumes after preemption."""
        self.is_reasoning[slot].fill_(reduce(self.delimiters.advance, output_token_ids, starts_in_reasoning))

    def apply(self, token_state: Tensor) -> None:
        """Clear the re-ranking weights and risk in the reasoning rows of `token_state`."""
        mask = self.is_reasoning[token_state[:, layout.SLOT].long()]
        token_state[:, layout.RERANK_WEIGHT :].masked_fill_(mask[:, None], 0)
        for method in RERANKING_METHODS:
            risks = token_state[:, layout.get_risk_column(method)]
            risks.masked_fill_(mask & (risks > LOWEST_RISK), LOWEST_RISK)

    def update(self, slots: Tensor, sampled_token_ids: Tensor, num_sampled: Tensor) -> None:
        """`sampled_token_ids` is [num_requests, max_sampled]; the first `num_sampled` of a row are valid."""
        slots = slots.long()
        is_reasoning = self.is_reasoning[slots]
        for index, token_ids in enumerate(sampled_token_ids.unbind(1)):
            is_valid = num_sampled > index
            transition = self.transitions[token_ids * is_valid] * is_valid
            is_reasoning = is_reasoning + transition > 0
        self.is_reasoning[slots] = is_reasoning
