"""Adds the steering report to the responses of vLLM's handlers. The subclasses add no instance state."""

import json
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from starlette.datastructures import State
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesResponse
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.batch_serving import OpenAIServingChatBatch
from vllm.entrypoints.openai.chat_completion.protocol import (
    BatchChatCompletionRequest,
    ChatCompletionRequest,
    ChatCompletionResponse,
)
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.completion.protocol import CompletionRequest, CompletionResponse
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest, ResponsesResponse
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.entrypoints.serve.engine.protocol import ErrorResponse

from groundsteer.verification.answer import Answer
from groundsteer.vllm_adapter.frontend.chat_reports import ChatStream, add_choice_report, add_stream_reports
from groundsteer.vllm_adapter.frontend.messages_reports import (
    MessageStream,
    SteeredMessagesResponse,
    add_stream_report,
)
from groundsteer.vllm_adapter.frontend.report_builder import ReportBuilder, attach_report
from groundsteer.vllm_adapter.frontend.request_context import current_context
from groundsteer.vllm_adapter.frontend.responses_reports import (
    EventStream,
    add_response_report,
    withhold_answer_events,
)

_SSE_PREFIX = "data: "


class SteeredChat(OpenAIServingChat):
    async def chat_completion_full_generator(
        self, request: ChatCompletionRequest, *args: Any, **kwargs: Any
    ) -> ChatCompletionResponse | ErrorResponse:
        response = await super().chat_completion_full_generator(request, *args, **kwargs)
        if builder := ReportBuilder(request.n, not request.include_reasoning):
            for choice in getattr(response, "choices", ()):
                await add_choice_report(choice, builder)
        return response

    def chat_completion_stream_generator_raw(
        self, request: ChatCompletionRequest, *args: Any, **kwargs: Any
    ) -> ChatStream:
        chunks = super().chat_completion_stream_generator_raw(request, *args, **kwargs)
        builder = ReportBuilder(request.n, not request.include_reasoning)
        return add_stream_reports(chunks, builder) if builder else chunks


class SteeredMessages(AnthropicServingMessages, SteeredChat):
    """vLLM converts the chat completion, with any edit by `abstain`, to Anthropic's format."""

    def messages_full_converter(self, generator: ChatCompletionResponse) -> AnthropicMessagesResponse:
        response = super().messages_full_converter(generator)
        report = getattr(generator.choices[0], "steering", None)
        return SteeredMessagesResponse(**dict(response), steering=report) if report else response

    def message_stream_converter(self, generator: ChatStream) -> MessageStream:  # type: ignore[override]
        return add_stream_report(generator, super().message_stream_converter)


class SteeredChatBatch(OpenAIServingChatBatch):
    async def chat_completion_full_generator_batch(  # type: ignore[override]
        self, request: BatchChatCompletionRequest, *args: Any, **kwargs: Any
    ) -> ChatCompletionResponse | ErrorResponse:
        response = await super().chat_completion_full_generator_batch(request, *args, **kwargs)
        if builder := ReportBuilder(1, not getattr(request, "include_reasoning", True)):
            for choice in getattr(response, "choices", ()):
                await add_choice_report(choice, builder)
        return response


class SteeredCompletion(OpenAIServingCompletion):
    """This route takes no image, so `abstain` never edits its text."""

    async def create_completion(
        self, request: CompletionRequest, *args: Any, **kwargs: Any
    ) -> AsyncGenerator[str, None] | CompletionResponse | ErrorResponse:
        response = await super().create_completion(request, *args, **kwargs)
        if isinstance(response, ErrorResponse) or not (builder := ReportBuilder(request.n)):
            return response
        if not isinstance(response, CompletionResponse):
            return _add_completion_reports(response, builder)
        for choice in response.choices:
            report, _ = await builder.finish_choice(choice.index, choice.text, Answer(choice.text))
            attach_report(choice, report)
        return response


async def _add_completion_reports(
    events: AsyncGenerator[str, None], builder: ReportBuilder
) -> AsyncGenerator[str, None]:
    """Parse the server-sent events again, because this handler has no hook before it serializes them."""
    texts = defaultdict[int, list[str]](list)
    reads_every_event = builder.is_incremental or builder.is_scored
    async with aclosing(events):
        async for event in events:
            # Generated text cannot match, because these quotes would be escaped inside a JSON string.
            has_report = reads_every_event or '"finish_reason":"' in event
            if not (has_report and event.startswith(_SSE_PREFIX + "{")):
                yield event
                continue
            chunk = json.loads(event.removeprefix(_SSE_PREFIX))
            for choice in chunk.get("choices", ()):
                index, text = choice["index"], choice["text"]
                texts[index].append(text)
                if choice.get("finish_reason"):
                    report, _ = await builder.finish_choice(index, text, Answer("".join(texts.pop(index))))
                else:
                    report = builder.build_chunk_report(index, text)
                choice |= {"steering": report} if report else {}
            yield f"{_SSE_PREFIX}{json.dumps(chunk)}\n\n"


class SteeredResponses(OpenAIServingResponses):
    async def responses_full_generator(
        self, request: ResponsesRequest, *args: Any, **kwargs: Any
    ) -> ResponsesResponse | ErrorResponse:
        """This also covers streaming, whose last event contains the full response."""
        response = await super().responses_full_generator(request, *args, **kwargs)
        builder = ReportBuilder(1, not request.include_reasoning)
        if builder and isinstance(response, ResponsesResponse):
            await add_response_report(response, builder)
        return response

    def responses_stream_generator(self, *args: Any, **kwargs: Any) -> EventStream:
        events = super().responses_stream_generator(*args, **kwargs)
        # No prompt has reached the engine yet, so this reads the request's settings.
        context = current_context.get()
        plan = context and context.steering.with_image
        return withhold_answer_events(events) if plan and plan.may_edit_answer else events


def patch_serving_handlers(state: State) -> None:
    """Change the class of each handler instance, because vLLM has no option to construct a subclass."""
    state.openai_serving_chat.__class__ = SteeredChat
    state.openai_serving_chat_batch.__class__ = SteeredChatBatch
    state.anthropic_serving_messages.__class__ = SteeredMessages
    state.openai_serving_completion.__class__ = SteeredCompletion
    state.openai_serving_responses.__class__ = SteeredResponses
