"""Runs the `gated_add` op on the outputs of a model's decoder layers, through forward hooks."""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from calibration_artifacts.profile import Profile
from groundsteer.steering.capacity import BufferCapacity
from groundsteer.vllm_adapter.worker.residual_stream import ResidualStream
from steering_kernels import layout, ops
from steering_kernels.methods import GATES, RESIDUAL_STREAM_METHODS


class _LayerRule(NamedTuple):
    method: str
    condition_weights: Tensor
    offsets: Tensor
    steering_vector: Tensor
    # The column of `token_state` that receives a re-ranking rule's weight; 0 for any other rule.
    weight_column: int


def _list_layer_rules(profile: Profile, layer: int) -> list[_LayerRule]:
    weight_columns = {
        key: column for column, key in enumerate(profile.get_reranking_vectors(), layout.RERANK_WEIGHT)
    }
    return [
        _LayerRule(
            method, condition_weights, offsets, steering_vector, weight_columns.get((method, layer, index), 0)
        )
        for (method, rule_layer), rules in profile.rules.items()
        if rule_layer == layer
        for index, (condition_weights, offsets, steering_vector) in enumerate(zip(*rules))
    ]


class LayerSteering(nn.Module):
    """The rules of every loaded profile at one layer. Its buffers are fixed, for CUDA graph capture."""

    def __init__(
        self,
        layer: int,
        capacity: BufferCapacity,
        token_state: Tensor,
        request_params: Tensor,
        stream: ResidualStream,
    ) -> None:
        super().__init__()
        layer_capacity, hidden_size = capacity.layers[layer], stream.hidden_size
        shape, device = (capacity.slots, layer_capacity.rules), request_params.device
        self.layer, self.stream = layer, stream
        # These are not registered buffers, so that vLLM's weight reloading and offloading do not move them.
        self.token_state, self.request_params = token_state, request_params
        self.condition_weights = torch.zeros(*shape, layer_capacity.conditions, hidden_size, device=device)
        self.offsets = torch.full((*shape, layer_capacity.conditions), -torch.inf, device=device)
        self.steering_vectors = (
            torch.zeros(*shape, hidden_size, device=device) if layer_capacity.has_vectors else None
        )
        self.gate_indices = torch.zeros(shape, dtype=torch.int64, device=device)
        self.weight_columns = torch.zeros(shape, dtype=torch.int64, device=device)
        self.methods_by_slot: dict[int, set[str]] = {}
        # Only an eager engine may clear this: a compiled or captured model would keep the traced branch.
        self.is_enabled = True

    def write_profile(self, slot: int, profile: Profile) -> None:
        """Overwrite `slot` of each buffer, in place, with the rules of `profile` at this layer."""
        rules = _list_layer_rules(profile, self.layer)
        self.methods_by_slot[slot] = {rule.method for rule in rules}
        self.condition_weights[slot], self.offsets[slot], self.weight_columns[slot] = 0, -torch.inf, 0
        if self.steering_vectors is not None:
            self.steering_vectors[slot] = 0
        for index, rule in enumerate(rules):
            num_conditions = len(rule.condition_weights)
            # An unused condition scores 1, the maximum risk, so it does not affect the minimum.
            self.offsets[slot, index] = 1
            self.condition_weights[slot, index, :num_conditions] = rule.condition_weights
            self.offsets[slot, index, :num_conditions] = rule.offsets
            self.gate_indices[slot, index] = GATES.index(rule.method)
            self.weight_columns[slot, index] = rule.weight_column
            if self.steering_vectors is not None and rule.method in RESIDUAL_STREAM_METHODS:
                self.steering_vectors[slot, index] = rule.steering_vector

    def forward(self, output: object) -> object:
        """Write gate values to `token_state`, and add steering vectors to the layer's `output` in place."""
        if not self.is_enabled:
            return output
        hidden_states, residual = self.stream.get_tensors(output)
        rules = (
            self.condition_weights,
            self.offsets,
            self.steering_vectors,
            self.gate_indices,
            self.weight_columns,
        )
        ops.gated_add(hidden_states, residual, self.token_state, self.request_params, *rules)
        return output


def _run_steering_hook(layer: nn.Module, args: tuple[object, ...], output: object) -> object:
    return layer.steering.forward(output)  # type: ignore[union-attr]


def attach_hook(layer: nn.Module, steering: LayerSteering) -> None:
    """Run `steering` on every output of the decoder layer `layer`."""
    layer.steering = steering
    layer.steering_hook = layer.register_forward_hook(_run_steering_hook)  # type: ignore[assignment]


def detach_hook(layer: nn.Module) -> None:
    """Undo `attach_hook`, if it was called on `layer`."""
    if hasattr(layer, "steering"):
        cast(RemovableHandle, layer.steering_hook).remove()
        del layer.steering, layer.steering_hook
