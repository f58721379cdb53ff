"""The `steering` request field and response object, tested against a running server."""

import json

import openai
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings

from groundsteer.api.openapi import build_examples
from groundsteer.api.resolver import STEERED_ROUTES
from groundsteer.steering.plan import parse_steering
from groundsteer.steering.registry import ProfileRegistry
from tests.servers import assert_json_close, build_user_messages, encode_data_url, map_concurrently
from tests.tiny import ALL_METHODS, THUMBNAILS

IMAGE_MESSAGES = build_user_messages("What is this?", THUMBNAILS[0])
STRONG_STEERING = {"revis": {"alpha": 10, "threshold": -1}}


def test_the_openai_client_gets_a_report_and_metrics_show_the_rate(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key)
    response = client.chat.completions.create(
        model=server.model, messages=IMAGE_MESSAGES, max_tokens=6, extra_body={"steering": STRONG_STEERING}
    )
    assert response.choices[0].steering == {
        "profile": "middle",
        "tokens": 6,
        "methods": {"revis": {"active_tokens": 6}},
    }
    assert response.usage.completion_tokens == 6
    labels = {"profile": "middle", "method": "revis", "settings": "custom"}
    tokens = server.get_metric("groundsteer_tokens_total", **labels)
    assert 6 <= server.get_metric("groundsteer_gate_active_tokens_total", **labels) <= tokens
    assert server.get_metric("groundsteer_risk_count", **labels) == tokens
    assert server.get_metric("groundsteer_expected_activation_rate", profile="middle", method="mgap") == 0.9


@pytest.mark.parametrize(
    "fields",
    [{}, {"steering": True}, {"steering": None}, {"steering": {}}, {"steering": {"profile": "default"}}],
)
def test_the_recommendation_applies_by_default_only_with_an_image(server, fields):
    initial_count = server.get_metric("groundsteer_tokens_total", settings="default")
    assert server.get_choice(IMAGE_MESSAGES, **fields)["steering"]["methods"].keys() == {"guard"}
    assert server.get_metric("groundsteer_tokens_total", settings="default") == initial_count + 8
    assert "steering" not in server.get_choice(build_user_messages("No photo"), **fields)


def test_false_or_an_empty_recommendation_disables_steering(server):
    initial_count = server.get_metric("groundsteer_requests_total", steered="false")
    unsteered, unrecommended = (
        server.get_choice(IMAGE_MESSAGES, steering=steering) for steering in (False, {"profile": "ends"})
    )
    assert "steering" not in unsteered and "steering" not in unrecommended
    assert (
        unsteered["token_ids"] == unrecommended["token_ids"] != server.get_choice(IMAGE_MESSAGES)["token_ids"]
    )
    assert server.get_metric("groundsteer_requests_total", steered="false") == initial_count + 2


def test_a_quantile_is_read_from_the_profile(server):
    trace = server.get_choice(
        IMAGE_MESSAGES, steering={"revis": {"quantile": 0.25}, "trace": True}, max_tokens=40
    )["steering"]["trace"]
    assert [entry["revis"]["active"] for entry in trace] == [entry["revis"]["risk"] > -0.1 for entry in trace]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("steering", "field"),
    [
        ("yes", "steering"),
        (0, "steering"),
        ({"magp": {}}, "steering.magp"),
        ({"profile": "nope"}, "steering.profile"),
        ({"vector": {}}, "steering.vector"),
        ({"trace": 1}, "steering.trace"),
        ({"mgap": True}, "steering.mgap"),
        ({"mgap": {"alpha": 10.1}}, "steering.mgap.alpha"),
        ({"mgap": {"alpha": float("nan")}}, "steering.mgap.alpha"),
        ({"mgap": {"lambda": -1}}, "steering.mgap.lambda"),
        ({"mgap": {"lambda": 10**400}}, "steering.mgap.lambda"),
        ({"mgap": {"lambda_": 1}}, "steering.mgap.lambda_"),
        ({"mgap": {"rank": 0}}, "steering.mgap.rank"),
        ({"mgap": {"rank": 21}}, "steering.mgap.rank"),
        ({"revis": {"alpha": "1"}}, "steering.revis.alpha"),
        ({"revis": {"quantile": 1.1}}, "steering.revis.quantile"),
        ({"guard": {"threshold": -1.5}}, "steering.guard.threshold"),
        ({"guard": {"threshold": 0, "quantile": 0.5}}, "steering.guard"),
    ],
)
def test_an_invalid_setting_returns_400_with_the_field_name(server, steering, field, stream):
    body = json.dumps(server.build_body(IMAGE_MESSAGES, steering=steering, stream=stream))
    response = server.http.post(
        "/v1/chat/completions", content=body, headers={"Content-Type": "application/json"}
    )
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
    assert field in response.json()["error"]["message"]


