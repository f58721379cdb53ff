"""Fields, abstention and the verify route, through every route of the tiny model's server."""

import json

import pytest
import transformers

from tests.servers import build_user_messages, encode_data_url, map_concurrently
from tests.tiny import THUMBNAILS

VERIFY_ROUTE = "/v1/steering/verify"
MESSAGES = build_user_messages("List the objects.", THUMBNAILS[0])
REPLY = {"a/b": 'é"猫', "tags": ["dog", "cup"], "n": 7, "ok": True, "none": None}
# It allows only REPLY.
SCHEMA = {
    "type": "object",
    "properties": {
        "a/b": {"enum": [REPLY["a/b"]]},
        "tags": {"enum": [REPLY["tags"]]},
        "n": {"enum": [7]},
        "ok": {"enum": [True]},
        "none": {"type": "null"},
    },
    "required": list(REPLY),
    "additionalProperties": False,
}
LEAVES = [("/a~1b", 'é"猫'), ("/tags/0", "dog"), ("/tags/1", "cup"), ("/n", 7), ("/ok", True)]
LIST_SCHEMA = {"type": "array", "items": {"enum": ["dog", "cup"]}, "maxItems": 3}
REMOVE_ALL = {"abstain": {"threshold": 0.0}, "fields": True}


def build_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


def list_leaves(fields):
    return [(field["pointer"], field["value"]) for field in fields]


@pytest.fixture(scope="module")
def list_fields(tiny_model):
    """Request fields under which a list ends only at its `maxItems`."""
    vocabulary = transformers.AutoTokenizer.from_pretrained(tiny_model.model).get_vocab()
    return {"max_tokens": 80, "logit_bias": {id_: -100 for text, id_ in vocabulary.items() if "]" in text}}


@pytest.mark.parametrize("profile", ["middle", "ends"])
def test_every_leaf_is_scored_alike_in_streams_and_in_each_choice(server, profile):
    fields = {"steering": {"fields": True, "profile": profile}, "max_tokens": 120, **build_format(SCHEMA)}
    response = server.chat(MESSAGES, **fields)
    (choice,) = response["choices"]
    report = choice["steering"]
    assert list_leaves(report["fields"]) == LEAVES and "fields_skipped" not in report
    assert all(0 < field["p_error"] < 1 for field in report["fields"]) and not report["calibrated"]
    assert choice["logprobs"] is None and response["usage"]["completion_tokens"] == report["tokens"]
    choices = [chunk["choices"][0] for chunk in server.stream(MESSAGES, n=2, temperature=0.01, **fields)]
    streamed = [choice["steering"]["fields"] for choice in choices if choice["finish_reason"]]
    assert list(map(list_leaves, streamed)) == [LEAVES] * 2


def test_a_reply_that_is_cut_short_or_has_no_image_or_no_json_says_so(server):
    fields = {"steering": {"fields": True}, **build_format(SCHEMA)}
    token_count = server.get_choice(MESSAGES, max_tokens=120, **fields)["steering"]["tokens"]
    report = server.get_choice(MESSAGES, max_tokens=token_count - 2, **fields)["steering"]
    assert (list_leaves(report["fields"]), report["fields_skipped"]) == (LEAVES, "incomplete")
    report = server.get_choice(build_user_messages("Hello"), max_tokens=120, **fields)["steering"]
    assert [field["p_error"] for field in report["fields"]] == [None] * 5 and report[
        "fields_skipped"
    ] == "no_image"
    report = server.get_choice(MESSAGES, steering={"fields": True})["steering"]
    assert (report["fields"], report["fields_skipped"]) == ([], "no_json")


def test_abstain_keeps_what_the_schema_requires_and_changes_nothing_else(server):
    fields = {"max_tokens": 120, **build_format(SCHEMA)}
    choice = server.get_choice(MESSAGES, steering=REMOVE_ALL, **fields)
    plain = server.get_choice(MESSAGES, steering=False, **fields)
    assert (choice["message"], choice["token_ids"]) == (plain["message"], plain["token_ids"])
    assert list(choice["steering"]["methods"]) == ["abstain"]
    assert list_leaves(choice["steering"]["methods"]["abstain"]["kept"]) == LEAVES


