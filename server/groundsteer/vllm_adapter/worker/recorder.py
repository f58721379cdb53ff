"""Calibration's worker extension: records hidden states, and caches the vision encoder's outputs."""

from __future__ import annotations

import hashlib
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from calibration_artifacts.profile import Profile
from groundsteer.steering.capacity import BufferCapacity
from groundsteer.steering.registry import ProfileRegistry
from groundsteer.vllm_adapter.worker.residual_stream import ResidualStream
from steering_kernels import layout
from steering_kernels.reference import compute_entropy

if TYPE_CHECKING:
    from vllm.multimodal.inputs import MultiModalKwargsItem
    from vllm.v1.worker.gpu.input_batch import InputBatch

    from groundsteer.vllm_adapter.worker.model_runner import SteeringRunner

# The number of top tokens recorded at each step. Lower-ranked tokens are too improbable to affect a fit.
NUM_CANDIDATES = 12
# The number of logits rows that stay in the CPU cache between passes over them.
CPU_CHUNK_ROWS = 4


def _compute_logit_summary(logits: Tensor) -> Tensor:
    """Return [num_logits, 2 * NUM_CANDIDATES + 1]: the top token ids, their logprobs, and the entropy."""
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    top_k = logprobs.topk(NUM_CANDIDATES)
    return torch.cat([top_k.indices.float(), top_k.values, compute_entropy(logprobs)[:, None]], 1)


class Recording:
    """Appends to each token's gate values: its logit summary, hidden states at `layers`, and final state."""

    def __init__(self, runner: SteeringRunner, layers: list[int]) -> None:
        self.runner, self.prepare_inputs = runner, runner.prepare_inputs
        self.layer_states: dict[int, Tensor] = {}
        residual_streams = {index: runner.layout_detector.get_stream(index) for index in layers}
        self.hooks = [
            runner.layers[index].register_forward_hook(partial(self._record_layer_state, index, stream))
            for index, stream in residual_streams.items()
        ]
        runner.prepare_inputs = self._prepare_inputs  # type: ignore[method-assign]
        runner.copy_gate_values = self._copy_recorded_values  # type: ignore[method-assign]
        runner.model_state.compute_sample_logits = self._compute_logits  # type: ignore[method-assign]

    def stop(self) -> None:
        """Remove the hooks. `SteeringRunner.install_steering` must follow, to restore the LM head."""
        for hook in self.hooks:
            hook.remove()
        del self.runner.prepare_inputs, self.runner.copy_gate_values

    def _prepare_inputs(self, *args: Any, **kwargs: Any) -> InputBatch:
        batch = self.prepare_inputs(*args, **kwargs)
        self.logits_indices = batch.logits_indices
        return batch

    def _record_layer_state(
        self, index: int, stream: ResidualStream, layer: nn.Module, inputs: tuple[object, ...], output: object
    ) -> None:
        # Keep only the rows that produce a token, so that memory does not grow with the prompt length.
        tensors = [
            tensor[self.logits_indices].float() for tensor in stream.get_tensors(output) if tensor is not None
        ]
        self.layer_states[index] = torch.stack(tensors).sum(0)

    def _compute_logits(self, hidden_states: Tensor) -> Tensor:
        logits = self.runner.compute_steered_logits(hidden_states)
        chunks = logits.split(CPU_CHUNK_ROWS) if logits.is_cpu else [logits]
        self.logit_summary = torch.cat([_compute_logit_summary(chunk) for chunk in chunks])
        return logits

    def _copy_recorded_values(self, token_state: Tensor, hidden_states: Tensor) -> np.ndarray:
        layer_states = (self.layer_states[index] for index in sorted(self.layer_states))
        columns = [
            token_state[:, : layout.NUM_GATE_VALUES],
            self.logit_summary,
            *layer_states,
            hidden_states[self.logits_indices].float(),
        ]
        # Use a blocking copy: an asynchronous one would hold pinned memory until the request finishes.
        return torch.cat(columns, 1).cpu().numpy()


class Recorder:
    """A vLLM `worker_extension_cls`, for an eager engine in the caller's process."""

    model_runner: SteeringRunner
    recording: Recording | None = None

    def install_profiles(self, profiles: dict[str, Profile], layers: list[int] | None) -> None:
        """Install `profiles`. With `layers`, record the hidden states there and after the final norm."""
        if self.recording:
            self.recording.stop()
        self.model_runner.install_steering(
            ProfileRegistry(profiles), BufferCapacity.from_profiles(profiles.values())
        )
        self.recording = None if layers is None else Recording(self.model_runner, layers)

    def readout(self, token_ids: list[int], through_norm: bool) -> Tensor:
        """Return [hidden_size, len(token_ids)]: each hidden dimension's effect on these tokens' logits.

        The dimensions are those before the final norm if `through_norm`, and otherwise those after it.
        """
        runner = self.model_runner
        identity = torch.eye(runner.model_config.get_hidden_size(), device=runner.device)
        with torch.inference_mode():
            logit_projection = runner.create_logit_projection(through_norm)
            return torch.cat([logit_projection(chunk)[:, token_ids].cpu() for chunk in identity.split(128)])

    def enable_encoder_disk_cache(self, directory: Path) -> None:
        """Cache the vision encoder's outputs in `directory`, so that each image is encoded once."""
        encoder = self.model_runner.model_state.encoder_runner
        prepare_mm_inputs, execute_mm_encoder = encoder.prepare_mm_inputs, encoder.execute_mm_encoder
        directory.mkdir(parents=True, exist_ok=True)

        def load_encoder_outputs(
            scheduled_encoder_inputs: dict[str, list[int]],
        ) -> tuple[list[str], list[tuple[str, MultiModalKwargsItem]]]:
            for mm_hash, item in zip(*prepare_mm_inputs(scheduled_encoder_inputs)):
                path = directory / hashlib.sha256(mm_hash.encode()).hexdigest()
                if not path.exists():
                    torch.save(execute_mm_encoder([item])[0].clone(), path.with_suffix(".part"))
                    path.with_suffix(".part").replace(path)
                encoder.encoder_cache.encoder_outputs[mm_hash] = torch.load(path, self.model_runner.device)
            return [], []

        encoder.prepare_mm_inputs = load_encoder_outputs  # type: ignore[method-assign]
