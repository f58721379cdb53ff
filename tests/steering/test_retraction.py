"""The retraction rules, with a scripted model."""

import random

import numpy as np
import pytest

from groundsteer.steering.claims import ABSENT_COLUMN, CLAIM_COLUMN, find_claims
from groundsteer.steering.reasoning import ReasoningDelimiters
from groundsteer.steering.request_args import RetractionPolicy
from groundsteer.steering.retraction import MAX_BACKTRACK_WORDS, RetractionController
from groundsteer.steering.vocabulary import Vocabulary
from steering_kernels import layout

ABSENT_OBJECTS, PRESENT_OBJECTS = (" banana", " durian", " vase"), (" dog", " bowl", " rug")
OTHER_TOKENS = ("A", " It", " There", " a", " and", " with", " is", " near", " sits", "s", ",", ".", "\n")
OTHER_TOKENS += (" no", " not", " visible", " should", " own", " your", " <think>", " </think>", "")
VOCABULARY = Vocabulary([*ABSENT_OBJECTS, *PRESENT_OBJECTS, *OTHER_TOKENS])
DELIMITERS = ReasoningDelimiters(
    frozenset([VOCABULARY.token_texts.index(" <think>")]),
    frozenset([VOCABULARY.token_texts.index(" </think>")]),
)


def create_gate_values(previous_text, period_gap=99.0, retry_gap=0.0):
    gate_values = np.zeros(layout.NUM_GATE_VALUES, np.float32)
    gate_values[CLAIM_COLUMN] = 1 if previous_text in ABSENT_OBJECTS + PRESENT_OBJECTS else -1
    gate_values[ABSENT_COLUMN] = 0.3 if previous_text in ABSENT_OBJECTS else -0.3
    gate_values[layout.PERIOD_GAP], gate_values[layout.RETRY_GAP] = period_gap, retry_gap
    return gate_values


def generate_completion(
    *candidates, period_plausible_after=(), prompt=(), retries=8, is_argmax_changed=False, is_reasoning=False
):
    """Return the text and the retraction count.

    The scripted model follows the first candidate that matches the text so far with a token not banned.
    """
    candidates = [
        [*candidate.replace(" ", "| ").replace(".", "|.").split("|"), ""] for candidate in candidates
    ]
    controller = RetractionController(
        RetractionPolicy(0.5, retries),
        VOCABULARY,
        [VOCABULARY.token_texts.index(word) for word in prompt],
        99,
        DELIMITERS,
        is_reasoning,
    )
    rollback = None
    while True:
        token_texts = [VOCABULARY.token_texts[token_id] for token_id in controller.token_ids]
        if token_texts[-1:] == [""]:
            return "".join(token_texts), sum(
                gate_values[layout.RETRACTIONS] for gate_values in controller.gate_values
            )
        allowed_ids = [
            VOCABULARY.token_texts.index(candidate[len(token_texts)])
            for candidate in candidates
            if candidate[: len(token_texts)] == token_texts
        ]
        allowed_ids = [
            token_id for token_id in allowed_ids if not rollback or token_id != rollback.banned_token_id
        ]
        token_id = (
            rollback.forced_token_id
            if rollback and rollback.forced_token_id
            else [*allowed_ids, VOCABULARY.token_texts.index("")][0]
        )
        previous_text = token_texts[-1] if token_texts else ""
        gate_values = create_gate_values(
            previous_text, 0 if previous_text in period_plausible_after else 99, 0 if allowed_ids else 99
        )
        gate_values[layout.ARGMAX_CHANGED] = is_argmax_changed and len(token_texts) == 1
        rollback = controller.add_token(token_id, gate_values, is_last=not VOCABULARY.token_texts[token_id])


def test_flagged_word_is_replaced_by_an_unflagged_one():
    assert generate_completion("A dog near a vase.", "A dog near a bowl.") == ("A dog near a bowl.", 1)


def test_flagged_retry_truncates_the_sentence_at_its_last_clause_end():
    candidates = "A dog with a bowl near a banana.", "A dog with a bowl near a durian."
    assert generate_completion(*candidates, period_plausible_after=[" bowl"]) == ("A dog with a bowl.", 1)


def test_sentence_is_not_truncated_inside_a_noun_phrase():
    assert generate_completion("A dog near your own vase.", period_plausible_after=[" own"]) == (
        "A dog near your own vase.",
        0,
    )


