"""RemoteJudge and its HTTP client, against mock endpoints."""

import pytest

from calibration_artifacts.errors import UserError
from groundsteer.evaluate.client import EndpointError
from groundsteer.evaluate.judge import TEXT_ANSWER_LOG_ODDS, RemoteJudge


def respond_with_text(text, body):
    return "Yes, there is." if "cat" in text else "There is no such thing."


def respond_with_logprobs(text, body):
    yes_logprob, no_logprob = (-0.5, -2.5) if "cat" in text else (-4, -1)
    top_logprobs = [{"token": " Yes", "logprob": yes_logprob}, {"token": "No", "logprob": no_logprob}]
    return {"logprobs": {"content": [{"top_logprobs": top_logprobs}]}}


@pytest.fixture
def query_judge(image_paths, tmp_path):
    def query_log_odds(server, api_key=None):
        judge = RemoteJudge(server.url, api_key, None, tmp_path / "cache.sqlite")
        pairs = [(image_paths[0], "cat"), (image_paths[1], "apple"), (image_paths[0], "cat")]
        return judge.query_log_odds(pairs)

    return query_log_odds


def test_log_odds_come_from_logprobs_in_input_order_without_duplicate_requests(start_endpoint, query_judge):
    server = start_endpoint(respond_with_logprobs)
    assert query_judge(server, "key") == query_judge(server, "key") == pytest.approx([2, -3, 2])
    assert sorted(body["messages"][0]["content"][1]["text"] for body in server.bodies) == [
        "Is there a cat in the image?",
        "Is there an apple in the image?",
    ]
    assert server.authorization_headers == {"Bearer key"}


@pytest.mark.parametrize("rejected_field", [None, "logprobs", "max_tokens"])
def test_text_is_parsed_if_the_endpoint_has_no_logprobs(start_endpoint, query_judge, rejected_field):
    server = start_endpoint(
        lambda text, body: 400 if rejected_field in body else respond_with_text(text, body)
    )
    assert query_judge(server) == [TEXT_ANSWER_LOG_ODDS, -TEXT_ANSWER_LOG_ODDS, TEXT_ANSWER_LOG_ODDS]


@pytest.mark.parametrize(("profiles", "expected"), [(None, "no field"), ([{"id": "default"}], False)])
def test_only_a_groundsteer_server_gets_the_steering_field(start_endpoint, query_judge, profiles, expected):
    query_judge(server := start_endpoint(respond_with_logprobs, profiles))
    assert {body.get("steering", "no field") for body in server.bodies} == {expected}


def test_transient_errors_are_retried(start_endpoint, query_judge):
    statuses = iter([429, 503, 500])
    server = start_endpoint(lambda text, body: next(statuses, None) or respond_with_logprobs(text, body))
    assert query_judge(server) == pytest.approx([2, -3, 2])


@pytest.mark.parametrize(
    ("response", "message"),
    [(401, "Check the API key"), (400, "400"), (503, "503"), ((200, b'{"choices": ['), "invalid JSON")],
)
def test_a_persistent_error_is_raised(start_endpoint, query_judge, response, message):
    with pytest.raises(EndpointError, match=message):
        query_judge(start_endpoint(lambda text, body: response))


def test_a_url_without_a_scheme_is_rejected(tmp_path):
    with pytest.raises(EndpointError, match="use the form http"):
        RemoteJudge("judge:8000", None, None, tmp_path / "cache.sqlite")


def test_a_corrupt_cache_file_is_a_user_error(start_endpoint, query_judge, tmp_path):
    (tmp_path / "cache.sqlite").write_text("This is not a database.")
    with pytest.raises(UserError, match=r"response cache .*cache\.sqlite"):
        query_judge(start_endpoint(respond_with_logprobs))


def test_the_cache_is_keyed_by_url_profiles_and_server_configuration(start_endpoint, query_judge):
    first, second = (start_endpoint(respond_with_logprobs, [{"sha256": "a"}]) for _ in range(2))
    first.models = second.models = [{"id": "mock-model", "owned_by": "vllm"}]

    def count_cache_misses(server):
        server.bodies.clear()
        query_judge(server)
        return sum("logprobs" in body for body in server.bodies)

    assert [count_cache_misses(server) for server in (first, first, second)] == [2, 0, 2]
    first.profiles = [{"sha256": "b"}]
    assert count_cache_misses(first) == 2
    first.extra_fields = {"system_fingerprint": "other flags"}
    assert count_cache_misses(first) == 2
    first.extra_fields |= {"usage": {"prompt_tokens": 1100}}
    assert [count_cache_misses(first), count_cache_misses(first)] == [2, 0]
