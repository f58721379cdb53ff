"""Removes two costs from each streamed token, which offsets the cost of returning its gate values.

A small model on a GPU can stream 14,000 tokens a second, which leaves one API process 70 µs for each.
"""

from dataclasses import fields
from operator import attrgetter

from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionResponseStreamChoice,
    ChatCompletionStreamResponse,
)
from vllm.v1.metrics.stats import RequestStateStats


def patch_stream_serialization() -> None:
    """Remove the validator that logs a client's unknown fields from models that only the server builds.

    It takes 4 of the 13 µs in which a chunk is built and serialized. pydantic has no public API for this.
    """
    for model in (DeltaMessage, ChatCompletionResponseStreamChoice, ChatCompletionStreamResponse):
        del model.__pydantic_decorators__.model_validators["__log_extra_fields__"]
        model.model_rebuild(force=True)


def patch_stats_copy() -> None:
    """Copy each output's statistics field by field: 0.6 µs, against 2.4 µs through `__reduce_ex__`."""
    get_values = attrgetter(*(field.name for field in fields(RequestStateStats)))
    RequestStateStats.__copy__ = lambda stats: RequestStateStats(*get_values(stats))  # type: ignore[attr-defined]
