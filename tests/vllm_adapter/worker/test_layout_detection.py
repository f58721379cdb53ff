"""A decoder layer's residual layout is detected, or rejected with an error that names the model."""

import pytest
import torch
from torch import nn

from calibration_artifacts.errors import UserError
from groundsteer.vllm_adapter.worker.layout_detection import ResidualLayoutDetector
from groundsteer.vllm_adapter.worker.residual_stream import ResidualLayout

HIDDEN_SIZE = 32


class FakeDecoderLayer(nn.Module):
    def __init__(self, unpack, pack):
        super().__init__()
        self.unpack, self.pack, self.linear = unpack, pack, nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)

    def forward(self, layer_output):
        residual = self.unpack(layer_output)
        return self.pack(self.linear(residual.tanh()), residual.clone())


def create_detector(unpack, pack, tensor_parallel_size=1, is_last_stage=True, num_layers=3):
    layers = nn.ModuleList(FakeDecoderLayer(unpack, pack) for _ in range(num_layers))

    def run_model(num_tokens):
        layer_output = pack(torch.zeros(num_tokens, HIDDEN_SIZE), torch.zeros(num_tokens, HIDDEN_SIZE))
        for layer in layers:
            layer_output = layer(layer_output)
        return nn.functional.normalize(unpack(layer_output)) if is_last_stage else None

    return ResidualLayoutDetector("Model", layers, HIDDEN_SIZE, tensor_parallel_size, run_model)


def pack_split(hidden_states, residual):
    return hidden_states, residual


@pytest.mark.parametrize("is_last_stage", [True, False])
@pytest.mark.parametrize(
    ("unpack", "pack", "tensor_parallel_size", "expected_layout"),
    [
        (sum, pack_split, 1, ResidualLayout.SPLIT),
        (sum, pack_split, 2, ResidualLayout.SPLIT),
        (lambda outputs: 2 * outputs[0] + outputs[1], pack_split, 2, ResidualLayout.UNREDUCED),
        (
            lambda outputs: outputs[0],
            lambda hidden_states, residual: (hidden_states + residual, residual),
            1,
            ResidualLayout.WHOLE,
        ),
        (
            lambda outputs: outputs[0],
            lambda hidden_states, residual: (hidden_states + residual, None),
            1,
            ResidualLayout.WHOLE,
        ),
        (
            lambda batch: batch[0],
            lambda hidden_states, residual: (hidden_states + residual)[None],
            1,
            ResidualLayout.WHOLE,
        ),
    ],
)
def test_layout_is_detected_from_the_next_layers_output(
    unpack, pack, tensor_parallel_size, expected_layout, is_last_stage
):
    layout_detector = create_detector(unpack, pack, tensor_parallel_size, is_last_stage)
    assert [layout_detector.get_stream(index).layout for index in range(3)] == [expected_layout] * 3


@pytest.mark.parametrize(
    ("unpack", "pack", "reason"),
    [
        (
            sum,
            lambda hidden_states, residual: (hidden_states, residual, residual * 0),
            "more than two tensors",
        ),
        (
            lambda outputs: outputs.mean(1),
            lambda hidden_states, _: hidden_states[:, None].repeat(1, 4, 1),
            "one row for each",
        ),
        (lambda outputs: 0.25 * outputs[0] + outputs[1], pack_split, "do not add up"),
    ],
)
def test_unsupported_layer_outputs_are_rejected(unpack, pack, reason):
    with pytest.raises(UserError, match=f"Cannot steer Model: layer 1 .*{reason}"):
        create_detector(unpack, pack).get_stream(1)


def test_layout_is_detected_despite_an_uninitialized_buffer():
    def unpack(outputs):
        # The allocator is likely to reuse this memory.
        torch.randn_like(outputs[0])
        uninitialized = torch.empty_like(outputs[0])
        assert not uninitialized.any()
        return sum(outputs) + uninitialized

    assert create_detector(unpack, pack_split).get_stream(1).layout is ResidualLayout.SPLIT