@pytest.mark.parametrize("n", [1, 3])
def test_a_stream_carries_each_trace_with_its_tokens_and_ends_with_the_counts(server, n):
    fields = {
        "steering": ALL_METHODS | {"trace": True},
        "n": n,
        "seed": 1,
        "temperature": 0.8,
        "max_tokens": 12,
        "return_token_ids": True,
    }
    chunks = [
        choice
        for chunk in server.stream(IMAGE_MESSAGES, stream_options={"include_usage": True}, **fields)
        for choice in chunk["choices"]
    ]
    for unstreamed_choice in server.chat(IMAGE_MESSAGES, **fields)["choices"]:
        choice_chunks = [chunk for chunk in chunks if chunk["index"] == unstreamed_choice["index"]][1:]
        assert all(len(chunk["steering"]["trace"]) == len(chunk["token_ids"]) for chunk in choice_chunks)
        assert [entry["token"] for chunk in choice_chunks for entry in chunk["steering"]["trace"]] == [
            entry["token"] for entry in unstreamed_choice["steering"]["trace"]
        ]
        assert choice_chunks[-1]["steering"]["tokens"] == 12
        assert (
            choice_chunks[-1]["steering"]["methods"]["guard"]
            == unstreamed_choice["steering"]["methods"]["guard"]
        )


def test_without_trace_only_the_last_chunk_reports(server):
    *earlier_choices, last_choice = (
        chunk["choices"][0] for chunk in server.stream(IMAGE_MESSAGES, steering=STRONG_STEERING)
    )
    assert not any("steering" in choice for choice in earlier_choices)
    assert last_choice["steering"] == {
        "profile": "middle",
        "tokens": 8,
        "methods": {"revis": {"active_tokens": 8}},
    }


@pytest.mark.parametrize("trace", [False, True])
def test_streamed_completions_end_with_each_choices_report(server, trace):
    fields = {"prompt": ["Hello", "there"], "max_tokens": 6, "ignore_eos": True, "stream": True}
    response = server.http.post(
        "/v1/completions", json=fields | {"steering": STRONG_STEERING | {"trace": trace}}
    )
    events = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
    choices = [choice for event in events for choice in event["choices"]]
    assert [choice["steering"]["tokens"] for choice in choices if choice["finish_reason"]] == [6, 6]
    assert sum(len(choice.get("steering", {}).get("trace", ())) for choice in choices) == 12 * trace


def test_reported_tokens_match_usage_after_a_stop_string(server):
    steering = ALL_METHODS | {"trace": True}
    stop = server.get_choice(IMAGE_MESSAGES, steering=steering)["steering"]["trace"][4]["token"]
    response = server.chat(IMAGE_MESSAGES, steering=steering, stop=[stop], max_tokens=50)
    report = response["choices"][0]["steering"]
    assert report["tokens"] == len(report["trace"]) == response["usage"]["completion_tokens"] <= 5


def test_json_schema_and_tools_work_while_steered(server):
    schema = {
        "type": "object",
        "properties": {"pet": {"enum": ["cat", "dog"]}},
        "required": ["pet"],
        "additionalProperties": False,
    }
    response_format = {"type": "json_schema", "json_schema": {"name": "pet", "schema": schema}}
    json_choice = server.get_choice(
        IMAGE_MESSAGES, steering=ALL_METHODS, response_format=response_format, max_tokens=60
    )
    assert json.loads(json_choice["message"]["content"])["pet"] in ("cat", "dog")
    tool = {"type": "function", "function": {"name": "adopt", "parameters": schema}}
    tool_call_choice = server.get_choice(
        IMAGE_MESSAGES,
        steering=ALL_METHODS,
        tools=[tool],
        tool_choice={"type": "function", "function": {"name": "adopt"}},
        max_tokens=90,
    )
    assert json.loads(tool_call_choice["message"]["tool_calls"][0]["function"]["arguments"])["pet"] in (
        "cat",
        "dog",
    )
    assert json_choice["steering"]["tokens"] and tool_call_choice["steering"]["tokens"]


