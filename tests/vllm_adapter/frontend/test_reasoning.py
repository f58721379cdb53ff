"""A reasoning model with vLLM's parsers: guard, retract and claims apply only to the answer."""

import json

import pytest
import transformers

from groundsteer.cli import main
from groundsteer.steering.reasoning import ReasoningDelimiters
from tests import models
from tests.servers import Server, build_user_messages, map_concurrently
from tests.tiny import TEXTS, THUMBNAILS

REASONING_TOKENS = 16
STEERING = {
    "guard": {"alpha": 10.0, "threshold": -1.0},
    "retract": {"threshold": 0.3},
    "claims": True,
    "trace": True,
}
REQUEST_FIELDS = {"max_tokens": 56, "ignore_eos": True, "thinking_token_budget": REASONING_TOKENS}
CONVERSATIONS = [build_user_messages(text, image) for text in TEXTS for image in THUMBNAILS[:2]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.save_reasoning_model(tmp_path_factory.mktemp("reasoning") / "model")


@pytest.fixture(scope="module")
def reasoning_server(model):
    layers = {"guard": [1, 2], "claim": [2], "absent": [2]}
    models.create_random_profile(model, layers, recommendation={"guard": {}}).save(
        path := model.parent / "p.safetensors"
    )
    flags = "--dtype", "float32", "--kv-cache-memory-bytes", "64M", "--max-model-len", "512"
    flags += "--limit-mm-per-prompt", {"image": 1, "video": 0}, "--async-scheduling"
    flags += "--reasoning-parser", "qwen3", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"
    with Server(model, "--profile", path, *flags, env={"GROUNDSTEER_CPU_ASYNC": "1"}) as server:
        yield server


@pytest.fixture(scope="module")
def choices(reasoning_server):
    return map_concurrently(
        lambda messages: reasoning_server.get_choice(messages, steering=STEERING, **REQUEST_FIELDS),
        CONVERSATIONS,
    )


def test_without_a_profile_the_answer_after_the_reasoning_is_scored(model):
    """This runs first, so that its server has stopped before `reasoning_server` starts."""
    schema = {
        "type": "object",
        "properties": {"name": {"enum": ["dog"]}},
        "required": ["name"],
        "additionalProperties": False,
    }
    flags = "--dtype", "float32", "--kv-cache-memory-bytes", "64M", "--max-model-len", "512"
    flags += "--limit-mm-per-prompt", {"image": 2, "video": 0}, "--reasoning-parser", "qwen3"
    flags += "--structured-outputs-config", {"backend": "xgrammar", "disable_any_whitespace": True}
    messages = build_user_messages("Name it.", *THUMBNAILS[:2])
    with Server(model, *flags, "--default-steering", {"abstain": {"threshold": 1}, "fields": True}) as server:
        fields = {"structured_outputs": {"json": schema}, "max_tokens": 56, "thinking_token_budget": 8}
        choice = server.get_choice(messages, **fields)
        report = choice["steering"]
        (field,) = report["fields"]
        assert choice["message"]["reasoning"] and (report["profile"], report["calibrated"]) == (None, False)
        assert (field["pointer"], field["value"]) == ("/name", "dog") and 0 < field["p_error"] < 1
        assert server.get_metric("groundsteer_verification_queries_total", profile="none") == 1
        messages.append({"role": "assistant", "content": "<think>A cat?</think>A dog on a bench."})
        claims = server.chat(messages, route="/v1/steering/verify")["claims"]
        assert [claim["text"] for claim in claims] == ["dog", "bench"]
        assert server.post(messages[:1], steering={"guard": {}}).status_code == 400


def test_steering_starts_at_the_first_token_of_the_answer(reasoning_server, choices):
    unsteered_choices = map_concurrently(
        lambda messages: reasoning_server.get_choice(messages, steering=False, **REQUEST_FIELDS),
        CONVERSATIONS,
    )
    for choice, unsteered_choice in zip(choices, unsteered_choices):
        trace, message = choice["steering"]["trace"], choice["message"]
        answer_start = [entry["token"] for entry in trace].index("</think>") + 1
        assert message["reasoning"] == unsteered_choice["message"]["reasoning"]
        assert message["content"] != unsteered_choice["message"]["content"]
        assert [entry["guard"]["active"] for entry in trace] == [index >= answer_start for index in range(56)]
        assert not any(entry["retract"]["active"] for entry in trace[: answer_start + 1])
        claims = choice["steering"]["claims"]
        assert all(message["content"][claim["start"] : claim["end"]] == claim["text"] for claim in claims)
    assert sum(len(choice["steering"]["claims"]) for choice in choices) >= len(choices)
    assert any(choice["steering"]["methods"]["retract"]["retractions"] for choice in choices)


def test_a_stream_has_the_same_claims_and_can_hide_the_reasoning(reasoning_server, choices):
    for messages, unstreamed_choice in zip(CONVERSATIONS[:4], choices):
        chunks = reasoning_server.stream(
            messages, steering=STEERING, include_reasoning=False, **REQUEST_FIELDS
        )
        reports = [chunk["choices"][0].get("steering", {}) for chunk in chunks]
        claims = [claim for report in reports for claim in report.get("claims", [])]
        assert claims == [pytest.approx(claim, abs=1e-3) for claim in unstreamed_choice["steering"]["claims"]]
        tokens = [entry["token"] for report in reports for entry in report.get("trace", [])]
        assert (
            len(tokens) == 56 and "".join(tokens).strip() == unstreamed_choice["message"]["content"].strip()
        )


def test_a_completion_with_only_reasoning_is_unchecked(reasoning_server):
    choice = reasoning_server.get_choice(CONVERSATIONS[0], steering=STEERING, include_reasoning=False)
    report = choice["steering"]
    assert (report["claims"], report["p_any_absent"], report["claims_skipped"]) == ([], None, "no_answer")
    assert not any(entry["token"] for entry in report["trace"])


def test_without_reasoning_every_token_is_steered(reasoning_server):
    choice = reasoning_server.get_choice(
        CONVERSATIONS[0], steering=STEERING, chat_template_kwargs={"enable_thinking": False}
    )
    assert choice["steering"]["methods"]["guard"]["active_tokens"] == 8


def test_evaluate_disables_reasoning(reasoning_server, tmp_path):
    THUMBNAILS[0].save(tmp_path / "cat.jpg")
    (labels := tmp_path / "labels.csv").write_text("image,objects\ncat.jpg,cat\n")
    flags = "--labels", str(labels), "--tasks", "captions", "forms", "--max-tokens", "8", "-o", str(tmp_path)
    main(["evaluate", "--url", reasoning_server.url, *flags])
    rows = [json.loads(line) for line in (tmp_path / "replies.jsonl").read_text().splitlines()]
    assert rows and all(completion["text"] for row in rows for completion in row["replies"].values())
    assert "Spanish (1 questions)" in (tmp_path / "results.json").read_text()


def test_delimiters_are_found_without_a_parser_and_only_in_the_last_turn(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    delimiters = ReasoningDelimiters.from_tokenizer(tokenizer)
    prompts = {
        "Hi<think>\n": True,
        "Hi<think></think>\n": False,
        "<think>?<end_of_utterance>assistant:": False,
    }
    assert {prompt: delimiters.is_open(tokenizer.encode(prompt)) for prompt in prompts} == prompts
