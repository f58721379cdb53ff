"""Adds the report to a response of `/v1/responses`, and replaces an answer that `abstain` edits."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from vllm.entrypoints.openai.responses.protocol import ResponsesResponse, StreamingResponsesResponse

from groundsteer.api.steering_report import is_answer_edited, is_answer_replaced
from groundsteer.verification.answer import Answer, ToolCall
from groundsteer.vllm_adapter.frontend.report_builder import ReportBuilder, attach_report

type EventStream = AsyncGenerator[StreamingResponsesResponse, None]

_DELTA_EVENTS = ("response.output_text.delta", "response.function_call_arguments.delta")


async def add_response_report(response: ResponsesResponse, builder: ReportBuilder) -> None:
    """Attach the report, and apply `abstain` to the output items."""
    messages = [item for item in response.output if item.type == "message"]
    parts = [part for message in messages for part in message.content if part.type == "output_text"]
    calls = [item for item in response.output if item.type == "function_call"]
    answer = Answer(
        "".join(part.text for part in parts), tuple(ToolCall(call.name, call.arguments) for call in calls)
    )
    # With built-in tools there are several engine requests, and the last produces the answer.
    report, edited = await builder.finish_choice(len(builder.prompts) - 1, answer.content, answer)
    attach_report(response, report)
    if edited == answer:
        return
    response.output_messages = None
    for index, part in enumerate(parts):
        part.text, part.logprobs = "" if index else edited.content, None
    for call, edited_call in zip(calls, edited.tool_calls):
        call.arguments = edited_call.arguments
    if is_answer_replaced(report):
        response.status, response.incomplete_details = "completed", None
        for message in messages:
            message.status = "completed"


def _rewrite_events(events: list[Any], response: ResponsesResponse) -> Iterator[Any]:
    """Yield `events` with the edited items of `response`, each in a single delta."""
    rewritten_indices = set()
    for event in events:
        index = getattr(event, "output_index", None)
        item = response.output[index] if index is not None and index < len(response.output) else None
        if item is not None and (item.type == "message" or item.type == "function_call"):
            text = item.arguments if item.type == "function_call" else getattr(item.content[0], "text", "")
            if event.type in _DELTA_EVENTS:
                if index in rewritten_indices:
                    continue
                rewritten_indices.add(index)
                event.delta = text
            elif event.type == "response.output_text.done":
                event.text = text
            elif event.type == "response.function_call_arguments.done":
                event.arguments = text
            elif event.type == "response.content_part.done" and item.type == "message":
                event.part = item.content[0]
            elif event.type == "response.output_item.done":
                event.item = item
            if hasattr(event, "logprobs"):
                event.logprobs = []
        yield event


async def withhold_answer_events(events: EventStream) -> EventStream:
    """Withhold the events from the answer's first item on, until the last event shows any edit."""
    withheld_events: list[Any] = []
    async with aclosing(events):
        async for event in events:
            item_type = getattr(getattr(event, "item", None), "type", None)
            if withheld_events or item_type in ("message", "function_call"):
                withheld_events.append(event)
            else:
                yield event
    response = getattr(withheld_events[-1], "response", None) if withheld_events else None
    if not (isinstance(response, ResponsesResponse) and (report := getattr(response, "steering", None))):
        # Generation failed, so the answer was not scored.
        released_events = withheld_events[-1:]
    elif is_answer_edited(report):
        released_events = list(_rewrite_events(withheld_events, response))
    else:
        released_events = withheld_events
    first_number = withheld_events[0].sequence_number if withheld_events else 0
    for number, event in enumerate(released_events, first_number):
        event.sequence_number = number
        yield event
