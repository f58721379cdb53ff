"""Deferring tokens changes neither the rollbacks nor the gate values."""

import math
import random

import numpy as np
import pytest

from groundsteer.steering.deferred_retraction import DeferredRetraction, StepValues
from groundsteer.steering.request_args import RetractionPolicy
from groundsteer.steering.retraction import MAX_UNCOMMITTED_TOKENS, RetractionController
from tests.steering.test_retraction import ABSENT_OBJECTS, DELIMITERS, VOCABULARY, create_gate_values

TEXTS = VOCABULARY.token_texts


def create_controller(max_tokens, retries=8, is_reasoning=False):
    return RetractionController(
        RetractionPolicy(0.5, retries), VOCABULARY, (), max_tokens, DELIMITERS, is_reasoning
    )


@pytest.mark.parametrize("seed", range(200))
def test_deferred_controller_matches_one_that_reads_every_token(seed):
    rng = random.Random(seed)
    max_tokens, retries, is_reasoning = rng.randrange(1, 200), rng.randrange(9), rng.random() < 0.1
    expected, controller = (create_controller(max_tokens, retries, is_reasoning) for _ in range(2))
    retraction = DeferredRetraction(controller, rng.choice([math.inf, math.inf, 0]))
    weight_by_text = dict.fromkeys(ABSENT_OBJECTS, rng.random()) | {"": 0, " <think>": 0.02, " </think>": 0.1}
    weight_by_text |= dict.fromkeys([".", "\n"], rng.choice([0.1, 1]))
    weights, rollback = [weight_by_text.get(text, 1) for text in TEXTS], None
    while (position := len(expected.token_ids)) <= max_tokens:
        token_id = (rollback and rollback.forced_token_id) or rng.choices(range(len(TEXTS)), weights)[0]
        previous_text = TEXTS[expected.token_ids[-1]] if position else ""
        values = create_gate_values(previous_text, rng.choice([0, 99]), rng.choice([0, 0, 99]))
        rollback = expected.add_token(token_id, values.copy(), position == max_tokens)
        assert retraction.add_token(token_id, StepValues(values[None]), 0, position == max_tokens) == rollback
        assert controller.token_ids + retraction.deferred_ids == expected.token_ids
        assert len(expected.token_ids) - controller.num_committed_tokens <= MAX_UNCOMMITTED_TOKENS
    np.testing.assert_array_equal(*(side.get_gate_values(0, max_tokens) for side in (controller, expected)))


def test_sentences_without_a_flagged_word_are_not_read(monkeypatch):
    controller, read_ids = create_controller(99), []
    add_token = controller.add_token
    monkeypatch.setattr(
        controller,
        "add_token",
        lambda *args, **kwargs: (read_ids.append(args[0]), add_token(*args, **kwargs))[1],
    )
    retraction, texts = DeferredRetraction(controller), ["A", " dog", " sits", " near", " a", " rug", "."] * 5
    for previous_text, text in zip(["", *texts], texts):
        retraction.add_token(TEXTS.index(text), StepValues(create_gate_values(previous_text)[None]), 0, False)
    assert controller.num_committed_tokens == len(texts) - 1
    assert len(read_ids) <= 3
