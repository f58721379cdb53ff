"""CHAIR, POPE and related metrics. Each is computed from per-image counts, so images can be resampled."""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from groundsteer.datasets.class_lexicon import ClassLexicon, ClassMention
from groundsteer.datasets.questions import Question
from groundsteer.scoring.bootstrap import Score, Scores
from groundsteer.text.degeneration import has_repeated_ngram, is_collapsed

# Metric titles in the result files.
TRUNCATION_BASELINE = "CHAIRs of plain cut to this recall"
SHIFT_BASELINE = "accuracy of plain with the best constant shift"

# Takes a class name, and returns whether a metric includes that class.
type ClassFilter = Callable[[str], bool]


def is_any_class(class_name: str) -> bool:
    """The default class filter."""
    return True


def is_not_person(class_name: str) -> bool:
    """Exclude person, which is in half of all images and rarely hallucinated, so it inflates any metric."""
    return class_name != "person"


class ReportedClaim(NamedTuple):
    """An object mention that the server reports. `start` and `end` are character offsets."""

    text: str
    start: int
    end: int
    p_absent: float


@dataclass
class Caption:
    """A generated caption with its image's ground-truth labels."""

    present_classes: set[str]
    token_texts: list[str]
    # For each method, one risk per token; NaN where the trace has none.
    risks: dict[str, list[float]] = field(default_factory=dict)
    claims: list[ReportedClaim] | None = None
    # Classes that the image's labels neither confirm nor rule out.
    unknown_classes: frozenset[str] = frozenset()
    # The bootstrap resamples the captions of one image together.
    image_index: int = 0

    @property
    def text(self) -> str:
        return "".join(self.token_texts)

    def find_mentions(
        self, lexicon: ClassLexicon, class_filter: ClassFilter = is_any_class
    ) -> list[ClassMention]:
        """Return the mentions of classes that pass `class_filter` and have a known label."""
        return [
            mention
            for mention in lexicon.find_mentions(self.text)
            if class_filter(mention.name) and mention.name not in self.unknown_classes
        ]


def count_images(captions: list[Caption]) -> int:
    """Return the number of images in the run that `captions` cover completely."""
    return 1 + max(caption.image_index for caption in captions)


def score_caption_ratio(
    captions: list[Caption],
    numerators: Sequence[float] | np.ndarray,
    denominators: Sequence[float] | None = None,
) -> Score:
    """Score a percentage given one entry per caption, with a bootstrap that is clustered by image."""
    return Score.from_rows([caption.image_index for caption in captions], numerators, denominators)


def has_doubled_word(text: str) -> bool:
    """Return whether a word occurs twice in succession."""
    return bool(re.search(r"\b([a-z]+) \1\b", text.lower()))


def score_fluency(captions: list[Caption]) -> Scores:
    """Score the percentage of captions with a doubled word, and with a repeated n-gram."""
    return {
        "doubled words": score_caption_ratio(
            captions, [has_doubled_word(caption.text) for caption in captions]
        ),
        "loops": score_caption_ratio(captions, [has_repeated_ngram(caption.text) for caption in captions]),
    }


def score_chair(
    captions: list[Caption], lexicon: ClassLexicon, class_filter: ClassFilter = is_any_class
) -> Scores:
    """Score CHAIRs, CHAIRi and recall in percent, pooled over `captions`.

    Unlike the published CHAIRs, this one also counts a caption that is empty or only yes or no.
    """
    has_error, absent_counts, mention_counts, recalled_counts, present_counts = [], [], [], [], []
    for caption in captions:
        class_names = [mention.name for mention in caption.find_mentions(lexicon, class_filter)]
        absent_count = sum(name not in caption.present_classes for name in class_names)
        has_error.append(absent_count > 0 or is_collapsed(caption.text))
        absent_counts.append(absent_count)
        mention_counts.append(len(class_names))
        recalled_counts.append(len(caption.present_classes & set(class_names)))
        present_counts.append(sum(map(class_filter, caption.present_classes)))
    return {
        "CHAIRs": score_caption_ratio(captions, has_error),
        "CHAIRi": score_caption_ratio(captions, absent_counts, mention_counts),
        "recall": score_caption_ratio(captions, recalled_counts, present_counts),
    }


class TruncationPoint(NamedTuple):
    """The scores of the unsteered captions when all are truncated to the same number of tokens."""

    recall: float
    chair_s: Score


