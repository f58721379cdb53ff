"""Buffers a request's outputs in the engine core until their tokens are committed and cannot be retracted."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine import EngineCoreEvent, EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import LogprobsLists, SamplingMaskLists

from groundsteer.steering.deferred_retraction import DeferredRetraction
from groundsteer.steering.retraction import RetractionController

# How long a sentence may go unread if its text is streamed, or matched against stop strings.
MAX_STREAM_DELAY_SECONDS = 0.15


class StepOutput(NamedTuple):
    """An output for one request, with its rows of logprobs."""

    output: EngineCoreOutput
    logprobs: list[LogprobsLists]


def pack_outputs(batch: EngineCoreOutputs, steps: list[StepOutput]) -> None:
    """Replace the outputs and packed logprobs of `batch` with those of `steps`."""
    batch.outputs, batch.packed_logprobs = [step.output for step in steps], None
    if not (parts := [part for step in steps for part in step.logprobs if len(part.logprobs)]):
        return
    # A step has as many columns as the largest `logprobs` in its batch. Each request reads only the columns
    # that it requested, so padding is safe.
    num_columns = max(part.logprobs.shape[1] for part in parts)

    def concatenate_padded(arrays: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(
            [
                array
                if array.shape[1] == num_columns
                else np.pad(array, ((0, 0), (0, num_columns - array.shape[1])))
                for array in arrays
            ]
        )

    row_counts = [sum(len(part.logprobs) for part in step.logprobs) for step in steps]
    batch.packed_logprobs = LogprobsLists(
        concatenate_padded([part.logprob_token_ids for part in parts]),
        concatenate_padded([part.logprobs for part in parts]),
        np.concatenate([part.sampled_token_ranks for part in parts]),
        list(accumulate(row_counts[:-1], initial=0)),
    )


class OutputBuffer:
    """What one request has not yet delivered. Its tokens and gate values are in the controller.

    Committed tokens are delivered in one output, because the API process spends far more time on an output
    than on a token.
    """

    def __init__(self, controller: RetractionController, params: SamplingParams) -> None:
        self.controller = controller
        is_read_incrementally = params.output_kind is not RequestOutputKind.FINAL_ONLY or params.stop
        self.retraction = DeferredRetraction(
            controller, MAX_STREAM_DELAY_SECONDS if is_read_incrementally else np.inf
        )
        # The request's length when the worker last received it, prompt included.
        self.prefill_length = 0
        self.num_delivered_tokens = self.num_delivered_rows = 0
        # The first token is never retracted, so it is delivered before its row of gate values is complete.
        # A stop string could end the request before that row arrives.
        self.sends_first_token_early = not params.stop
        # It has the prompt's statistics and logprobs.
        self.first_output: EngineCoreOutput | None = None
        self.events: list[EngineCoreEvent] = []
        # One entry for each undelivered token, if the request has any.
        self.logprobs: list[LogprobsLists] = []
        self.sampling_masks: list[list[int]] = []

    def add_output(self, output: EngineCoreOutput, logprobs: LogprobsLists | None) -> list[StepOutput]:
        """Buffer `output`, whose tokens `retraction` has received. Return the newly committed outputs."""
        controller, deferred_ids = self.controller, self.retraction.deferred_ids
        if logprobs:
            self.logprobs += [logprobs.slice_request(row, 1) for row in range(len(logprobs.logprobs))]
        if output.new_sampling_mask:
            self.sampling_masks += output.new_sampling_mask.to_nested_list()
        if output.events:
            self.events += output.events
        if output.finished:
            # vLLM can also finish a request after its last token was added, with a grammar error.
            self.retraction.read_deferred_tokens()
        elif deferred_ids and controller.num_committed_tokens <= self.num_delivered_tokens:
            return []
        num_tokens = min(len(controller.token_ids) + len(deferred_ids), controller.max_tokens)
        num_buffered_tokens = num_tokens - self.num_delivered_tokens
        del self.logprobs[num_buffered_tokens:], self.sampling_masks[num_buffered_tokens:]
        if len(controller.token_ids) > controller.max_tokens:
            output.finish_reason, output.stop_reason = FinishReason.LENGTH, None
        num_rows = num_tokens if output.finished else controller.num_committed_tokens
        ready_steps = []
        if not self.num_delivered_tokens:
            self.first_output = self.first_output or output
            if self.first_output is not output or not output.finished:
                if not (num_rows or self.sends_first_token_early):
                    return []
                ready_steps.append(self._fill_output(self.first_output, 1, min(num_rows, 1)))
        if num_rows > self.num_delivered_tokens or output.finished:
            ready_steps.append(self._fill_output(output, num_rows, num_rows))
        return ready_steps

    def _fill_output(self, output: EngineCoreOutput, token_end: int, row_end: int) -> StepOutput:
        """Put the undelivered tokens up to `token_end` in `output`, and the gate values up to `row_end`."""
        output.new_token_ids = self.controller.token_ids[self.num_delivered_tokens : token_end]
        if row_end > self.num_delivered_rows:
            output.routed_experts = self.controller.get_gate_values(self.num_delivered_rows, row_end)
        count = len(output.new_token_ids)
        logprobs, masks = self.logprobs[:count], self.sampling_masks[:count]
        del self.logprobs[:count], self.sampling_masks[:count]
        output.new_sampling_mask = None
        if masks:
            offsets = np.cumsum([0, *map(len, masks)], dtype=np.int32)
            output.new_sampling_mask = SamplingMaskLists(np.concatenate(masks, dtype=np.int32), offsets)
        output.events, self.events = self.events or None, []
        self.num_delivered_tokens, self.num_delivered_rows = token_end, row_end
        return StepOutput(output, logprobs)
