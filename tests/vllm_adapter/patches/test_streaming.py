"""The streaming patches skip vLLM's slow paths without changing the results."""

import copy
from dataclasses import fields
from unittest.mock import Mock

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.serve.engine import protocol

from groundsteer.vllm_adapter.patches import streaming


def serialize_chunk():
    delta = streaming.DeltaMessage(content='a "b"\n', unknown=1)
    choice = streaming.ChatCompletionResponseStreamChoice(
        index=1, delta=delta, finish_reason="stop", unknown=1
    )
    choice.model_extra["steering"] = {"tokens": 1}
    chunk = streaming.ChatCompletionStreamResponse(id="x", created=1, model="m", choices=[choice], unknown=1)
    return chunk.model_dump_json(exclude_unset=True)


def test_chunks_skip_the_extra_field_validator_and_requests_do_not(monkeypatch):
    monkeypatch.setattr(protocol, "logger", logger := Mock())
    expected = serialize_chunk()
    assert logger.debug.call_count >= 3
    logger.reset_mock()

    streaming.patch_stream_serialization()
    assert serialize_chunk() == expected
    logger.debug.assert_not_called()
    ChatCompletionRequest(messages=[], unknown=1)
    logger.debug.assert_called()


def test_stats_are_copied_without_the_pickle_protocol(monkeypatch):
    stats = streaming.RequestStateStats(*range(len(fields(streaming.RequestStateStats))))
    monkeypatch.setattr(streaming.RequestStateStats, "__reduce_ex__", Mock(side_effect=AssertionError))
    streaming.patch_stats_copy()
    assert copy.copy(stats) == stats and copy.copy(stats) is not stats
