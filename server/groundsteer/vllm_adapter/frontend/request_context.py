"""Carries an HTTP request's steering settings to `engine.generate`, which every generation route calls."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import AsyncExitStack, aclosing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from PIL.Image import Image
from pydantic import JsonValue
from vllm import RequestOutput, SamplingParams
from vllm.exceptions import VLLMValidationError

from groundsteer.api import metrics
from groundsteer.api.resolver import ResolvedSteering
from groundsteer.api.steering_report import ReportedPrompt
from groundsteer.steering.outputs import SteeredRequest
from groundsteer.steering.request_args import PLUGIN_KEY
from groundsteer.steering.rollout import Arm
from groundsteer.text.premises import presupposes_text
from groundsteer.verification.answer import PromptContext
from groundsteer.verification.blank_images import is_blank_image
from groundsteer.vllm_adapter.frontend.query_client import MAX_CONCURRENT_QUERIES, QueryClient, QuerySession
from groundsteer.vllm_adapter.frontend.reasoning_policy import ReasoningPolicy
from groundsteer.vllm_adapter.patches import media, sampling

type OutputStream = AsyncGenerator[RequestOutput, None]


@dataclass
class RequestContext:
    """The state of one HTTP request, which may contain several prompts."""

    steering: ResolvedSteering = field(default_factory=ResolvedSteering)
    start_time: float = field(default_factory=time.monotonic)
    # One entry for each prompt sent to the engine; None if its choices get no steering report.
    reported_prompts: list[ReportedPrompt | None] = field(default_factory=list)
    num_prompt_logprobs: int = 0
    num_unstreamed_entries: int = 0
    # Prompts are submitted one at a time, so that a batch of a thousand does not block the event loop.
    submit_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    query_semaphore: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(MAX_CONCURRENT_QUERIES)
    )
    # None until an image is checked.
    are_images_blank: bool | None = None

    async def check_image(self, image: Image) -> None:
        """Update `are_images_blank`, if a question of a scored request asks for text."""
        questions = (context.question for context in self.steering.prompt_contexts)
        if self.are_images_blank is not False and any(map(presupposes_text, questions)):
            is_blank = await asyncio.to_thread(is_blank_image, image)
            self.are_images_blank = is_blank and self.are_images_blank is not False

    def build_prompt_context(self, content_schema: JsonValue = None) -> PromptContext:
        """Return the context of the next prompt. Built-in tools send several for one conversation."""
        contexts = self.steering.prompt_contexts
        context = contexts[min(len(self.reported_prompts), len(contexts) - 1)]
        return replace(context, content_schema=content_schema, are_images_blank=bool(self.are_images_blank))


current_context: ContextVar[RequestContext | None] = ContextVar("groundsteer_request", default=None)


@contextmanager
def activate_context(context: RequestContext | None) -> Iterator[None]:
    """Make `context` current, and have it observe the images that the request loads."""
    context_token = current_context.set(context)
    observer_token = media.image_observer.set(context.check_image if context else None)
    try:
        yield
    finally:
        media.image_observer.reset(observer_token)
        current_context.reset(context_token)


def _record_metrics(context: RequestContext, request: SteeredRequest) -> None:
    for choice in request.choices.values():
        duration_seconds = time.monotonic() - context.start_time
        metrics.record_choice(request.plan, choice, context.steering.arm, duration_seconds)


def _get_content_schema(params: SamplingParams) -> JsonValue:
    """Return the value of `PromptContext.content_schema`."""
    if not (grammar := params.structured_outputs):
        return None
    if grammar.json is None:
        return {"type": "object"} if grammar.json_object else False
    try:
        return json.loads(grammar.json) if isinstance(grammar.json, str) else grammar.json
    except ValueError:
        # vLLM rejects the request with its own message.
        return False


def patch_generate(query_client: QueryClient, reasoning_policy: ReasoningPolicy) -> None:
    """Replace `engine.generate` with a version that applies the steering in `current_context`."""
    client, profile_manager = query_client.client, query_client.profile_manager
    engine = client.engine

    async def stream_outputs(
        context: RequestContext,
        request: SteeredRequest | None,
        params: SamplingParams,
        start_generation: Callable[[SamplingParams], OutputStream],
    ) -> OutputStream:
        """This is a single generator, because each nested one would add latency to every token."""
        async with context.submit_lock:
            await sampling.check_grammar(params, engine.input_processor)
            await asyncio.sleep(0)
        has_trace = bool(request and request.plan.trace and context.steering.arm is not Arm.PLAIN)
        async with AsyncExitStack() as stack:
            if request:
                stack.callback(_record_metrics, context, request)
                await stack.enter_async_context(profile_manager.pin_profile(context.steering.profile))
                params = stack.enter_context(client.track_request(request, params))
            async for output in await stack.enter_async_context(aclosing(start_generation(params))):
                if request:
                    request.add_output(output)
                if output.finished:
                    context.num_unstreamed_entries = sampling.count_unstreamed_entries(
                        params, output, has_trace, context.num_unstreamed_entries
                    )
                yield output

    def generate(
        prompt: Any, sampling_params: SamplingParams, request_id: str, **kwargs: Any
    ) -> OutputStream:
        if PLUGIN_KEY in (sampling_params.extra_args or {}):
            raise VLLMValidationError(
                f"`{PLUGIN_KEY}` is reserved; use the `steering` field", parameter="extra_args"
            )
        sampling.check_token_list_sizes(sampling_params, engine.input_processor)
        context = current_context.get() or RequestContext()
        engine_input = prompt if isinstance(prompt, dict) else {}
        prompt_token_ids = engine_input.get("prompt_token_ids") or ()
        context.num_prompt_logprobs = sampling.count_prompt_logprobs(
            sampling_params, len(prompt_token_ids), context.num_prompt_logprobs
        )
        has_image = bool(engine_input.get("mm_placeholders", {}).get("image"))
        plan = context.steering.with_image if has_image else context.steering.without_image
        request = None
        if plan:
            if sampling_params.structured_outputs:
                plan = plan.skip_retraction("grammar")
            plan = reasoning_policy.adjust_plan(plan, prompt_token_ids, kwargs.get("reasoning_ended"))
            request = SteeredRequest(plan, reasoning_policy.delimiters)
        reported_prompt = None
        if request and context.steering.arm is not Arm.PLAIN:
            content_schema = _get_content_schema(sampling_params) if request.plan.scoring else None
            prompt_context = context.build_prompt_context(content_schema)
            session = QuerySession(
                query_client, prompt, request.plan, context.steering.profile, kwargs, context.query_semaphore
            )
            reported_prompt = ReportedPrompt(request, prompt_context, session.run_queries)
        context.reported_prompts.append(reported_prompt)
        metrics.REQUESTS.labels("true" if reported_prompt else "false").inc()
        return stream_outputs(
            context,
            request,
            sampling_params,
            lambda params: client.original_generate(prompt, params, request_id, **kwargs),
        )

    engine.generate = generate  # type: ignore[method-assign]