def test_abstain_removes_values_from_the_content_the_stream_and_the_logprobs(server, list_fields):
    fields = (
        list_fields | build_format(LIST_SCHEMA) | {"steering": REMOVE_ALL | {"trace": True}, "logprobs": True}
    )
    count_before = server.get_metric("groundsteer_abstentions_total", outcome="removed")
    choice = server.get_choice(MESSAGES, **fields)
    removed = choice["steering"]["methods"]["abstain"]["removed"]
    assert removed and choice["message"]["content"] == "[]" and choice["steering"]["fields"] == []
    assert choice["logprobs"] is choice["token_ids"] is None
    assert server.get_metric("groundsteer_abstentions_total", outcome="removed") == count_before + len(
        removed
    )
    *choices, last_choice = (chunk["choices"][0] for chunk in server.stream(MESSAGES, **fields))
    assert "".join(choice["delta"].get("content", "") for choice in choices) == "[]"
    assert list_leaves(last_choice.pop("steering")["methods"]["abstain"]["removed"]) == list_leaves(removed)
    assert not any(name in json.dumps([choices, last_choice]) for name in ("dog", "cup"))


def test_abstain_edits_a_tool_call_under_the_tools_schema(server, list_fields):
    parameters = {
        "type": "object",
        "properties": {"a": {"enum": ["dog"]}, "b": {"enum": ["cup"]}},
        "required": ["a", "b"],
    }
    function = {"name": "tag", "parameters": parameters | {"additionalProperties": False}}
    fields = {"tools": [{"type": "function", "function": function}], "max_tokens": 80, "steering": REMOVE_ALL}
    fields["tool_choice"] = {"type": "function", "function": {"name": "tag"}}
    report = server.get_choice(MESSAGES, **fields)["steering"]
    assert [(field["tool_call"], field["pointer"]) for field in report["methods"]["abstain"]["kept"]] == [
        (0, "/a"),
        (0, "/b"),
    ]

    function["parameters"]["properties"]["b"] = {"type": "array", "items": {"enum": ["cup"]}, "maxItems": 2}
    fields |= list_fields
    (call,) = server.get_choice(MESSAGES, **fields)["message"]["tool_calls"]
    deltas = [chunk["choices"][0]["delta"] for chunk in server.stream(MESSAGES, **fields)]
    (streamed_call,) = (call for delta in deltas for call in delta.get("tool_calls", ()))
    assert json.loads(call["function"]["arguments"]) == {"a": "dog", "b": []}
    assert streamed_call["function"] == call["function"] and streamed_call["id"]


def test_a_tool_call_that_the_model_chooses_is_scored_and_edited(server):
    parameters = {"type": "object", "properties": {"a": {"type": "string"}, "b": {}}, "required": ["a"]}
    fields = {"tools": [{"type": "function", "function": {"name": "tag", "parameters": parameters}}]}
    # The grammar only makes the tiny model write the call, which the server's parser then extracts.
    fields |= {"tool_choice": "auto", "structured_outputs": {"choice": ["[tag(a='dog', b='cup')]"]}}
    fields |= {"max_tokens": 40, "steering": REMOVE_ALL}
    choice = server.get_choice(MESSAGES, **fields)
    (call,) = choice["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"a": "dog", "b": None}
    assert list_leaves(choice["steering"]["methods"]["abstain"]["removed"]) == [("/b", "cup")]
    deltas = [chunk["choices"][0]["delta"] for chunk in server.stream(MESSAGES, **fields)]
    (streamed_call,) = (call for delta in deltas for call in delta.get("tool_calls", ()))
    assert streamed_call["function"] == call["function"]


def test_abstain_applies_to_responses_and_batches(server, list_fields):
    url, schema = encode_data_url(THUMBNAILS[0]), LIST_SCHEMA
    body = {"model": server.model, "steering": REMOVE_ALL, "temperature": 0}
    content = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "List the objects."}]
    responses_body = body | {
        "input": [{"role": "user", "content": content}],
        "text": {"format": {"type": "json_schema", "name": "reply", "schema": schema}},
        "max_output_tokens": 60,
        "logit_bias": list_fields["logit_bias"],
    }
    response = server.http.post("/v1/responses", json=responses_body).json()
    assert (
        response["output"][0]["content"][0]["text"] == "[]"
        and response["steering"]["methods"]["abstain"]["removed"]
    )
    lines = server.http.post("/v1/responses", json=responses_body | {"stream": True}).text.splitlines()
    *events, last_event = (json.loads(line[6:]) for line in lines if line.startswith("data: {"))
    assert "".join(event.get("delta", "") for event in events) == "[]"
    assert not any(name in json.dumps(events[2:]) for name in ("dog", "cup"))
    assert [event["sequence_number"] for event in [*events, last_event]] == list(range(len(events) + 1))

    batch_body = body | list_fields | build_format(schema) | {"messages": [MESSAGES] * 2}
    choices = server.http.post("/v1/chat/completions/batch", json=batch_body).json()["choices"]
    assert [(choice["message"]["content"], choice["steering"]["fields"]) for choice in choices] == [
        ("[]", [])
    ] * 2