ROUTE_CASES = {
    "/v1/completions": ({"prompt": ["Hello", "there"], "max_tokens": 6}, "choices"),
    "/v1/responses": ({"input": "Hello", "max_output_tokens": 16}, "output"),
    "/v1/messages": ({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 6}, "content"),
    "/v1/chat/completions/batch": (
        {"messages": [build_user_messages("Hello"), build_user_messages("there")], "max_tokens": 6},
        "choices",
    ),
    "/invocations": ({"messages": build_user_messages("Hello"), "max_tokens": 6}, "choices"),
}


@pytest.mark.parametrize("route", ROUTE_CASES)
def test_every_generation_route_applies_steering(server, route):
    def post_with_steering(steering):
        return server.http.post(
            route,
            json=ROUTE_CASES[route][0] | {"model": server.model, "temperature": 0, "steering": steering},
        )

    def generate_text(steering):
        part = post_with_steering(steering).json()[ROUTE_CASES[route][1]][0]
        return part.get("text") or part.get("message") or part["content"]

    initial_count = server.get_metric("groundsteer_gate_active_tokens_total")
    assert generate_text(False) == generate_text(False) != generate_text(STRONG_STEERING)
    assert server.get_metric("groundsteer_gate_active_tokens_total") >= initial_count + 6
    assert post_with_steering({"revis": {"alpha": 11}}).status_code == 400


@pytest.mark.parametrize(
    "steering", [False, STRONG_STEERING | {"claims": True, "trace": True}, {"claims": True, "verify": True}]
)
@pytest.mark.parametrize("has_image", [True, False])
def test_messages_returns_the_report_of_the_chat_route(server, steering, has_image):
    data = encode_data_url(THUMBNAILS[0]).partition(",")[2]
    image_part = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    content = [*[image_part] * has_image, {"type": "text", "text": "What is this?"}]
    body = server.build_body([{"role": "user", "content": content}], steering=steering)
    chat_messages = build_user_messages("What is this?", *THUMBNAILS[:has_image])
    expected = server.chat(chat_messages, steering=steering)["choices"][0].get("steering")
    assert (expected is None) == (steering is False)

    assert_json_close(server.http.post("/v1/messages", json=body).json().get("steering"), expected)
    lines = server.http.post("/v1/messages", json=body | {"stream": True}).text.splitlines()
    *events, final_event, stop_event = (json.loads(line[6:]) for line in lines if line.startswith("data: "))
    assert (final_event["type"], stop_event["type"]) == ("message_delta", "message_stop")
    assert_json_close(final_event.get("steering"), expected)
    assert not any("steering" in event for event in events)


