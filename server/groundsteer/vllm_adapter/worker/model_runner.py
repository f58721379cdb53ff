"""vLLM's model runner with steering, for both the GPU and the CPU.

In each step, `add_requests` writes each new request's row of `request_params`, and `prepare_inputs` writes
each token's request slot to `token_state`. The layer hooks and the LM head read both, and write gate values
to `token_state`. `sample` copies those to the host, and `sample_tokens` returns them to the scheduler.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from vllm.sequence import IntermediateTensors
from vllm.utils import torch_utils
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import async_copy_to_np
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from calibration_artifacts.profile import Profile
from groundsteer.steering.capacity import BufferCapacity
from groundsteer.steering.registry import ProfileRegistry
from groundsteer.steering.request_args import PLUGIN_KEY, RollbackConstraint, get_steering_args
from groundsteer.steering.slot_manager import ProfileSlotManager
from groundsteer.steering.vocabulary import Vocabulary
from groundsteer.vllm_adapter.tokenizer import load_delimiters, load_vocabulary
from groundsteer.vllm_adapter.worker import compatibility
from groundsteer.vllm_adapter.worker.layer_hooks import LayerSteering, attach_hook, detach_hook
from groundsteer.vllm_adapter.worker.layout_detection import ResidualLayoutDetector, disable_compilation
from groundsteer.vllm_adapter.worker.lm_head import (
    LogitProjection,
    MgapHead,
    Reranker,
    SteeredHead,
    disable_lora,
    has_linear_head,
)
from groundsteer.vllm_adapter.worker.prompt_gate_values import PromptGateValues, copy_prompt_gate_values
from groundsteer.vllm_adapter.worker.reasoning_mask import ReasoningMask
from groundsteer.vllm_adapter.worker.residual_stream import find_decoder_layers, find_final_norm
from groundsteer.vllm_adapter.worker.rewind import consume_constraints, rewind_request_state
from steering_kernels import layout, ops
from steering_kernels.methods import RERANKING_METHODS

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
    from vllm.v1.worker.gpu.async_utils import AsyncOutput
    from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import BatchReqState
    from vllm.v1.worker.gpu.sample.output import SamplerOutput


@dataclass(slots=True)
class SteeredOutput(ModelRunnerOutput):
    # [num_logits, NUM_GATE_VALUES], and the first row of each steered request by request id.
    gate_values: np.ndarray | None = None
    gate_value_offsets: dict[str, int] | None = None
    prompt_gate_values: PromptGateValues | None = None


@dataclass(slots=True)
class _SamplingStep:
    """The arguments of the current `sample` call, which vLLM does not pass to `compute_sample_logits`."""

    token_state: Tensor
    input_batch: InputBatch
    grammar_output: GrammarOutput | None


_OUTPUT_FIELDS = [field.name for field in fields(ModelRunnerOutput)]


class SteeringRunner(GPUModelRunner):
    dtype: torch.dtype

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """Load the model, allocate the steering buffers, and install the start-up profiles."""
        super().load_model(*args, **kwargs)
        compatibility.check_config(self.vllm_config)
        # [max_num_reqs + 1, PARAMS_WIDTH], on the host and on the device; see `steering_kernels.layout`.
        self.host_request_params = np.tile(
            np.array(layout.create_disabled_row(), np.float32), (self.max_num_reqs + 1, 1)
        )
        self.request_params = torch.tensor(self.host_request_params, device=self.device)
        self.token_state = torch.full(
            (self.max_num_tokens, layout.TOKEN_STATE_WIDTH), -1.0, device=self.device
        )
        # False only while `token_state` is all -1, so that no token is steered.
        self.has_steered_tokens = False
        self.has_unsteered_request = False
        # By request slot: the enabled methods, or None for an unsteered request.
        self.methods_by_slot: dict[int, frozenset[str] | None] = {}
        self.pending_gate_values: tuple[np.ndarray, dict[str, int]] | None = None
        self.scored_prompt_slots: set[int] = set()
        self.pending_prompt_values: PromptGateValues = {}
        self.sampling_step: _SamplingStep | None = None
        # By request slot: the constraint on the next token of a request that was just rolled back.
        self.rollback_constraints: dict[int, RollbackConstraint] = {}
        self.active_methods: frozenset[str] = frozenset()
        self.steered_layers: list[LayerSteering] = []
        # Never reset: the clamp that it enables is correct for every batch, and only costs time.
        self.has_filled_context = False
        self.reasoning_mask: ReasoningMask | None = None
        if (delimiters := load_delimiters(self.vllm_config)).end_token_ids and self.is_last_pp_rank:
            self.reasoning_mask = ReasoningMask(delimiters, self.max_num_reqs, self.vocab_size, self.device)
        if self.intermediate_tensors is not None:
            # Earlier pipeline stages send their gate values along with their hidden states.
            self.intermediate_tensors.tensors[PLUGIN_KEY] = self.token_state
        self.compute_base_logits: Callable[[Tensor], Tensor] = self.model_state.compute_sample_logits
        assert isinstance(self.vllm_config.additional_config, dict)
        plugin_config = self.vllm_config.additional_config[PLUGIN_KEY]
        self.install_steering(
            ProfileRegistry.from_config(plugin_config),
            BufferCapacity.model_validate(plugin_config["capacity"]),
        )

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return load_vocabulary(self.model_config)

    @cached_property
    def layers(self) -> nn.ModuleList:
        return find_decoder_layers(self.model, self.model_config.get_total_num_hidden_layers())

    @cached_property
    def layout_detector(self) -> ResidualLayoutDetector:
        def run_model(num_tokens: int) -> Tensor | None:
            with disable_compilation(self.model):
                return self._dummy_run(num_tokens, skip_attn=True, is_profile=True, skip_eplb=True)[0]

        hidden_size = self.model_config.get_hidden_size()
        tensor_parallel_size = self.parallel_config.tensor_parallel_size
        return ResidualLayoutDetector(
            type(self.model).__name__, self.layers, hidden_size, tensor_parallel_size, run_model
        )

    def install_steering(self, registry: ProfileRegistry, capacity: BufferCapacity) -> None:
        """Attach the steering ops, before compilation. Profiles loaded later only overwrite buffers."""
        for steering in self.steered_layers:
            detach_hook(self.layers[steering.layer])
        self.steered_layers = []
        # Every worker runs the detection pass, even one with no steered layer: it may use collective ops.
        layout_detector = self.layout_detector if capacity.layers else None
        for index in capacity.layers:
            if layout_detector and compatibility.is_local_layer(layer := self.layers[index]):
                stream = layout_detector.get_stream(index)
                self.steered_layers.append(
                    LayerSteering(index, capacity, self.token_state, self.request_params, stream)
                )
                attach_hook(layer, self.steered_layers[-1])
        self.slot_manager = ProfileSlotManager(capacity, self.write_profile)
        self.install_head()
        self.update_enabled_layers()
        for profile in registry.profiles.values():
            self.slot_manager.acquire_slot("start-up", profile.digest, profile)

    @torch.inference_mode()
    def install_head(self) -> None:
        """Allocate the LM head's steering buffers, and replace vLLM's `compute_sample_logits`."""
        capacity, hidden_size = self.slot_manager.capacity, self.model_config.get_hidden_size()
        head = self.head = SteeredHead(
            self.compute_base_logits, self.request_params, lambda: self.vocabulary.period_token_id
        )
        with disable_lora(self.model):
            if capacity.rank and self.is_last_pp_rank:
                basis = torch.zeros(capacity.slots * capacity.rank, hidden_size, device=self.device)
                may_be_linear = has_linear_head(self.model, self.vllm_config)
                head.mgap = MgapHead(self.compute_base_logits, basis, self.dtype, may_be_linear)
            if capacity.reranking_rules and self.is_last_pp_rank:
                head.reranker = Reranker(
                    capacity, self.create_logit_projection(), self.vocabulary.groups, hidden_size, self.device
                )
        self.model_state.compute_sample_logits = self.compute_steered_logits  # type: ignore[method-assign]

    @torch.inference_mode()
    def write_profile(self, slot: int, profile: Profile) -> None:
        """Copy `profile` into the profile slot `slot` of every buffer, in place."""
        for steering in self.steered_layers:
            steering.write_profile(slot, profile)
        self.update_enabled_layers()
        with disable_lora(self.model):
            if self.head.mgap and profile.basis is not None:
                self.head.mgap.write_basis(slot * self.slot_manager.capacity.rank, profile.basis)
            if self.head.reranker and (steering_vectors := profile.get_reranking_vectors()):
                self.head.reranker.write_vectors(slot, list(steering_vectors.values()))

    def update_enabled_layers(self) -> None:
        """In eager mode, disable the hook of each layer that has no rule for `active_methods`."""
        for steering in self.steered_layers if self.model_config.enforce_eager else ():
            steering.is_enabled = any(
                methods & self.active_methods for methods in steering.methods_by_slot.values()
            )

    def create_logit_projection(self, through_norm: bool = True) -> LogitProjection:
        """Return the map from hidden states to logits, through the final norm if `through_norm`."""
        norm = find_final_norm(self.model, self.layers) if through_norm else None
        return LogitProjection(norm, self.compute_base_logits, self.dtype)

    def on_target_weights_replaced(self) -> None:
        """Recompute the buffers that are derived from the LM head's weights."""
        super().on_target_weights_replaced()
        self.install_head()
        for entry in self.slot_manager.entries.values():
            self.write_profile(entry.slot, entry.profile)

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        """Write the row of `request_params`, and any rollback constraint, of each new or resumed request."""
        super().add_requests(scheduler_output)
        has_changed = False
        for request in scheduler_output.scheduled_new_reqs:
            steering = get_steering_args(request.sampling_params)
            row = self.slot_manager.build_params_row(steering)
            # Not `prefill_len`: after preemption it includes generated tokens, which must be steered again.
            row[layout.FIRST_POSITION] += request.prompt_len - 1
            slot = self.req_states.req_id_to_index[request.req_id]
            has_changed |= not np.array_equal(self.host_request_params[slot], row)
            self.host_request_params[slot] = row
            self.methods_by_slot[slot] = layout.get_enabled_gates(steering.params_row) if steering else None
            self.rollback_constraints.pop(slot, None)
            self.scored_prompt_slots.discard(slot)
            if steering and steering.num_scored_prompt_tokens:
                self.scored_prompt_slots.add(slot)
            if steering and self.reasoning_mask:
                output_token_ids = request.prefill_token_ids[request.prompt_len :]
                self.reasoning_mask.add_request(slot, steering.starts_in_reasoning, output_token_ids)
            # A request that is preempted later resumes with the same `rollback`, so compare the lengths.
            rollback = steering.rollback if steering else None
            if rollback and rollback.num_tokens == len(request.prefill_token_ids):
                self.rollback_constraints[slot] = rollback
        if has_changed:
            torch_utils.async_tensor_h2d(self.host_request_params, out=self.request_params)

    def update_requests(self, scheduler_output: SchedulerOutput) -> None:
        """Rewind each request that the scheduler rolled back in place."""
        super().update_requests(scheduler_output)
        rewinds: dict[str, RollbackConstraint] = getattr(scheduler_output, "rewinds", {})
        for request_id, rewind in rewinds.items():
            slot = self.req_states.req_id_to_index[request_id]
            rewind_request_state(self.req_states, self.sampler, slot, rewind.num_tokens)
            self.rollback_constraints[slot] = rewind
            if self.reasoning_mask:
                # A discarded token may have started reasoning. A rollback always ends in the answer.
                self.reasoning_mask.add_request(slot, False, ())

    def prepare_inputs(
        self,
        scheduler_output: SchedulerOutput,
        batch_req_state: BatchReqState,
        batch_desc: BatchExecutionDescriptor,
        num_active_loras: int,
    ) -> InputBatch:
        """Build vLLM's batch, and initialize `token_state` for its tokens."""
        batch = super().prepare_inputs(scheduler_output, batch_req_state, batch_desc, num_active_loras)
        batch_methods = set(map(self.methods_by_slot.__getitem__, batch.idx_mapping_np.tolist()))
        method_sets = [methods for methods in batch_methods if methods is not None]
        self.has_unsteered_request = None in batch_methods
        if (active_methods := frozenset().union(*method_sets)) != self.active_methods:
            self.active_methods = active_methods
            self.update_enabled_layers()
        if method_sets:
            token_state = self.token_state[: batch.num_tokens_after_padding]
            query_start_loc = batch.query_start_loc[: batch.num_reqs + 1]
            ops.init_token_state(
                token_state, batch.idx_mapping, query_start_loc, batch.positions, self.request_params
            )
            self.has_steered_tokens = True
            self.has_filled_context |= batch.seq_lens_cpu_upper_bound.numpy().max() >= self.max_model_len
        else:
            self.clear_token_state()
        return batch

    def clear_token_state(self) -> None:
        """Set every token to unsteered."""
        if self.has_steered_tokens:
            self.token_state.fill_(-1)
            self.has_steered_tokens = False

    @torch.inference_mode()
    def execute_model(
        self,
        scheduler_output: SchedulerOutput,
        intermediate_tensors: IntermediateTensors | None = None,
        dummy_run: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> ModelRunnerOutput | AsyncModelRunnerOutput | IntermediateTensors | None:
        """Run the forward pass, and send `token_state` to the next pipeline stage, if there is one."""
        if dummy_run:
            self.clear_token_state()
        output = super().execute_model(scheduler_output, intermediate_tensors, dummy_run, *args, **kwargs)
        if isinstance(output, IntermediateTensors):
            # Clone, because the send may still be in progress when the next step overwrites `token_state`.
            output.tensors[PLUGIN_KEY] = self.token_state[: max(map(len, output.tensors.values()))].clone()
        return output

    def sample(
        self, hidden_states: Tensor, input_batch: InputBatch, grammar_output: GrammarOutput | None
    ) -> tuple[SamplerOutput, Tensor, Tensor]:
        """Sample from the steered logits, and start copying the gate values to the host."""
        if not self.has_steered_tokens:
            return super().sample(hidden_states, input_batch, grammar_output)
        num_tokens, logits_indices = input_batch.num_tokens, input_batch.logits_indices
        is_every_token_sampled = logits_indices.shape[0] == num_tokens
        token_state = (
            self.token_state[:num_tokens]
            if is_every_token_sampled
            else self.token_state.index_select(0, logits_indices)
        )
        if self.scored_prompt_slots:
            self.pending_prompt_values = copy_prompt_gate_values(
                self.scored_prompt_slots, input_batch, self.token_state
            )
        self.sampling_step = _SamplingStep(token_state, input_batch, grammar_output)
        reasoning_mask = self.reasoning_mask if RERANKING_METHODS & self.active_methods else None
        if reasoning_mask:
            reasoning_mask.apply(token_state)
        # The grammar is applied in `compute_steered_logits`, before re-ranking.
        sampler_output, num_sampled, num_rejected = super().sample(hidden_states, input_batch, None)
        if reasoning_mask:
            reasoning_mask.update(input_batch.idx_mapping, sampler_output.sampled_token_ids, num_sampled)
        self.sampling_step = None
        offsets = dict(zip(input_batch.req_ids, input_batch.cu_num_logits_np.tolist()))
        if self.has_unsteered_request:
            for request_id, slot in zip(input_batch.req_ids, input_batch.idx_mapping_np.tolist()):
                if self.methods_by_slot[slot] is None:
                    del offsets[request_id]
        self.pending_gate_values = self.copy_gate_values(token_state, hidden_states), offsets
        return sampler_output, num_sampled, num_rejected

    def postprocess_sampled(
        self,
        idx_mapping: Tensor,
        sampled_tokens: Tensor,
        num_sampled: Tensor,
        num_rejected: Tensor,
        query_start_loc: Tensor | None = None,
        draft_tokens: Tensor | None = None,
    ) -> None:
        if self.has_filled_context:
            # The token history has no column for the token sampled at the last position of the context.
            num_sampled = num_sampled.minimum(self.max_model_len - self.req_states.total_len.gpu[idx_mapping])
        super().postprocess_sampled(
            idx_mapping, sampled_tokens, num_sampled, num_rejected, query_start_loc, draft_tokens
        )

    def copy_gate_values(self, token_state: Tensor, hidden_states: Tensor) -> np.ndarray:
        """Start an asynchronous copy of the [num_logits, NUM_GATE_VALUES] gate values to the host.

        `hidden_states` is for `Recording`, which replaces this method.
        """
        # Queued on the main stream, so the event that vLLM waits on for the tokens covers it too.
        return async_copy_to_np(token_state)[:, : layout.NUM_GATE_VALUES]

    def compute_steered_logits(self, hidden_states: Tensor) -> Tensor:
        """Map [num_logits, hidden_size] to [num_logits, vocab_size]. Steers only within `sample`."""
        if (step := self.sampling_step) is None:
            return self.compute_base_logits(hidden_states)
        apply_grammar = (
            None
            if step.grammar_output is None
            else partial(self.apply_grammar, step.input_batch, step.grammar_output)
        )
        logits = self.head(hidden_states, step.token_state, self.active_methods, apply_grammar)
        if self.rollback_constraints:
            consume_constraints(self.rollback_constraints, step.input_batch, logits, step.token_state)
        return logits

    def apply_grammar(self, input_batch: InputBatch, grammar_output: GrammarOutput, logits: Tensor) -> None:
        """Mask, in place, the `logits` of tokens that a request's grammar does not allow."""
        assert self.structured_outputs_worker is not None
        self.structured_outputs_worker.apply_grammar_bitmask(
            logits, input_batch, grammar_output.structured_output_request_ids, grammar_output.grammar_bitmask
        )

    def sample_tokens(
        self, grammar_output: GrammarOutput | None
    ) -> AsyncModelRunnerOutput | ModelRunnerOutput | None:
        """Add the step's gate values to vLLM's output."""
        output = super().sample_tokens(grammar_output)
        if self.pending_gate_values is not None:
            async_output = cast("AsyncOutput", output)
            base_fields = {name: getattr(async_output.model_runner_output, name) for name in _OUTPUT_FIELDS}
            gate_values, offsets = self.pending_gate_values
            async_output.model_runner_output = SteeredOutput(
                **base_fields,
                gate_values=gate_values,
                gate_value_offsets=offsets,
                prompt_gate_values=self.pending_prompt_values or None,
            )
            self.pending_gate_values, self.pending_prompt_values = None, {}
        return output
