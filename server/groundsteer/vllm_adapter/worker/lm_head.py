"""Steering at the LM head: MGAP, and re-ranking by steering vectors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from groundsteer.steering.capacity import BufferCapacity
from groundsteer.vllm_adapter.worker.residual_stream import unpack_layer_output
from steering_kernels import layout, ops
from steering_kernels.methods import CLAIM, RERANKING_METHODS

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def has_linear_head(model: nn.Module, vllm_config: "VllmConfig") -> bool:
    """Return False if LoRA or quantization could make the LM head differ from one fixed matrix."""
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    heads = [module for module in model.modules() if isinstance(module, VocabParallelEmbedding)]
    unquantized = all(type(head.quant_method).__name__.startswith("Unquantized") for head in heads)
    return unquantized and vllm_config.lora_config is None


@contextmanager
def disable_lora(model: nn.Module) -> Iterator[None]:
    """Disable the LM head's LoRA adapters. Between steps, it would apply those of the last batch."""
    wrappers: set[Any] = {
        module.punica_wrapper for module in model.modules() if hasattr(module, "punica_wrapper")
    }
    for wrapper in wrappers:
        wrapper.add_lora_logits = lambda logits, *_: logits
    try:
        yield
    finally:
        for wrapper in wrappers:
            del wrapper.add_lora_logits


class MgapHead:
    """Applies MGAP. `basis` is [total rank, hidden_size]: the Vᵀ of every slot, concatenated."""

    def __init__(
        self,
        compute_logits: Callable[[Tensor], Tensor],
        basis: Tensor,
        dtype: torch.dtype,
        may_be_linear: bool,
    ) -> None:
        self.compute_logits, self.basis, self.dtype = compute_logits, basis, dtype
        # (W V)ᵀ, [total rank, vocab_size]. None if the LM head is not linear.
        self.head_basis = (
            self._project_to_logits(basis).contiguous() if may_be_linear and self._is_linear() else None
        )

    def write_basis(self, start: int, basis: Tensor) -> None:
        """Copy a profile's [rank, hidden_size] `basis` into the buffers, from row `start`."""
        rows = slice(start, start + len(basis))
        self.basis[rows] = basis
        if self.head_basis is not None:
            self.head_basis[rows] = self._project_to_logits(self.basis[rows])

    def _project_to_logits(self, directions: Tensor, gain: float = 16) -> Tensor:
        """Return W times each direction. Calling the LM head accounts for its scale, padding and shards."""
        logits = self.compute_logits(
            torch.cat([directions[:1] * 0, directions * gain]).to(self.dtype)
        ).float()
        return (logits[1:] - logits[:1]).nan_to_num(0, 0, 0) / gain

    def _is_linear(self) -> bool:
        """Return False for a soft-capped LM head, whose output is not proportional to its input."""
        direction = torch.ones_like(self.basis[:1]) / self.basis.shape[1] ** 0.5
        small_gain_logits = self._project_to_logits(direction)
        large_gain_logits = self._project_to_logits(direction, gain=4096)
        return bool((large_gain_logits - small_gain_logits).norm() <= 0.02 * small_gain_logits.norm())

    def __call__(
        self, logits: Tensor, hidden_states: Tensor, token_state: Tensor, request_params: Tensor
    ) -> Tensor:
        """Return the steered [num_logits, vocab_size] logits. A nonlinear LM head is run a second time."""
        if self.head_basis is not None:
            ops.mgap(logits, hidden_states, token_state, request_params, self.basis, self.head_basis)
            return logits
        steered_hidden_states = hidden_states.clone()
        token_state[:, layout.BETA] = 0
        ops.mgap(logits, steered_hidden_states, token_state, request_params, self.basis, None)
        return torch.where(
            token_state[:, layout.BETA, None] != 0, self.compute_logits(steered_hidden_states), logits
        )


class LogitProjection(NamedTuple):
    """Maps hidden-state directions to logit deltas, through the final `norm`, if any, and the LM head."""

    norm: Callable[[Tensor], Tensor] | None
    compute_logits: Callable[[Tensor], Tensor]
    dtype: torch.dtype

    def __call__(self, directions: Tensor) -> Tensor:
        """Map [num_directions, hidden_size] to the [num_directions, vocab_size] effect of adding each.

        With `norm`, the effect is that on a residual stream whose L2 norm is 1.
        """
        l2_norms = directions.norm(dim=1, keepdim=True)
        unit_vectors = (directions / l2_norms.clamp_min(layout.EPSILON)).to(self.dtype)
        # Half the difference between opposite directions cancels any bias of the norm or the LM head.
        signed_vectors = torch.cat([unit_vectors, -unit_vectors])
        # Scale to an RMS of 1, like a real hidden state, so that the norm's epsilon is negligible.
        hidden_states = (
            unpack_layer_output(self.norm(signed_vectors * directions.shape[1] ** 0.5))[0]
            if self.norm
            else signed_vectors
        )
        positive_logits, negative_logits = self.compute_logits(hidden_states).float().chunk(2)
        return ((positive_logits - negative_logits) / 2 * l2_norms).nan_to_num(0, 0, 0)


class Reranker:
    """Re-ranks tokens by the [slots, rules, vocab_size] logit deltas of the profiles' steering vectors."""

    def __init__(
        self,
        capacity: BufferCapacity,
        logit_projection: LogitProjection,
        groups: list[int],
        hidden_size: int,
        device: torch.device,
    ) -> None:
        self.logit_projection = logit_projection
        vocab_size = logit_projection(torch.ones(1, hidden_size, device=device)).shape[1]
        self.logit_deltas = torch.zeros(capacity.slots, capacity.reranking_rules, vocab_size, device=device)
        padded_groups = [*groups, *[layout.UNGROUPED] * (vocab_size - len(groups))]
        self.groups = torch.tensor(padded_groups[:vocab_size], dtype=torch.int8, device=device)

    def write_vectors(self, slot: int, steering_vectors: list[Tensor]) -> None:
        """Store the logit deltas of `steering_vectors`, each [hidden_size], in `slot`."""
        self.logit_deltas[slot, : len(steering_vectors)] = self.logit_projection(
            torch.stack(steering_vectors).to(self.logit_deltas.device)
        )

    def __call__(self, logits: Tensor, token_state: Tensor, request_params: Tensor) -> None:
        ops.rerank(logits, token_state, request_params, self.logit_deltas, self.groups)


@dataclass
class SteeredHead:
    """Computes steered logits from final hidden states, and writes its gate values to `token_state`."""

    compute_logits: Callable[[Tensor], Tensor]
    request_params: Tensor
    # Called only when claims are evaluated, because it decodes the whole vocabulary.
    get_period_token_id: Callable[[], int]
    mgap: MgapHead | None = None
    reranker: Reranker | None = None

    def __call__(
        self,
        hidden_states: Tensor,
        token_state: Tensor,
        active_methods: frozenset[str],
        apply_grammar: Callable[[Tensor], None] | None,
    ) -> Tensor:
        logits = self.compute_logits(hidden_states)
        if self.mgap and "mgap" in active_methods:
            logits = self.mgap(logits, hidden_states, token_state, self.request_params)
        # Apply the grammar before re-ranking, so that re-ranking chooses among the allowed tokens.
        if apply_grammar and len(logits):
            apply_grammar(logits)
        if self.reranker and RERANKING_METHODS & active_methods:
            self.reranker(logits, token_state, self.request_params)
        if CLAIM in active_methods:
            torch.sub(
                logits.amax(1), logits[:, self.get_period_token_id()], out=token_state[:, layout.PERIOD_GAP]
            )
        return logits