def test_queries_are_bounded_and_absent_from_usage_and_gate_metrics(server):
    names = "groundsteer_verification_queries_total", "groundsteer_tokens_total", "groundsteer_requests_total"
    before = list(map(server.get_metric, names))
    messages = [
        *MESSAGES,
        {"role": "assistant", "content": json.dumps(list(range(100)), separators=(",", ":"))},
    ]
    response = server.chat(messages, route=VERIFY_ROUTE, steering={"verify": True})
    assert [field["value"] for field in response["fields"] if field["p_error"]] == list(range(100))
    assert response["usage"]["completion_tokens"] == 0
    assert [server.get_metric(name) - count for name, count in zip(names, before)] == [64, 0, 1]


def test_verify_reads_every_token_under_chunked_prefill_and_prefix_caching(small_cache_server):
    def check_reply(image):
        messages = build_user_messages("Hi", image)
        steering = {"claims": True, "verify": False}
        messages.append({"role": "assistant", "content": "A dog lies on a bench near a tree and a car. " * 3})
        # The second request finds the reply in the prefix cache.
        first, second = (
            small_cache_server.chat(messages, route=VERIFY_ROUTE, steering=steering) for _ in range(2)
        )
        assert second["claims"] == [pytest.approx(claim, abs=1e-3) for claim in first["claims"]]
        assert first["tokens"] and first.get("claims_skipped") is None
        return len(first["claims"])

    assert sum(map_concurrently(check_reply, THUMBNAILS))


@pytest.mark.parametrize(
    ("messages", "steering", "parameter"),
    [
        ([*MESSAGES, *MESSAGES], True, "messages"),
        ([*build_user_messages("Hello"), {"role": "assistant", "content": "A dog."}], True, "messages"),
        ([*MESSAGES, {"role": "assistant", "tool_calls": [1]}], True, "messages"),
        ([*MESSAGES, {"role": "assistant", "content": "A dog."}], {"abstain": {}}, "steering"),
        ([*MESSAGES, {"role": "assistant", "content": "A dog."}], {"profile": "other"}, "steering.profile"),
    ],
)
def test_verify_rejects_what_it_cannot_score(server, messages, steering, parameter):
    response = server.post(messages, route=VERIFY_ROUTE, steering=steering)
    assert (response.status_code, response.json()["error"]["param"]) == (400, parameter)


def test_verify_needs_the_key_and_scores_tool_calls(server):
    call = {"id": "1", "type": "function", "function": {"name": "tag", "arguments": '{"name": "dog"}'}}
    body = server.build_body([*MESSAGES, {"role": "assistant", "content": None, "tool_calls": [call]}])
    assert server.http.post(VERIFY_ROUTE, json=body, headers={"Authorization": "Bearer x"}).status_code == 401
    (field,) = server.http.post(VERIFY_ROUTE, json=body).json()["fields"]
    assert (field["tool_call"], field["pointer"]) == (0, "/name") and 0 < field["p_error"] < 1
