"""Claims and retraction through a server: logprobs, reports and metrics match the delivered text."""

import re
from bisect import bisect_left
from itertools import accumulate

import pytest
import torch
from scipy.special import expit

from tests.servers import build_user_messages, encode_data_url, map_concurrently
from tests.tiny import TEXTS, THUMBNAILS

RETRACT = {"retract": {"threshold": 0.5, "retries": 6}, "claims": True, "trace": True}
# A random model has a plausible replacement for few of its words.
CASES = [(f"{text}{'!' * count}", image) for count in range(3) for text in TEXTS for image in THUMBNAILS]
LONG_COMPLETION = {"max_tokens": 40, "ignore_eos": True}


def request_choice(server, case, steering=RETRACT, **fields):
    return server.get_choice(build_user_messages(*case), steering=steering, **LONG_COMPLETION | fields)


def get_retraction_count(choice):
    return choice["steering"]["methods"]["retract"]["retractions"]


@pytest.fixture(scope="module")
def retracted_choices(server):
    choices = map_concurrently(lambda case: request_choice(server, case), CASES)
    assert sum(map(get_retraction_count, choices)) >= 5
    return choices


@pytest.fixture(scope="module")
def most_retracted(retracted_choices):
    return max(zip(CASES, retracted_choices), key=lambda pair: get_retraction_count(pair[1]))


def test_logprobs_and_claims_match_transformers_on_the_delivered_text(tiny_model, retracted_choices):
    for case, choice in zip(CASES, retracted_choices):
        report, content = choice["steering"], choice["message"]["content"]
        log_odds = tiny_model.check_delivered_logprobs(choice, *case)
        assert "".join(entry["token"] for entry in report["trace"]) == content
        assert (report["tokens"], choice["finish_reason"]) == (40, "length") and get_retraction_count(
            choice
        ) <= 6
        token_ends = list(accumulate(len(entry["token"]) for entry in report["trace"]))
        assert report["claims"]
        for claim in report["claims"]:
            start, end = claim["start"], claim["end"]
            assert content[start:end] == claim["text"]
            assert not (content[start - 1 : start] + content[end : end + 1]).isalpha()
            last_token = bisect_left(token_ends, end)
            assert claim["p_absent"] == pytest.approx(expit(log_odds[last_token]), abs=2e-3)
        assert (
            report.get("claims_skipped")
            or report["p_any_absent"] >= max(claim["p_absent"] for claim in report["claims"]) - 1e-9
        )


def test_streamed_chunks_concatenate_to_the_non_streamed_response(server, retracted_choices):
    def stream_chunks(case):
        options = {"logprobs": True, "stream_options": {"include_usage": True}}
        return list(server.stream(build_user_messages(*case), steering=RETRACT, **LONG_COMPLETION | options))

    for (*chunks, usage_chunk), expected in zip(map_concurrently(stream_chunks, CASES), retracted_choices):
        choices = [chunk["choices"][0] for chunk in chunks]
        reports = [choice.get("steering", {}) for choice in choices]
        assert (
            "".join(choice["delta"].get("content") or "" for choice in choices)
            == expected["message"]["content"]
        )
        tokens = [
            entry["token"]
            for choice in choices
            if choice["logprobs"]
            for entry in choice["logprobs"]["content"]
        ]
        assert tokens == [entry["token"] for entry in expected["logprobs"]["content"]]
        spans = [(claim["start"], claim["end"]) for report in reports for claim in report.get("claims", [])]
        assert spans == [(claim["start"], claim["end"]) for claim in expected["steering"]["claims"]]
        assert sum(len(report.get("trace", [])) for report in reports) == 40
        assert usage_chunk["usage"]["completion_tokens"] == 40 and get_retraction_count(
            choices[-1]
        ) == get_retraction_count(expected)


@pytest.mark.parametrize("max_tokens", [1, 2, 3])
@pytest.mark.parametrize("stop", [None, "never generated"])
def test_shortest_completions_are_complete(server, max_tokens, stop):
    fields = {"steering": RETRACT | {"retract": {"retries": 0}}, "max_tokens": max_tokens, "stop": stop}
    messages = build_user_messages(*CASES[0])
    expected = server.get_choice(messages, **fields)
    choices = [chunk["choices"][0] for chunk in server.stream(messages, logprobs=True, **fields)]
    assert (
        "".join(choice["delta"].get("content") or "" for choice in choices) == expected["message"]["content"]
    )
    trace = [entry for choice in choices for entry in choice.get("steering", {}).get("trace", [])]
    assert (
        len(trace) == len(expected["logprobs"]["content"]) == choices[-1]["steering"]["tokens"] == max_tokens
    )
    assert [choice["finish_reason"] for choice in choices if choice["finish_reason"]] == ["length"]


