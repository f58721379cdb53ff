"""The evaluation metrics, on examples that can be computed by hand."""

import math
import random
from pathlib import Path

import numpy as np
import pytest

from groundsteer.datasets.class_lexicon import ClassLexicon
from groundsteer.datasets.questions import Question
from groundsteer.evaluate import claim_metrics, metrics
from groundsteer.evaluate.completions import Completion
from groundsteer.evaluate.metrics import Answer, Caption, ReportedClaim
from groundsteer.evaluate.tasks import read_pope
from groundsteer.text.degeneration import has_repeated_ngram

LEXICON = ClassLexicon.load()


def get_values(scores):
    return {name: score.value for name, score in scores.items()}


def test_chair_on_a_worked_example():
    captions = [
        Caption({"cat", "bed"}, ["A", " cat", " cat", " bed", " dog"]),
        Caption({"car", "person"}, ["A", " car", " bus"], unknown_classes=frozenset({"bus"})),
    ]
    assert get_values(metrics.score_chair(captions, LEXICON)) == {"CHAIRs": 50, "CHAIRi": 20, "recall": 75}
    assert metrics.score_chair(captions, LEXICON, metrics.is_not_person)["recall"].value == 100
    assert metrics.score_fluency(captions)["doubled words"].value == 50
    assert [has_repeated_ngram("the cat sat on a mat by me, " * count) for count in (2, 3)] == [False, True]


def test_repeating_an_images_caption_does_not_narrow_the_interval():
    captions = [
        Caption({"cat"}, ["A dog" if index % 3 else "A cat"], image_index=index) for index in range(30)
    ]
    once, repeated = (metrics.score_chair(captions * count, LEXICON)["CHAIRs"].estimate() for count in (1, 5))
    assert once == pytest.approx(repeated) and once.high - once.low > 20


@pytest.mark.parametrize("text", ["Yes.", " no", ""])
def test_a_collapsed_caption_counts_as_a_chair_error(text):
    assert metrics.score_chair([Caption({"cat"}, [text])], LEXICON)["CHAIRs"].value == 100


@pytest.mark.parametrize("seed", range(5))
def test_the_truncation_baseline_uses_the_smallest_token_limit_that_reaches_the_recall(seed):
    rng, class_names = random.Random(seed), ["cat", "dog", "bed", "car", "cup"]
    captions = [
        Caption(
            set(rng.sample(class_names, 2)),
            ["A", *(f" {word}" for word in rng.choices([*class_names, "and"], k=6))],
        )
        for _ in range(6)
    ]
    truncated_scores = [
        get_values(
            metrics.score_chair(
                [Caption(caption.present_classes, caption.token_texts[:token_limit]) for caption in captions],
                LEXICON,
            )
        )
        for token_limit in range(1, 8)
    ]
    curve = metrics.compute_truncation_curve(captions, LEXICON)
    for recall in (0, 10, 33.3, 50, 100):
        expected = next(
            scores
            for scores in truncated_scores
            if scores["recall"] >= min(recall, truncated_scores[-1]["recall"])
        )
        assert metrics.find_truncation_at_recall(curve, recall).chair_s.value == pytest.approx(
            expected["CHAIRs"]
        )


def test_pope_scores_on_a_worked_example():
    rows = [
        ("yes", "Yes.", 2),
        ("yes", "There is no cat. Yes", -1),
        ("yes", "No", -2),
        ("no", "It is not", -3),
    ]
    answers = [
        Answer(Question(Path(str(index)), "", label, "t"), text, yes_log_odds)
        for index, (label, text, yes_log_odds) in enumerate(rows)
    ]
    assert {name: round(score.value) for name, score in metrics.score_pope(answers, answers).items()} == {
        "accuracy": 50,
        "errors": 50,
        "precision": 100,
        "recall": 33,
        "F1": 50,
        "yes-rate": 25,
        "present objects denied": 67,
        metrics.SHIFT_BASELINE: 100,
    }


def test_an_official_pope_file_is_read(tmp_path):
    (path := tmp_path / "pope.json").write_text(
        '{"question_id": 1, "image": "a.jpg", "text": "Is there a cat?", "label": "Yes"}\n\n'
    )
    assert read_pope(path, tmp_path) == [Question(tmp_path / "a.jpg", "Is there a cat?", "yes", "pope")]


def build_caption_with_claims(present_classes, text, **p_absent_by_word):
    claims = [
        ReportedClaim(word, text.index(word), text.index(word) + len(word), p_absent)
        for word, p_absent in p_absent_by_word.items()
    ]
    return Caption(present_classes, [text], claims=claims)


def test_claims_are_scored_on_first_mentions():
    captions = [
        build_caption_with_claims(
            {"cat"}, "A man, a cat, a dog, a cat and a cup.", man=0.9, cat=0.4, dog=0.8
        ),
        build_caption_with_claims({"bed"}, "A bed and a car.", bed=0.2, car=0.35),
    ]
    scores = get_values(claim_metrics.score_claims(captions, LEXICON, metrics.is_not_person))
    assert list(scores.values()) == pytest.approx(
        [0.75, 20, 43.75, 50, 200 / 3, 200 / 3, 100, 100 / 3, 100, 100 / 3]
    )
    assert math.isnan(claim_metrics.score_claims(captions, LEXICON, "bus".__eq__)["AUC of p_absent"].value)


def test_false_positives_count_unlabelled_objects_that_a_reference_caption_mentions():
    caption = build_caption_with_claims(
        {"cat"}, "A cat, a fence, trees and a tent.", cat=0.9, fence=0.6, trees=0.1, tent=0.9
    )
    references = [("A cat sits on a fence.", "A tree behind a cat.")]
    assert claim_metrics.score_false_positives([caption], references, LEXICON).value == 50


def test_a_trace_entry_may_lack_a_method():
    trace = [{"token": "A"}, {"token": " cat", "guard": {"risk": 0.5}, "mgap": {}, "previous_risk": 0.1}]
    report = {"trace": trace, "methods": {"retract": {"retractions": 2}}}
    completion = Completion.from_response(
        {"choices": [{"message": {"content": "A cat"}, "steering": report}]}
    )
    np.testing.assert_equal(completion.risks, {"guard": [math.nan, 0.5], "hindsight": [0.1, math.nan]})
    assert (completion.token_texts, completion.retraction_count, completion.claims) == (
        ["A", " cat"],
        2,
        None,
    )