def compute_truncation_curve(captions: list[Caption], lexicon: ClassLexicon) -> list[TruncationPoint]:
    """Return each recall that truncation can give, ascending, at the smallest token limit that reaches it."""
    # A length is the number of tokens up to the end of a class's first mention.
    recalled_lengths: list[int] = []
    first_error_lengths = []
    for caption in captions:
        token_end_offsets = list(accumulate(map(len, caption.token_texts)))
        lengths = {
            mention.name: bisect_left(token_end_offsets, mention.stop) + 1
            for mention in reversed(caption.find_mentions(lexicon))
        }
        recalled_lengths += [length for name, length in lengths.items() if name in caption.present_classes]
        absent_lengths = [length for name, length in lengths.items() if name not in caption.present_classes]
        first_error_lengths.append(0 if is_collapsed(caption.text) else min(absent_lengths, default=math.inf))
    recalled_lengths.sort()
    present_count = sum(len(caption.present_classes) for caption in captions) or math.nan
    return [
        TruncationPoint(
            100 * bisect_right(recalled_lengths, token_limit) / present_count,
            score_caption_ratio(captions, np.array(first_error_lengths) <= token_limit),
        )
        for token_limit in sorted({0, *recalled_lengths})
    ]


def find_truncation_at_recall(curve: list[TruncationPoint], recall: float) -> TruncationPoint:
    """Return the first point of `curve` that reaches `recall` (in percent), or else the last."""
    return next((point for point in curve if point.recall >= recall - 1e-9), curve[-1])


def score_risk_auc(
    captions: list[Caption], method: str, lexicon: ClassLexicon, class_filter: ClassFilter = is_any_class
) -> Score:
    """Score the AUC of `method`'s risk at each mention's first token, with absent objects as positives."""
    rows = [
        (caption.image_index, caption.risks[method][token_index], class_name not in caption.present_classes)
        for caption in captions
        if method in caption.risks
        for token_index, class_name in lexicon.find_mention_tokens(caption.token_texts)
        if class_filter(class_name)
        and class_name not in caption.unknown_classes
        and not np.isnan(caption.risks[method][token_index])
    ]
    return Score.from_auc(rows, count_images(captions))


class Answer(NamedTuple):
    """A model's answer to a question."""

    question: Question
    text: str
    # log(P(yes) / P(no)) for the first token, if the endpoint returns logprobs.
    yes_log_odds: float | None = None


def score_accuracy(answers: list[Answer]) -> Score:
    """Score the percentage of correct answers."""
    is_correct = [answer.question.is_correct(answer.text) for answer in answers]
    return Score.from_rows([answer.question.path for answer in answers], is_correct)


def score_errors(answers: list[Answer]) -> Score:
    """Score the percentage of incorrect answers."""
    return Score(100 - score_accuracy(answers).values)


def score_pope(answers: list[Answer], unsteered_answers: list[Answer]) -> Scores:
    """Score yes/no `answers` in percent. `unsteered_answers`, in the same order, give SHIFT_BASELINE."""
    labels = np.array([answer.question.answer == "yes" for answer in answers])
    # An unparsable answer counts as the incorrect prediction.
    predictions = np.array([answer.question.is_correct(answer.text) for answer in answers]) == labels

    def score_ratio(numerators: np.ndarray, denominators: np.ndarray | None = None) -> Score:
        return Score.from_rows([answer.question.path for answer in answers], numerators, denominators)

    true_positives = predictions & labels
    scores = {
        "accuracy": score_ratio(predictions == labels),
        "errors": score_ratio(predictions != labels),
        "precision": score_ratio(true_positives, predictions),
        "recall": score_ratio(true_positives, labels),
        "F1": score_ratio(2 * true_positives, predictions.astype(int) + labels),
        "yes-rate": score_ratio(predictions),
        "present objects denied": score_ratio(~predictions & labels, labels),
    }
    if any(answer.yes_log_odds is not None for answer in unsteered_answers):
        # The threshold is fitted on the questions that it is scored on, which favours the baseline.
        log_odds = np.array([answer.yes_log_odds or 0 for answer in unsteered_answers])
        best_threshold = max(
            [-np.inf, *np.unique(log_odds)], key=lambda threshold: ((log_odds > threshold) == labels).sum()
        )
        scores[SHIFT_BASELINE] = score_ratio((log_odds > best_threshold) == labels)
    return scores
