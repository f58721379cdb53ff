"""Request body limits: no body blocks the event loop, and one that can never be served returns 400."""

import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from groundsteer.steering.plan import SettingsError
from groundsteer.vllm_adapter.frontend import body_limits
from tests.servers import build_user_messages

CHAT_ROUTE = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Hi"}]
INPUT_FIELD_BY_ROUTE = {
    CHAT_ROUTE: "messages",
    f"{CHAT_ROUTE}/batch": "messages",
    "/v1/completions": "prompt",
    "/v1/responses": "input",
    "/v1/messages": "messages",
    "/v1/messages/count_tokens": "messages",
    "/tokenize": "messages",
    "/invocations": "messages",
    "/generative_scoring": "items",
}


def get_400_error(response):
    assert response.status_code == 400, response.text[:300]
    return response.json()["error"]


@pytest.mark.parametrize("route", INPUT_FIELD_BY_ROUTE)
def test_every_route_rejects_a_body_over_a_limit(server, route):
    for fields in (
        {INPUT_FIELD_BY_ROUTE[route]: [{"role": 1}] * 100_000},
        {INPUT_FIELD_BY_ROUTE[route]: [{"role": 1}] * 9000},
        {INPUT_FIELD_BY_ROUTE[route]: [{"role": "user", "content": [{}] * 9000}]},
        {"steering": dict.fromkeys(map(str, range(9000)), 1)},
        {"tools": [{}] * 2000},
        {"anything": [0] * 2_000_000},
        {"seed": 10**4000},
        {"model": " " * 300_000},
        {"bad_words": ["word " * 4000]},
        {"response_format": {"json_schema": {"schema": {"enum": [0] * 200_000}}}},
        {"messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": "[]," * 200_000}}]}]},
    ):
        assert "over the limit of" in get_400_error(server.http.post(route, json=fields))["message"]


def test_an_upload_with_too_many_values_is_rejected_before_it_ends(server):
    request_head = f"POST /tokenize HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {server.key}\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as upload:
        upload.sendall(f"{request_head}Content-Length: 8000000\r\n\r\n[".encode() + b"[]," * 140_000)
        assert upload.recv(4096).startswith(b"HTTP/1.1 400")


def test_a_utf16_body_is_rejected(server):
    body = json.dumps(server.build_body(MESSAGES)).encode("utf-16")
    assert "UTF-8" in get_400_error(server.http.post(CHAT_ROUTE, content=body))["message"]


def test_json_counts_are_independent_of_chunk_boundaries():
    rng = random.Random(0)
    for _ in range(200):
        texts = ["".join(rng.choices('\\"[{,1é', k=rng.randint(0, 6))) for _ in range(5)]
        body, counter = json.dumps([texts, {"key": 12}]).encode(), body_limits.JsonCounter()
        while body:
            counter.add_chunk(body[: (chunk_size := rng.randint(0, 4))])
            body = body[chunk_size:]
        assert (counter.num_objects, counter.num_commas, counter.num_digits) == (9, 5, 2)


def test_the_largest_real_requests_are_within_the_limits():
    tool_call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"at": [1, 2]}'}}
    turn = [
        *build_user_messages("Well, " * 500),
        {"role": "assistant", "content": None, "tool_calls": [tool_call]},
    ]
    schema = {
        "properties": {f"field{i}": {"enum": list("abcdef"), "description": "x" * 99} for i in range(20)}
    }
    tools = [{"type": "function", "function": {"name": "look", "parameters": schema}}] * 256
    image_messages = build_user_messages("Hi", *["data:image/jpeg;base64," + "A" * 2_000_000] * 16)
    for fields in (
        {"messages": turn * 1500 + image_messages, "tools": tools},
        {"prompt": [[7] * 1000] * 1000},
    ):
        body_limits.JsonCounter().add_chunk(body := json.dumps(fields).encode())
        assert body_limits.parse_body(body) == fields
        body_limits.check_body_limits(CHAT_ROUTE, fields, 1024)
    with pytest.raises(SettingsError, match="characters"):
        body_limits.check_body_limits(CHAT_ROUTE, {"messages": build_user_messages("x" * 32_000_000)}, 1024)


@pytest.mark.parametrize("route", [CHAT_ROUTE, "/tokenize", "/invocations"])
def test_a_long_conversation_is_rejected_at_its_first_invalid_message(server, route):
    assert get_400_error(server.post(MESSAGES * 5 + [{"role": 1}] * 8000, route))["param"] == "messages.5"


def test_an_error_message_truncates_request_values(server):
    response = server.post(MESSAGES, model="." + " " * 200_000 + "x")
    assert response.status_code == 404 and len(response.text) < 5000


@pytest.mark.parametrize("n", [2000, 2000.0, "2000", " 2_000 ", "2000.0"])
def test_the_limit_on_n_applies_after_type_coercion(server, n):
    assert get_400_error(server.post(MESSAGES, n=n, temperature=1))["param"] == "n"


def test_more_choices_than_the_queue_capacity_return_400(server):
    for route, fields in {
        "/v1/completions": {"prompt": ["Hi"] * 4, "n": 100},
        f"{CHAT_ROUTE}/batch": {"messages": [MESSAGES] * 400},
    }.items():
        assert "320 choices" in get_400_error(server.http.post(route, json=fields))["message"]


def test_prompt_logprobs_are_bounded_across_prompts_and_choices(server):
    fields = {"prompt": [[7] * 400] * 4, "n": 10, "echo": True, "logprobs": 20, "max_tokens": 1}
    assert get_400_error(server.http.post("/v1/completions", json=fields))["param"] == "prompt_logprobs"


def test_exceeding_a_sampler_limit_does_not_crash_the_engine(server):
    for field, at_limit, over_limit in (
        ("logit_bias", dict.fromkeys(range(1024), 1), dict.fromkeys(range(1025), 1)),
        ("allowed_token_ids", list(range(1024)), list(range(1025))),
        # The model's EOS token uses one of the 128 entries.
        ("stop_token_ids", list(range(127)), list(range(128))),
    ):
        assert get_400_error(server.post(MESSAGES, min_tokens=1, **{field: over_limit}))["param"] == field
        assert server.post(MESSAGES, min_tokens=1, max_tokens=1, **{field: at_limit}).status_code == 200


def test_health_responds_while_a_grammar_is_parsed(server):
    """The grammar's last rule is undefined, so it is parsed to its end and never compiled."""
    rules = "".join(f'r{i} ::= ("a" | "b"){{1,9}} r{i + 1}\n' for i in range(50_000))
    with ThreadPoolExecutor() as pool:
        future = pool.submit(server.post, MESSAGES, structured_outputs={"grammar": f"root ::= r0\n{rules}"})
        health_latencies = []
        while not future.done():
            health_latencies.append(server.http.get("/health").elapsed)
    assert "grammar" in get_400_error(future.result())["message"]
    assert max(health_latencies) < future.result().elapsed / 2


def test_an_oversized_response_requires_streaming(server):
    fields = {"n": 64, "temperature": 1, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    response = server.post(build_user_messages("Hi"), max_tokens=33, **fields)
    assert response.status_code == 400 and response.json()["error"]["param"] == "stream"
    assert server.post(build_user_messages("Hi"), max_tokens=400, stop=[" "], **fields).status_code == 200