def test_async_scheduling_and_preemption_preserve_retractions(small_cache_server, retracted_choices):
    for choice, expected in zip(
        map_concurrently(lambda case: request_choice(small_cache_server, case), CASES), retracted_choices
    ):
        assert (choice["token_ids"], get_retraction_count(choice)) == (
            expected["token_ids"],
            get_retraction_count(expected),
        )


def test_penalties_count_only_the_delivered_tokens(tiny_model, server):
    # Among few words, one that was retracted is soon the best candidate again.
    words = enumerate(tiny_model.reference.token_texts)
    word_ids = [token_id for token_id, text in words if re.fullmatch(" [a-z]{5,}", text)][:100]
    fields = {"frequency_penalty": 2, "allowed_token_ids": word_ids}
    choices = map_concurrently(lambda case: request_choice(server, case, **fields), CASES[:12])
    assert sum(map(get_retraction_count, choices)) >= 3
    for case, choice in zip(CASES, choices):
        inputs, token_ids = tiny_model.reference.build_inputs(*case), torch.tensor(choice["token_ids"])
        all_ids = torch.cat([inputs["input_ids"], token_ids[None]], 1)
        inputs |= {"input_ids": all_ids, "attention_mask": torch.ones_like(all_ids)}
        logits = tiny_model.reference.model(**inputs).logits[0, -len(token_ids) - 1 : -1, word_ids]
        is_sampled = (token_ids[:, None] == torch.tensor(word_ids)).float()
        scores = logits - 2 * (is_sampled.cumsum(0) - is_sampled)
        gaps = scores.amax(1) - (scores * is_sampled).sum(1)
        for trace, gap in zip(choice["steering"]["trace"], gaps.tolist(), strict=True):
            assert trace["retract"]["active"] or gap < 1e-3


def test_reporting_claims_does_not_change_the_tokens(server, most_retracted):
    case, choice = most_retracted
    unsteered = request_choice(server, case, False)["token_ids"]
    assert choice["token_ids"] != unsteered
    for read_only_settings in (
        {"guard": {"alpha": 0}},
        {"retract": {"retries": 0}},
        {"retract": {"threshold": 1.0}},
    ):
        assert request_choice(server, case, read_only_settings | {"claims": True})["token_ids"] == unsteered
    default, with_claims = request_choice(server, case, True), request_choice(server, case, {"claims": True})
    assert default["token_ids"] == with_claims["token_ids"] and "claims" not in default["steering"]


def test_last_word_is_reported_as_a_claim_at_max_tokens(server, most_retracted):
    read_only_settings = {"retract": {"retries": 0}, "claims": True, "trace": True}
    report = request_choice(server, most_retracted[0], read_only_settings)["steering"]
    claim, token_ends = (
        report["claims"][1],
        list(accumulate(len(entry["token"]) for entry in report["trace"])),
    )
    truncated_choice = request_choice(
        server, most_retracted[0], read_only_settings, max_tokens=token_ends.index(claim["end"]) + 1
    )
    assert truncated_choice["steering"]["claims"][-1] == pytest.approx(claim, abs=1e-3)


def test_stop_strings_match_only_delivered_text(server, most_retracted):
    case, choice = most_retracted
    content, unsteered = (
        choice["message"]["content"],
        request_choice(server, case, False)["message"]["content"],
    )
    retracted_word = next(word for word in unsteered.split() if word not in content)
    assert request_choice(server, case, stop=[retracted_word])["message"]["content"] == content

    stop = content[-30:-22]
    stopped_choice = request_choice(server, case, stop=[stop])
    expected_content = content[: content.index(stop)]
    assert stopped_choice["message"]["content"] == expected_content
    assert "".join(entry["token"] for entry in stopped_choice["steering"]["trace"]) == expected_content
    assert all(
        expected_content[claim["start"] : claim["end"]] == claim["text"]
        for claim in stopped_choice["steering"]["claims"]
    )


def test_each_of_n_samples_matches_a_single_request_with_its_seed(server):
    sampling_fields = LONG_COMPLETION | {"steering": RETRACT, "temperature": 0.7, "return_token_ids": True}
    response = server.chat(build_user_messages(*CASES[0]), n=3, seed=5, **sampling_fields)
    assert response["usage"]["completion_tokens"] == 120 and sum(
        map(get_retraction_count, response["choices"])
    )
    for index, choice in enumerate(response["choices"]):
        assert (
            choice["token_ids"]
            == server.get_choice(build_user_messages(*CASES[0]), seed=5 + index, **sampling_fields)[
                "token_ids"
            ]
        )


