"""Carries the report of a chat completion over to the `/v1/messages` response that vLLM converts it to."""

import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, cast

from vllm.entrypoints.anthropic.protocol import AnthropicMessagesResponse

from groundsteer.api.steering_report import SteeringReport, is_answer_edited
from groundsteer.vllm_adapter.frontend.chat_reports import ChatStream

type MessageStream = AsyncGenerator[str, None]

# The event that has the stop reason and the usage. It follows the choice's last chunk.
_FINAL_EVENT_PREFIX = "event: message_delta\ndata: "


class SteeredMessagesResponse(AnthropicMessagesResponse):
    # Not a SteeringReport, because the route would then omit the keys whose value is None.
    steering: dict[str, Any]


def _merge_reports(reports: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the last chunk's report, with the trace and the claims of all chunks."""
    merged = dict(reports[-1])
    if not is_answer_edited(cast(SteeringReport, merged)):
        for key in ("trace", "claims"):
            if any(key in report for report in reports):
                merged[key] = [entry for report in reports for entry in report.get(key, ())]
    return merged


async def add_stream_report(
    chunks: ChatStream, convert_chunks: Callable[[ChatStream], MessageStream]
) -> MessageStream:
    """Yield the events of `convert_chunks(chunks)`, with the whole report in `message_delta`."""
    reports: list[dict[str, Any]] = []

    async def collect_reports() -> ChatStream:
        async for chunk in chunks:
            for choice in getattr(chunk, "choices", ()):
                if report := choice.model_extra.get("steering"):
                    reports.append(report)
            yield chunk

    async with aclosing(chunks), aclosing(convert_chunks(collect_reports())) as events:
        async for event in events:
            if reports and event.startswith(_FINAL_EVENT_PREFIX):
                data = json.loads(event.removeprefix(_FINAL_EVENT_PREFIX))
                event = f"{_FINAL_EVENT_PREFIX}{json.dumps(data | {'steering': _merge_reports(reports)})}\n\n"
            yield event
