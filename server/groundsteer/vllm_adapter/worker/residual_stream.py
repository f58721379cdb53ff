"""Finds a model's decoder layers by their structure, and the residual stream in each layer's output."""

from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor, nn
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from calibration_artifacts.errors import UserError


def find_decoder_layers(model: nn.Module, num_layers: int) -> nn.ModuleList:
    """Return the only list of `num_layers` modules that use the KV cache, which a vision tower does not."""
    # Keyed by members, because Gemma 4 has a second list of the same layers.
    candidates: dict[tuple[nn.Module, ...], nn.ModuleList] = {}
    for module in model.modules():
        if not isinstance(module, nn.ModuleList) or len(module) != num_layers:
            continue
        if any(isinstance(child, AttentionLayerBase) for child in module.modules()):
            candidates.setdefault(tuple(module), module)
    if len(candidates) != 1:
        raise UserError(
            f"Cannot steer {type(model).__name__}: found {len(candidates)} stacks of {num_layers} layers"
        )
    return next(iter(candidates.values()))


def find_final_norm(model: nn.Module, layers: nn.ModuleList) -> nn.Module:
    """Return the first norm that the parent module of `layers` declares after them."""
    for parent in model.modules():
        children = list(parent.children())
        for child in children[children.index(layers) :] if layers in children else ():
            if "Norm" in type(child).__name__:
                return child
    raise UserError(f"Cannot steer {type(model).__name__}: found no norm after its decoder layers")


class ResidualLayout(Enum):
    """How a decoder layer's output represents the residual stream."""

    # The first tensor is the residual stream. Cohere's layers also return a stale residual.
    WHOLE = auto()
    # Two tensors, which the next norm adds.
    SPLIT = auto()
    # As SPLIT, but the first is not yet all-reduced over tensor-parallel workers, as in Qwen3.5.
    UNREDUCED = auto()


def _squeeze_batch_dim(value: Tensor) -> Tensor:
    # The Transformers backend adds a leading batch dimension of size 1.
    return value[0] if value.ndim == 3 and value.shape[0] == 1 else value


def unpack_layer_output(output: object) -> list[Tensor]:
    """Return views of the tensors in a layer's output."""
    values = output if isinstance(output, tuple) else (output,)
    return [_squeeze_batch_dim(value) for value in values if isinstance(value, Tensor)]


class ResidualStream(NamedTuple):
    hidden_size: int
    layout: ResidualLayout

    def get_tensors(self, output: object) -> tuple[Tensor, Tensor | None]:
        """Return [num_tokens, hidden_size] views whose sum is the residual stream after the layer.

        Steering vectors are added to the first. The second is None if the first is the whole stream.
        """
        if self.layout is ResidualLayout.WHOLE:
            return unpack_layer_output(output)[0], None
        hidden_states, residual = unpack_layer_output(output)
        if self.layout is ResidualLayout.SPLIT:
            return hidden_states, residual
        # All-reduce here, and leave zeros as the input of the model's all-reduce.
        residual += tensor_model_parallel_all_reduce(hidden_states)
        hidden_states.zero_()
        return residual, None