def test_repetitive_completion_is_not_stopped_early(tiny_model, server):
    repetition_fields = {
        "logit_bias": {tiny_model.reference.token_texts.index(" dog"): 100},
        "ignore_eos": False,
    }
    steering = {"retract": {"threshold": 1.0}, "guard": {"alpha": 10, "threshold": -1.0}}
    for choice in map_concurrently(
        lambda case: request_choice(server, case, steering, **repetition_fields), CASES
    ):
        assert (choice["message"]["content"], choice["finish_reason"]) == (" dog" * 40, "length")


def test_last_word_is_reported_as_a_claim_at_the_context_limit(server, small_cache_server):
    steering = {"retract": {"retries": 0}, "claims": True}
    cases = [(f"{'one ' * 110}{index}", THUMBNAILS[0]) for index in range(12)]
    full_context_choices = map_concurrently(
        lambda case: request_choice(small_cache_server, case, steering, max_tokens=None), cases
    )
    for case, choice in zip(cases, full_context_choices):
        expected = request_choice(server, case, steering, max_tokens=len(choice["token_ids"]))
        assert (choice["token_ids"], choice["finish_reason"]) == (expected["token_ids"], "length")
        assert choice["steering"]["claims"] == [
            pytest.approx(claim, abs=1e-3) for claim in expected["steering"]["claims"]
        ]
    assert any(
        claim["end"] == len(choice["message"]["content"])
        for choice in full_context_choices
        for claim in choice["steering"]["claims"]
    )
    for steering in (False, True):
        usage = small_cache_server.chat(
            build_user_messages(*cases[0]), steering=steering, max_tokens=None, ignore_eos=True
        )["usage"]
        assert usage["total_tokens"] == 160


@pytest.mark.parametrize("option", ["hindsight", "trace", "claims"])
def test_report_is_returned_when_no_method_is_recommended(server, option):
    report = server.get_choice(build_user_messages("Hello"), steering={option: True})["steering"]
    assert report["methods"] == {}
    if option == "claims":
        assert (report["claims"], report["p_any_absent"], report["claims_skipped"]) == ([], None, "no_image")
    else:
        assert [("previous_risk" in entry) for entry in report["trace"]] == [option == "hindsight"] * 8


def test_grammar_disables_retraction_but_claims_are_reported(server):
    schema = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
    fields = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}
    choice = request_choice(server, CASES[0], ignore_eos=False, **fields)
    assert (
        choice["token_ids"]
        == request_choice(server, CASES[0], False, ignore_eos=False, **fields)["token_ids"]
    )
    assert choice["steering"]["methods"]["retract"] == {
        "active_tokens": 0,
        "retractions": 0,
        "skipped": "grammar",
    }
    content, claims = choice["message"]["content"], choice["steering"]["claims"]
    assert claims and all(content[claim["start"] : claim["end"]] == claim["text"] for claim in claims)


def test_tools_disable_retraction(server):
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    assert (
        request_choice(server, CASES[0], tools=tools)["steering"]["methods"]["retract"]["skipped"] == "tools"
    )


def test_metrics_match_the_report_and_rollbacks_are_not_preemptions(server, most_retracted):
    names = [f"groundsteer_{name}_total" for name in ("claims", "flagged_claims", "retractions")]
    names.append("vllm:num_preemptions_total")
    initial_values = [server.get_metric(name) for name in names]
    choice = request_choice(server, most_retracted[0])
    claims = choice["steering"]["claims"]
    expected = [
        len(claims),
        sum(claim["p_absent"] > 0.5 for claim in claims),
        get_retraction_count(choice),
        0,
    ]
    assert [server.get_metric(name) - start for name, start in zip(names, initial_values)] == expected


def test_completions_and_responses_routes_include_the_report(server):
    body = {"model": server.model, "steering": RETRACT, "temperature": 0}
    prompt = body | {"prompt": "Once upon a time", "max_tokens": 30, "echo": True}
    choice = server.http.post("/v1/completions", json=prompt).json()["choices"][0]
    assert choice["steering"]["claims_skipped"] == "no_image"
    parts = [{"type": "input_image", "image_url": encode_data_url(THUMBNAILS[0]), "detail": "auto"}]
    request = body | {"input": [{"role": "user", "content": parts}], "max_output_tokens": 30}
    response = server.http.post("/v1/responses", json=request).json()
    text, claims = response["output"][0]["content"][0]["text"], response["steering"]["claims"]
    assert claims and all(text[claim["start"] : claim["end"]] == claim["text"] for claim in claims)
    for route, request in (
        ("completions", prompt),
        ("responses", body | {"input": "Hi", "max_output_tokens": 9}),
    ):
        assert '"p_any_absent"' in server.http.post(f"/v1/{route}", json=request | {"stream": True}).text
