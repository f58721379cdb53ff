"""The alignment of token logprobs with spans of a completion."""

import random
from statistics import fmean

import pytest

from groundsteer.evaluate.token_logprobs import TokenLogprobs


def build_choice(token_texts):
    """The logprob of each token is its negated index."""
    entries = [{"token": token, "logprob": -index} for index, token in enumerate(token_texts)]
    return {"logprobs": {"content": entries}}


@pytest.mark.parametrize("seed", range(20))
def test_the_mean_covers_exactly_the_overlapping_tokens(seed):
    rng = random.Random(seed)
    token_texts = ["".join(rng.choices('ab "é', k=rng.randint(1, 4))) for _ in range(20)]
    text = "".join(token_texts)
    token_indices = [index for index, token in enumerate(token_texts, 2) for _ in token]
    logprobs = TokenLogprobs(text, build_choice([text, "</think>", *token_texts, "<end>"]))
    start, end = sorted(rng.sample(range(len(text) + 1), 2))
    assert logprobs.compute_mean(start, end) == -fmean(set(token_indices[start:end]))


def test_lost_spaces_and_incomplete_characters_are_aligned():
    assert TokenLogprobs("A red cat", build_choice(["A", "red", "cat"])).compute_mean(2, 9) == -1.5
    assert TokenLogprobs('"猫"', build_choice(['"', "", "", "猫", '"'])).compute_mean(1, 2) == -2


def test_a_response_without_logprobs_has_no_mean():
    assert TokenLogprobs("A cat", {"logprobs": None}).compute_mean(2, 5) is None