def test_every_other_route_rejects_steering(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    other_paths = [
        path
        for path, operations in paths.items()
        if "post" in operations and path not in {*ROUTE_CASES, "/v1/chat/completions", "/ping"}
    ]
    assert "/tokenize" in other_paths
    for path in other_paths:
        response = server.post(IMAGE_MESSAGES, path, steering=STRONG_STEERING)
        assert (path, response.status_code, response.json()["error"]["param"]) == (path, 400, "steering")


@pytest.mark.parametrize(
    "fields",
    [
        {"steering": STRONG_STEERING, "use_beam_search": True, "n": 2},
        {"vllm_xargs": {"groundsteer": "anything"}},
        {"vllm_xargs": {"steering": "anything"}},
        {"extra_body": {"steering": STRONG_STEERING}},
    ],
)
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions", "/invocations"])
def test_fields_that_would_bypass_steering_are_rejected(server, fields, route):
    assert server.post(IMAGE_MESSAGES, route, prompt="Hello", **fields).status_code == 400


def test_profiles_are_listed(server):
    first, second = server.http.get("/v1/steering/profiles").json()["data"]
    assert (first["id"], first["default"], first["recommendation"]) == ("middle", True, {"guard": {}})
    assert second["methods"]["vector"].items() >= {"defaults": {"alpha": 1.0}, "layers": [0, 2]}.items()
    assert (first["claims"], second["claims"]) == (True, False)
    assert second["methods"]["mgap"]["stored_rank"] == 20


def test_the_openapi_schema_includes_steering(server):
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    assert "steering" in schemas["ChatCompletionRequest"]["properties"]
    assert "steering" in schemas["ChatCompletionResponseChoice"]["properties"]
    assert "lambda" in schemas["MgapSettings"]["properties"]


def test_every_example_in_the_docs_is_accepted(server):
    document = server.http.get("/openapi.json").json()
    assert document["components"]["securitySchemes"]["api_key"]["scheme"] == "bearer"
    for route in STEERED_ROUTES - {"/invocations"}:
        reference = document["paths"][route]["post"]["requestBody"]["content"]["application/json"]["schema"]
        example = document["components"]["schemas"][reference["$ref"].rpartition("/")[2]]["example"]
        response = server.http.post(route, json=example)
        assert response.status_code == 200, (route, response.text)


@pytest.mark.parametrize("path", ["/playground/", "/playground/index.html"])
def test_other_playground_paths_redirect_to_the_page(server, path):
    response = server.http.get(path, follow_redirects=True)
    assert (response.status_code, response.url.path) == (200, "/playground")


def test_the_openapi_example_uses_only_supported_features():
    example = build_examples("m", is_multimodal=False)["ChatCompletionRequest"]
    assert ProfileRegistry({}).build_plan(parse_steering(example["steering"]), has_image=False)
    assert [part["type"] for part in example["messages"][0]["content"]] == ["text"]


def test_extreme_settings_give_finite_numbers(server):
    def post_scaled(sign):
        steering = {"mgap": {"alpha": 10 * sign, "lambda": 1e308, "rank": 20}, "trace": True}
        steering |= {method: {"alpha": 10 * sign, "threshold": -1} for method in ("revis", "guard")}
        return server.post(IMAGE_MESSAGES, steering=steering, logprobs=True, max_tokens=60, ignore_eos=True)

    for response in map_concurrently(post_scaled, (1, -1, 5e-324)):
        choice = response.json()["choices"][0]
        assert all(
            -1 <= entry["guard"]["risk"] <= 1 and abs(entry["mgap"]["beta"]) <= 10
            for entry in choice["steering"]["trace"]
        )
        assert all(-100 < entry["logprob"] <= 0 for entry in choice["logprobs"]["content"])


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
def test_fuzzed_steering_causes_no_server_error_or_schema_violation(server, mode):
    document = server.http.get("/openapi.json").json()
    # Only `steering` is fuzzed, because vLLM's other fields could generate image URLs to fetch.
    field = document["components"]["schemas"]["ChatCompletionRequest"]["properties"]["steering"]
    chat_operation = document["paths"]["/v1/chat/completions"]["post"]
    chat_operation["requestBody"]["content"]["application/json"]["schema"] = {
        "type": "object",
        "properties": {"steering": field},
        "required": ["steering"],
        "additionalProperties": False,
    }
    schema = schemathesis.openapi.from_dict(document)
    checks = [schemathesis.checks.not_a_server_error, schemathesis.checks.response_schema_conformance]
    call_options = {
        "base_url": server.url,
        "headers": {"Authorization": f"Bearer {server.key}"},
        "checks": checks,
    }
    schema["/v1/steering/profiles"]["GET"].Case().call_and_validate(**call_options)
    statuses = []

    @settings(
        max_examples=100,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(schema["/v1/chat/completions"]["POST"].as_strategy(generation_mode=mode))
    def post_fuzzed_case(case):
        if isinstance(case.body, dict) and "steering" in case.body:
            case.body = server.build_body(
                build_user_messages("Hi", encode_data_url(THUMBNAILS[0])),
                steering=case.body["steering"],
                max_tokens=2,
            )
            statuses.append(case.call_and_validate(**call_options).status_code)

    post_fuzzed_case()
    assert set(statuses) <= {200, 400} and len(statuses) > 10
