"""Adds reports to chat completions, and replaces the answers that `abstain` edits."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field

from vllm.entrypoints.generate.base.protocol import DeltaMessage, DeltaToolCall
from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionResponseChoice,
    ChatCompletionResponseStreamChoice,
    ChatCompletionStreamResponse,
)
from vllm.entrypoints.serve.engine.protocol import ErrorResponse

from groundsteer.api.steering_report import SteeringReport, is_answer_replaced
from groundsteer.verification.answer import Answer, ToolCall
from groundsteer.vllm_adapter.frontend.report_builder import ReportBuilder, attach_report

type ChatStream = AsyncGenerator[ChatCompletionStreamResponse | ErrorResponse, None]


def _clear_token_fields(
    choice: ChatCompletionResponseChoice | ChatCompletionResponseStreamChoice, report: SteeringReport
) -> None:
    """Drop the fields that describe the generated tokens, which are no longer those of the answer."""
    choice.logprobs = choice.token_ids = None
    if is_answer_replaced(report):
        choice.finish_reason, choice.stop_reason = "stop", None


async def add_choice_report(choice: ChatCompletionResponseChoice, builder: ReportBuilder) -> None:
    """Attach the report of a choice that is not streamed, and apply `abstain` to its message."""
    message = choice.message
    functions = [call.function for call in message.tool_calls or ()]
    answer = Answer(message.content or "", tuple(ToolCall(call.name, call.arguments) for call in functions))
    report, edited = await builder.finish_choice(choice.index, message.content, answer)
    attach_report(choice, report)
    if edited != answer:
        message.content = edited.content or message.content
        for function, call in zip(functions, edited.tool_calls):
            function.arguments = call.arguments
        _clear_token_fields(choice, report)


@dataclass
class _StreamedChoice:
    """The answer that a choice's deltas add up to."""

    content_parts: list[str] = field(default_factory=list)
    # By the tool call's index: its first delta, which has its id and name, and the parts of its arguments.
    tool_calls: dict[int, tuple[DeltaToolCall, list[str]]] = field(default_factory=dict)
    # The chunks that wait for `abstain`.
    withheld_chunks: list[ChatCompletionStreamResponse] = field(default_factory=list)

    def add_delta(self, delta: DeltaMessage) -> None:
        if delta.content:
            self.content_parts.append(delta.content)
        for call in delta.tool_calls or ():
            if call.function:
                self.tool_calls.setdefault(call.index, (call, []))[1].append(call.function.arguments or "")

    def build_answer(self) -> Answer:
        tool_calls = (
            ToolCall((call.function and call.function.name) or "", "".join(parts))
            for call, parts in self.tool_calls.values()
        )
        return Answer("".join(self.content_parts), tuple(tool_calls))

    def build_edited_deltas(self, edited: Answer) -> Iterator[DeltaMessage]:
        """Yield the deltas that replace the withheld chunks."""
        if reasoning := "".join(chunk.choices[0].delta.reasoning or "" for chunk in self.withheld_chunks):
            yield DeltaMessage(reasoning=reasoning)
        if edited.content:
            yield DeltaMessage(content=edited.content)
        for (call, _), edited_call in zip(self.tool_calls.values(), edited.tool_calls):
            assert call.function
            call.function.arguments = edited_call.arguments
            yield DeltaMessage(tool_calls=[call])


def _release_chunks(
    streamed: _StreamedChoice, edited: Answer, report: SteeringReport
) -> Iterator[ChatCompletionStreamResponse]:
    """Yield the withheld chunks as they were, or those of the `edited` answer if it differs."""
    if edited == streamed.build_answer():
        yield from streamed.withheld_chunks
        return
    last_chunk = streamed.withheld_chunks[-1]
    last_choice = last_chunk.choices[0]
    for delta in streamed.build_edited_deltas(edited):
        choice = ChatCompletionResponseStreamChoice(
            index=last_choice.index, delta=delta, logprobs=None, finish_reason=None
        )
        yield last_chunk.model_copy(update={"choices": [choice]})
    last_choice.delta = DeltaMessage()
    _clear_token_fields(last_choice, report)
    yield last_chunk


async def add_stream_reports(chunks: ChatStream, builder: ReportBuilder) -> ChatStream:
    """Attach reports to `chunks`. With `abstain`, an answer is withheld until it is complete and scored."""
    is_incremental, is_scored, may_edit = builder.is_incremental, builder.is_scored, builder.may_edit
    streamed_choices = defaultdict[int, _StreamedChoice](_StreamedChoice)
    async with aclosing(chunks):
        async for chunk in chunks:
            # A chunk has at most one choice. The first has the role and no token.
            if isinstance(chunk, ErrorResponse) or not chunk.choices or chunk.choices[0].delta.role:
                yield chunk
                continue
            choice = chunk.choices[0]
            streamed, delta = streamed_choices[choice.index], choice.delta
            if is_scored:
                streamed.add_delta(delta)
            if choice.finish_reason:
                report, edited = await builder.finish_choice(
                    choice.index, delta.content, streamed.build_answer()
                )
                attach_report(choice, report)
                streamed.withheld_chunks.append(chunk)
                for released_chunk in _release_chunks(streamed_choices.pop(choice.index), edited, report):
                    yield released_chunk
                continue
            if is_incremental:
                attach_report(choice, builder.build_chunk_report(choice.index, delta.content))
            if not may_edit:
                yield chunk
                continue
            # A chunk without reasoning may hold the logprobs or the trace of text that a parser buffers.
            streamed.withheld_chunks.append(chunk)
            if delta.reasoning and not (streamed.content_parts or streamed.tool_calls):
                while streamed.withheld_chunks:
                    yield streamed.withheld_chunks.pop(0)
