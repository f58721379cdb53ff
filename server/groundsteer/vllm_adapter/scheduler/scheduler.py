"""Isolates steered blocks in the prefix cache, attaches gate values to outputs, and applies rollbacks."""

import copy
import hashlib
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import msgspec
import numpy as np
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from groundsteer.steering.deferred_retraction import StepValues
from groundsteer.steering.reasoning import ReasoningDelimiters
from groundsteer.steering.request_args import (
    PLUGIN_KEY,
    RollbackConstraint,
    get_steering_args,
)
from groundsteer.steering.retraction import RetractionController, Rollback
from groundsteer.steering.vocabulary import Vocabulary
from groundsteer.vllm_adapter.scheduler import rewind
from groundsteer.vllm_adapter.scheduler.output_buffer import OutputBuffer, StepOutput, pack_outputs
from groundsteer.vllm_adapter.scheduler.scored_prompt import ScoredPrompt
from groundsteer.vllm_adapter.tokenizer import load_delimiters, load_vocabulary
from steering_kernels import layout

if TYPE_CHECKING:
    from groundsteer.vllm_adapter.worker.model_runner import SteeredOutput

_NO_STEP_VALUES = StepValues(np.empty((0, layout.NUM_GATE_VALUES), np.float32))


def salt_block_hashes(request: Request, cache_key: str, block_size: int) -> None:
    """Salt every block hash from the last prompt position on. Earlier blocks are unsteered, and shared."""
    base_hasher, prompt_length = request._block_hasher, request.num_prompt_tokens
    assert base_hasher is not None
    first_steered_block = (prompt_length - 1) // block_size
    salt = f"{cache_key}:{prompt_length}".encode()

    def compute_salted_hashes(request: Request) -> list[BlockHash]:
        return [
            BlockHash(hashlib.shake_256(salt + digest).digest(len(digest)))
            if index >= first_steered_block
            else digest
            for index, digest in enumerate(base_hasher(request), len(request.block_hashes))
        ]

    del request.block_hashes[first_steered_block:]
    request._block_hasher = compute_salted_hashes
    request.update_block_hashes()


