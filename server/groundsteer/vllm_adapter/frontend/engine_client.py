"""Sends a steering plan to the engine with each request, and collects the gate values that come back."""

import copy
import uuid
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, nullcontext
from functools import partial
from itertools import count
from typing import Any

from vllm import RequestOutput
from vllm.inputs import EngineInput
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.output_processor import RequestOutputCollector
from vllm.v1.engine.parallel_sampling import ParentRequest

from groundsteer.steering.outputs import SteeredChoice, SteeredRequest
from groundsteer.steering.request_args import PLUGIN_KEY, get_steering_args
from groundsteer.vllm_adapter.tokenizer import TokenTextDecoder


class SteeredClient:
    """Links each choice in vLLM's output processor to the `SteeredRequest` that it belongs to."""

    def __init__(self, engine: AsyncLLM) -> None:
        self.engine = engine
        # `request_context.patch_generate` replaces `engine.generate` later.
        self.original_generate = engine.generate
        self._requests: dict[int, SteeredRequest] = {}
        self._tracking_ids = count()
        self.has_logprobs = "logprobs" in engine.model_config.logprobs_mode
        add_request = engine.output_processor.add_request

        def add_tracked_request(
            request: EngineCoreRequest,
            prompt: str | None,
            parent_req: ParentRequest | None = None,
            request_index: int = 0,
            queue: RequestOutputCollector | None = None,
        ) -> None:
            add_request(request, prompt, parent_req, request_index, queue)
            self._register_choice(request)

        engine.output_processor.add_request = add_tracked_request  # type: ignore[method-assign]

    def _register_choice(self, request: EngineCoreRequest) -> None:
        params, processor = request.sampling_params, self.engine.output_processor
        if params and (steering_args := get_steering_args(params)) and steering_args.tracking_id is not None:
            state = processor.request_states[request.request_id]
            create_decoder = partial(TokenTextDecoder, processor.tokenizer, state.prompt_token_ids, params)
            # The scheduler returns gate values in vLLM's `routed_experts` output.
            choice = SteeredChoice(state.routed_experts_chunks, create_decoder)
            self._requests[steering_args.tracking_id].choices[state.request_index] = choice

    @contextmanager
    def track_request(self, request: SteeredRequest, params: SamplingParams) -> Iterator[SamplingParams]:
        """Yield a copy of `params` that carries the plan. Pass each output to `request.add_output`."""
        tracking_id, params = next(self._tracking_ids), copy.copy(params)
        params.extra_args = (params.extra_args or {}) | {PLUGIN_KEY: request.plan.build_args(tracking_id)}
        request.incremental = params.output_kind is RequestOutputKind.DELTA
        request.reads_logprobs = self.has_logprobs and request.plan.needs_logprobs
        if request.reads_logprobs and params.logprobs is None:
            # A response shows logprobs only if the client's own request asks for them.
            params.logprobs = 0
        self._requests[tracking_id] = request
        try:
            yield params
        finally:
            del self._requests[tracking_id]

    async def generate_final_output(
        self,
        request: SteeredRequest | None,
        prompt: EngineInput,
        params: SamplingParams,
        id_prefix: str,
        **arguments: Any,
    ) -> RequestOutput:
        """Run an internal request, which bypasses the metrics. A `request` of None is unsteered.

        `arguments` are those of `engine.generate`. The output is not added to `request`.
        """
        with self.track_request(request, params) if request else nullcontext(params) as params:
            stream = self.original_generate(prompt, params, f"{id_prefix}-{uuid.uuid4().hex}", **arguments)
            async with aclosing(stream):
                return [output async for output in stream][-1]