@pytest.mark.parametrize(
    "template", ["A dog with no {}.", "A dog should near a {}.", "A dog and a {} is not visible."]
)
def test_an_object_that_is_not_asserted_is_not_retracted(template):
    assert generate_completion(template.format("vase"), template.format("bowl")) == (
        template.format("vase"),
        0,
    )


def test_only_the_answer_after_reasoning_is_retracted():
    candidates = [
        f"A dog near a {reasoning_object}. </think> There is a {answer_object}."
        for reasoning_object in ("vase", "rug")
        for answer_object in ("vase", "bowl")
    ]
    assert generate_completion(*candidates, is_reasoning=True) == (candidates[1], 1)


def test_sentence_without_a_clause_end_is_restarted():
    assert generate_completion("A dog. There is a vase.", "A dog. It sits.")[0] == "A dog. It sits."


@pytest.mark.parametrize("replacement", ["A dog near your bowl.", "A dog with a bowl."])
def test_failed_retry_moves_back_through_the_words_that_introduce_the_claim(replacement):
    assert generate_completion("A dog near a vase.", replacement) == (replacement, 1)


def test_a_retry_never_moves_back_to_a_verb_or_a_noun():
    candidates = "A dog is near a vase.", "A dog sits.", "A rug."
    assert generate_completion(*candidates) == (candidates[0], 0)


def test_a_claim_after_a_restored_one_is_still_retracted():
    candidates = "A dog near a vase and a banana.", "A dog near a vase and a rug."
    assert generate_completion(*candidates) == (candidates[1], 1)


def test_original_text_is_restored_if_every_retry_fails():
    assert generate_completion("A dog near a banana.", "A dog near a durian.") == ("A dog near a banana.", 0)


def test_nothing_is_retracted_for_a_prompt_word_or_with_zero_retries():
    candidates = "A dog near a vase.", "A dog near a bowl."
    assert (
        generate_completion(*candidates, prompt=[" vase"])
        == generate_completion(*candidates, retries=0)
        == (candidates[0], 0)
    )


SENTENCE = " It sits near a bowl and a rug with a dog."


def test_repeated_sentences_are_not_truncated_after_a_retraction():
    candidates = "A dog near a vase.", "A dog near a bowl." + SENTENCE * 6
    assert generate_completion(*candidates, is_argmax_changed=True) == (candidates[1], 1)


@pytest.mark.parametrize("seed", range(300))
def test_committed_tokens_never_change_and_rollbacks_are_bounded(seed):
    rng = random.Random(seed)
    retries, max_tokens = rng.randrange(9), rng.randrange(1, 120)
    # About half of the completions repeat with this period.
    period = rng.choice([rng.randrange(1, 20), max_tokens])
    controller = RetractionController(
        RetractionPolicy(0.5, retries), VOCABULARY, (), max_tokens, DELIMITERS, False
    )
    committed_ids, rollback, num_rollbacks = [], None, 0
    while len(controller.token_ids) <= max_tokens:
        allowed_ids = [
            token_id
            for token_id in range(len(VOCABULARY.token_texts) - 1)
            if not rollback or token_id != rollback.banned_token_id
        ]
        token_id = (
            rollback.forced_token_id if rollback and rollback.forced_token_id else rng.choice(allowed_ids)
        )
        if not rollback and len(controller.token_ids) > period and rng.random() < 0.98:
            token_id = controller.token_ids[-period]
        previous_text = VOCABULARY.token_texts[controller.token_ids[-1]] if controller.token_ids else ""
        gate_values = create_gate_values(previous_text, rng.choice([0, 99, 99]), rng.choice([0, 0, 99]))
        rollback = controller.add_token(
            token_id, gate_values, is_last=len(controller.token_ids) == max_tokens
        )
        num_rollbacks += rollback is not None
        assert (
            controller.token_ids[: len(committed_ids)] == committed_ids
            and num_rollbacks <= (2 + MAX_BACKTRACK_WORDS) * retries
        )
        assert sum(gate_values[layout.RETRACTIONS] for gate_values in controller.gate_values) <= retries
        assert not rollback or rollback.forced_token_id in (None, VOCABULARY.period_token_id)
        committed_ids = controller.token_ids[: controller.num_committed_tokens]
    token_texts = [VOCABULARY.token_texts[token_id] for token_id in controller.token_ids[:max_tokens]]
    text = "".join(token_texts)
    for claim in find_claims(token_texts, controller.get_gate_values(0, max_tokens)):
        assert all(
            f" {word}" in ABSENT_OBJECTS + PRESENT_OBJECTS for word in text[claim.start : claim.end].split()
        )