class SteeringScheduler(Scheduler):
    _num_preempted_reqs: int
    max_model_len: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_length = self.max_model_len
        # Run the last position of a full context too, for its hidden state; its sampled token is discarded.
        # With speculative decoding, the drafter would exceed the context, so vLLM's limit is kept.
        if self.vllm_config.speculative_config is None:
            self.max_model_len += 1
        self.output_buffers: dict[str, OutputBuffer] = {}
        self.scored_prompts: dict[str, ScoredPrompt] = {}
        # These three describe the step that `update_from_output` is processing.
        self.pending_rollbacks: list[tuple[Request, Rollback]] = []
        self.step_values = _NO_STEP_VALUES
        self.gate_value_offsets: dict[str, int] = {}
        # By request id: the earliest position to which a rollback can move `num_computed_tokens`.
        self.rewind_limits: dict[str, int] = {}
        # By request id: the rewinds that the worker learns of when the request is next scheduled.
        self.unsent_rewinds: dict[str, RollbackConstraint] = {}
        coordinator = self.kv_cache_manager.coordinator
        self.can_rewind = rewind.can_rewind(self.vllm_config, coordinator)
        if rewind.can_retain_blocks(self.vllm_config, coordinator):
            rewind.retain_uncommitted_blocks(coordinator, self.rewind_limits)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return load_vocabulary(self.vllm_config.model_config)

    @cached_property
    def delimiters(self) -> ReasoningDelimiters:
        return load_delimiters(self.vllm_config)

    def add_request(self, request: Request) -> None:
        """Salt the request's block hashes, and create its output buffer if it evaluates claims."""
        request.max_tokens = min(request.max_tokens, self.context_length - request.num_prompt_tokens)
        steering = get_steering_args(request.sampling_params)
        if steering and steering.cache_key and request._block_hasher is not None:
            salt_block_hashes(request, steering.cache_key, self.hash_block_size)
        if steering and (num_scored_tokens := steering.num_scored_prompt_tokens):
            self.scored_prompts[request.request_id] = ScoredPrompt(
                request.num_prompt_tokens, num_scored_tokens
            )
        if steering and steering.retraction_policy:
            prompt_token_ids = frozenset(request.prompt_token_ids or ())
            policy, is_reasoning = steering.retraction_policy, steering.starts_in_reasoning
            controller = RetractionController(
                policy, self.vocabulary, prompt_token_ids, request.max_tokens, self.delimiters, is_reasoning
            )
            # Copy the parameters: the `n` samples of a request share them, and a rollback modifies them.
            assert request.sampling_params is not None
            params = request.sampling_params = copy.copy(request.sampling_params)
            params.extra_args = (params.extra_args or {}) | {PLUGIN_KEY: steering}
            self.output_buffers[request.request_id] = OutputBuffer(controller, params)
            if policy.retries:
                self.rewind_limits[request.request_id] = request.num_prompt_tokens
            if request.num_prompt_tokens + request.max_tokens < self.max_model_len:
                params.max_tokens = request.max_tokens = request.max_tokens + 1
        super().add_request(request)

    def finish_requests(
        self, request_ids: str | Iterable[str] | None, finished_status: RequestStatus
    ) -> list[Request]:
        finished_requests = super().finish_requests(request_ids, finished_status)
        for request in finished_requests:
            self._release_request_state(request.request_id)
        return finished_requests

    def _release_request_state(self, request_id: str) -> None:
        for states in (self.output_buffers, self.scored_prompts, self.rewind_limits, self.unsent_rewinds):
            states.pop(request_id, None)

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        """Add the rewinds of the scheduled requests to `scheduler_output`, which goes to the workers."""
        for new_request in scheduler_output.scheduled_new_reqs:
            self.unsent_rewinds.pop(new_request.req_id, None)
            if buffer := self.output_buffers.get(new_request.req_id):
                buffer.prefill_length = len(new_request.prefill_token_ids)
        if self.unsent_rewinds:
            scheduler_output.rewinds = {  # type: ignore[attr-defined]
                request_id: self.unsent_rewinds.pop(request_id)
                for request_id in list(self.unsent_rewinds)
                if request_id in scheduler_output.num_scheduled_tokens
            }
        super()._update_after_schedule(scheduler_output)

    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        status = request.status
        token_ids, is_stopped = super()._update_request_with_output(request, new_token_ids, is_stale)
        if buffer := self.output_buffers.get(request.request_id):
            row = self.gate_value_offsets[request.request_id]
            last_row = row + len(token_ids) - 1 if is_stopped else None
            for token_id in token_ids:
                if rollback := buffer.retraction.add_token(token_id, self.step_values, row, row == last_row):
                    request.status, request.stop_reason = status, None
                    self.pending_rollbacks.append((request, rollback))
                    return token_ids, False
                row += 1
            if is_stopped and self.rewind_limits.pop(request.request_id, 0):
                self._cache_computed_blocks(request)
        return token_ids, is_stopped

    def _preempt_request(self, request: Request, timestamp: float, drop_stale_output: bool = False) -> None:
        if limit := self.rewind_limits.pop(request.request_id, None):
            self._cache_computed_blocks(request)
            self.rewind_limits[request.request_id] = limit
        super()._preempt_request(request, timestamp, drop_stale_output)

    def _cache_computed_blocks(self, request: Request) -> None:
        """Hash the blocks that were kept private for a rewind, before `request` frees them."""
        if (num_computed_tokens := request.num_computed_tokens - request.num_in_flight_tokens) > 0:
            self.kv_cache_manager.cache_blocks(request, num_computed_tokens)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        """Attach gate values to the outputs, withhold uncommitted tokens, and apply this step's rollbacks."""
        if (gate_values := getattr(model_runner_output, "gate_values", None)) is None:
            return super().update_from_output(scheduler_output, model_runner_output)
        steered_output = cast("SteeredOutput", model_runner_output)
        self.gate_value_offsets, self.step_values = (
            steered_output.gate_value_offsets or {},
            StepValues(gate_values),
        )
        for request_id, chunk in (steered_output.prompt_gate_values or {}).items():
            if scored_prompt := self.scored_prompts.get(request_id):
                scored_prompt.add_chunk(*chunk)
        outputs_by_client = super().update_from_output(scheduler_output, model_runner_output)
        for batch in outputs_by_client.values():
            if self.output_buffers:
                pack_outputs(batch, self._buffer_outputs(batch))
            else:
                for output in batch.outputs:
                    self._attach_gate_values(output)
        while self.pending_rollbacks:
            self._roll_back_request(*self.pending_rollbacks.pop())
        return outputs_by_client

    def _attach_gate_values(self, output: EngineCoreOutput) -> None:
        if output.new_token_ids and (start := self.gate_value_offsets.get(output.request_id)) is not None:
            # This is vLLM's only per-token array. Its front end concatenates it, and truncates it at a stop
            # string.
            output.routed_experts = self.step_values.gate_values[start : start + len(output.new_token_ids)]
            if scored_prompt := self.scored_prompts.pop(output.request_id, None):
                output.routed_experts = scored_prompt.gate_values

    def _buffer_outputs(self, batch: EngineCoreOutputs) -> list[StepOutput]:
        """Return the outputs to deliver now, of those in `batch` and those that were buffered."""
        ready_steps, packed_logprobs = [], batch.packed_logprobs
        for index, output in enumerate(batch.outputs):
            request_id = output.request_id
            logprobs = packed_logprobs and packed_logprobs.slice_request(index)
            if (buffer := self.output_buffers.get(request_id)) is None:
                self._attach_gate_values(output)
                ready_steps.append(StepOutput(output, [logprobs] if logprobs else []))
            elif committed_steps := buffer.add_output(output, logprobs):
                ready_steps += committed_steps
                if output.finished:
                    self._release_request_state(request_id)
                elif request_id in self.rewind_limits:
                    num_prompt_tokens = self.requests[request_id].num_prompt_tokens
                    self.rewind_limits[request_id] = num_prompt_tokens + buffer.num_delivered_tokens - 1
        return ready_steps

    def _roll_back_request(self, request: Request, rollback: Rollback) -> None:
        """Truncate `request`, so that its last kept token is computed again and yields new logits."""
        num_tokens = request.num_prompt_tokens + rollback.num_kept_tokens
        constraint = RollbackConstraint(num_tokens, rollback.banned_token_id, rollback.forced_token_id)
        if request.status == RequestStatus.RUNNING:
            # The blocks of a resumed request's prefill may be shared.
            if self.can_rewind and num_tokens >= self.output_buffers[request.request_id].prefill_length:
                self._rewind_request(request, constraint)
            else:
                self._requeue_request(request, num_tokens)
        request.drop_stale_output = True
        del request._output_token_ids[rollback.num_kept_tokens :]
        del request._all_token_ids[num_tokens:]
        request.truncate_block_hashes(self.hash_block_size, self.vllm_config.num_hash_lookahead_tokens)
        request.update_block_hashes()
        self._refresh_queued_workload(request)
        # The worker reads this if the request is preempted before its next token.
        assert request.sampling_params and request.sampling_params.extra_args
        extra_args = request.sampling_params.extra_args
        extra_args[PLUGIN_KEY] = msgspec.structs.replace(extra_args[PLUGIN_KEY], rollback=constraint)

    def _rewind_request(self, request: Request, constraint: RollbackConstraint) -> None:
        """Move the position back, and mark the steps in flight as stale. The request keeps its blocks."""
        request.num_computed_tokens, request.spec_token_ids = constraint.num_tokens - 1, []
        request.num_stale_output_tokens = request.num_in_flight_tokens
        request.num_output_placeholders = request.num_output_placeholder_steps = 0
        self.unsent_rewinds[request.request_id] = constraint

    def _requeue_request(self, request: Request, num_tokens: int) -> None:
        """Preempt `request`, which then resumes from the prefix cache."""
        # vLLM caches the last recurrent state before this position.
        request.num_computed_tokens = num_tokens - 1 + request.num_in_flight_tokens
        self.running.remove(request)
        num_preempted_reqs = self._num_preempted_reqs
        self._preempt_request(request, 0.0)
        # Operators read the preemption metric as a KV cache shortage, so a rollback is not counted.
        self._num_preempted_reqs = num_preempted_reqs
        request.take_events()


class AsyncSteeringScheduler(SteeringScheduler, AsyncScheduler):
    pass


def create_scheduler(vllm_config: VllmConfig, **kwargs: Any) -> SteeringScheduler:
    """The factory for `scheduler_cls`, which is set before vLLM resolves `async_scheduling`."""
    is_async = vllm_config.scheduler_config.async_scheduling
    return (AsyncSteeringScheduler if is_async else SteeringScheduler)(vllm_config=vllm_config, **kwargs)
