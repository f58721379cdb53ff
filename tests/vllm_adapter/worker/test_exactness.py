"""A completion does not depend on other requests, on scheduling or on the prefix cache."""

import random

import pytest

from tests.reference import assert_matches
from tests.servers import assert_counted, build_user_messages, map_concurrently
from tests.tiny import ALL_METHODS, TEXTS, THUMBNAILS

OPEN_GATE = {"revis": {"alpha": 3.0, "threshold": -1.0}}


def test_hundreds_of_distinct_settings_and_two_profiles_share_a_batch(tiny_model, server):
    assert_counted(server, lambda: tiny_model.check_mixed_batch(server, 300, tokens=(2, 14)))


def test_preemption_chunked_prefill_and_async_scheduling_preserve_text_and_metrics(
    tiny_model, small_cache_server
):
    assert_counted(
        small_cache_server, lambda: tiny_model.check_mixed_batch(small_cache_server, 30, tokens=(40, 70))
    )
    assert small_cache_server.get_metric("vllm:num_preemptions_total") > 0


def test_steering_is_exact_for_every_length_of_last_chunk(tiny_model, small_cache_server):
    lengths = set()
    for num_words in range(1, 17):
        text = " ".join(["cat"] * num_words)
        lengths.add(tiny_model.reference.build_inputs(text)["input_ids"].shape[1] % 16)
        tiny_model.check(
            small_cache_server, text, [], "middle", ALL_METHODS | OPEN_GATE, 3, cache_salt=f"salt-{num_words}"
        )
    assert len(lengths) == 16


def test_token_sampled_asynchronously_after_a_stop_is_not_counted(tiny_model, small_cache_server):
    case = TEXTS[0], [], "middle", ALL_METHODS, 12
    expected = tiny_model.generate_expected(*case)
    token_ids = [step["id"] for step in expected]

    def request_choices():
        choice = tiny_model.request_choice(small_cache_server, *case, stop_token_ids=[token_ids[6]])
        assert_matches(choice, expected[: token_ids.index(token_ids[6]) + 1])
        return [choice]

    assert_counted(small_cache_server, request_choices)


def test_aborts_leave_no_state_in_the_request_slot(tiny_model, small_cache_server):
    def abort_stream(_):
        chunks = small_cache_server.stream(
            build_user_messages("Go on"), steering=ALL_METHODS | OPEN_GATE, max_tokens=100, ignore_eos=True
        )
        next(chunks), next(chunks), chunks.close()

    map_concurrently(abort_stream, range(16))
    expected = tiny_model.generate_expected(TEXTS[1], [], "middle", {}, 6)
    for choice in map_concurrently(
        lambda _: tiny_model.request_choice(small_cache_server, TEXTS[1], [], "middle", {}, 6), range(16)
    ):
        assert_matches(choice, expected)
    small_cache_server.wait_idle()


def test_each_of_n_samples_matches_a_single_request_with_its_seed(server):
    fields = {
        "steering": ALL_METHODS | {"trace": True},
        "temperature": 1.0,
        "top_p": 0.9,
        "return_token_ids": True,
    }
    choices = server.chat(build_user_messages("Hi", THUMBNAILS[0]), n=3, seed=5, **fields)["choices"]
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 3
    for index, choice in enumerate(choices):
        single_choice = server.get_choice(build_user_messages("Hi", THUMBNAILS[0]), seed=5 + index, **fields)
        assert choice["token_ids"] == single_choice["token_ids"]
        risks = [
            [entry["guard"]["risk"] for entry in compared["steering"]["trace"]]
            for compared in (choice, single_choice)
        ]
        assert risks[0] == pytest.approx(risks[1], abs=1e-4)


def test_steered_and_unsteered_requests_share_the_prompt_unless_cache_salts_differ(server):
    def get_cache_usage(steering, salt):
        usage = server.chat(build_user_messages(TEXTS[2], THUMBNAILS[0]), steering=steering, cache_salt=salt)[
            "usage"
        ]
        return usage["prompt_tokens_details"]["cached_tokens"], (usage["prompt_tokens"] - 1) // 16 * 16

    _, num_shared_tokens = get_cache_usage(False, "one")
    assert num_shared_tokens >= 32
    assert [get_cache_usage(steering, "one")[0] for steering in (ALL_METHODS, OPEN_GATE, False)] == [
        num_shared_tokens
    ] * 3
    assert get_cache_usage(ALL_METHODS, "two")[0] == 0


@pytest.mark.parametrize("length", [31, 32, 33])
@pytest.mark.parametrize(
    ("first", "second"),
    [(OPEN_GATE, False), (False, OPEN_GATE), (OPEN_GATE, OPEN_GATE), (OPEN_GATE, ALL_METHODS)],
)
def test_generated_blocks_are_never_read_under_other_settings(server, length, first, second):
    """The second prompt contains the first completion, so its tokens match blocks that were steered."""
    rng = random.Random(f"{length}{first}{second}")

    def request_completion(prompt, steering, max_tokens, **fields):
        body = {
            "prompt": prompt,
            "steering": steering,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
        }
        response = server.http.post(
            "/v1/completions", json=body | {"logprobs": 0, "return_token_ids": True} | fields
        )
        return response.json()["choices"][0]

    prompt = [rng.randrange(100, 40000) for _ in range(length)]
    extended_prompt = prompt + request_completion(prompt, first, 40)["token_ids"]
    cached_choice, uncached_choice = (
        request_completion(extended_prompt, second, 4),
        request_completion(extended_prompt, second, 4, cache_salt="cold"),
    )
    assert cached_choice["token_ids"] == uncached_choice["token_ids"]
    assert cached_choice["logprobs"]["token_logprobs"] == pytest.approx(
        uncached_choice["logprobs"]["token_logprobs"], abs=1e-4
    )


def test_hindsight_reports_the_previous_tokens_risk_and_preserves_the_output(tiny_model, server):
    case = TEXTS[0], THUMBNAILS[:1], "middle"
    steps = tiny_model.generate_expected(*case, ALL_METHODS | {"hindsight": {"alpha": 0}}, 8)
    choice = tiny_model.request_choice(server, *case, ALL_METHODS | {"hindsight": True}, 8)
    risks = [entry["previous_risk"] for entry in choice["steering"]["trace"]]
    assert risks == pytest.approx([step.pop("hindsight")["risk"] for step in steps], abs=1e-4)
    assert_matches(choice, steps)
    assert (
        "previous_risk"
        not in tiny_model.request_choice(server, *case, ALL_METHODS, 1)["steering"]["trace"][0]
    )
    response = server.post(
        build_user_messages("Hi"), steering={"profile": "ends", "mgap": {}, "hindsight": True}
    )
    assert response.status_code == 400 and response.json()["error"]["param"] == "steering.hindsight"


def test_zero_alpha_reports_gate_values_and_preserves_logprobs(server):
    watch_settings = {method: {"alpha": 0} for method in ALL_METHODS}
    watch_choice, unsteered_choice = (
        server.get_choice(
            build_user_messages("Look", THUMBNAILS[1]), steering=steering, cache_salt=str(bool(steering))
        )
        for steering in (watch_settings, False)
    )
    assert watch_choice["logprobs"] == unsteered_choice["logprobs"]
    assert watch_choice["steering"]["methods"]["mgap"] == {"active_tokens": 8, "mean_beta": 0}
    assert server.get_metric("groundsteer_tokens_total", settings="watch", method="guard") >= 8
