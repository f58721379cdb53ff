"""Scores the server's probabilities, and the logprob baseline, as detectors of erroneous values."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from groundsteer.datasets.field_labels import ValueOutcome
from groundsteer.datasets.object_questions import ABSENT_SPLITS
from groundsteer.evaluate.metrics import ClassFilter
from groundsteer.evaluate.scored_values import ScoredReply
from groundsteer.evaluate.value_tasks import ValueTask
from groundsteer.scoring.bootstrap import Score, Scores, compute_auc
from groundsteer.scoring.detection import compute_calibration_error, compute_recall_at_false_positive_rate

THRESHOLD = 0.5
# The labels of the errors that are also scored separately.
_ERROR_LABELS: dict[ValueTask, tuple[str, ...]] = {
    ValueTask.FIELDS: (ValueOutcome.INVENTED, ValueOutcome.MISREAD),
    ValueTask.PREMISES: ABSENT_SPLITS,
}
# (metric title, label of the errors or None for all, maximum false positive rate)
_OPERATING_POINTS: dict[ValueTask, list[tuple[str, str | None, float]]] = {
    ValueTask.TAGS: [("absent tags removed, keeping 95% of present ones", None, 0.05)],
    ValueTask.CLAIMS: [("absent objects flagged at 5% false alarms", None, 0.05)],
    ValueTask.FIELDS: [("invented values removed, keeping 90% of correct ones", ValueOutcome.INVENTED, 0.1)],
    ValueTask.PREMISES: [
        (f"false premises caught at 5% false alarms, {split}", split, 0.05) for split in ABSENT_SPLITS
    ],
}


@dataclass(frozen=True)
class Detections:
    """The labelled values of one task, under one detector. Each array has shape [num_values]."""

    image_count: int
    unlabelled_count: int
    image_indices: np.ndarray
    labels: np.ndarray
    is_error: np.ndarray
    # Higher means that an error is more likely. NaN for an unscored value.
    scores: np.ndarray
    # False if `scores` are negated mean logprobs.
    is_probability: bool

    @classmethod
    def from_replies(
        cls, replies: list[ScoredReply], class_filter: ClassFilter, is_probability: bool
    ) -> Self:
        """Collect the values whose name passes `class_filter`."""
        image_paths = dict.fromkeys(reply.case.path for reply in replies)
        index_by_path = {path: index for index, path in enumerate(image_paths)}
        rows = [
            (index_by_path[reply.case.path], value)
            for reply in replies
            for value in reply.values
            if class_filter(value.name or "")
        ]
        values = [value for _, value in rows if value.label]
        return cls(
            len(image_paths),
            len(rows) - len(values),
            np.array([image_index for image_index, value in rows if value.label], int),
            np.array([value.label for value in values], str),
            np.array([value.is_error for value in values], bool),
            np.array([value.probability for value in values], float)
            if is_probability
            else -np.array([value.mean_logprob for value in values], float),
            is_probability,
        )

    def select_rows(self, mask: np.ndarray) -> Self:
        """Return the values for which `mask` is true."""
        return replace(
            self,
            image_indices=self.image_indices[mask],
            labels=self.labels[mask],
            is_error=self.is_error[mask],
            scores=self.scores[mask],
        )

    def select_errors(self, label: str | None) -> Self:
        """Return the correct values, and the errors with `label`. None selects all errors."""
        return self.select_rows(~self.is_error | (self.labels == label)) if label else self

    def score_statistic(
        self, compute_statistic: Callable[[np.ndarray, np.ndarray], float], digits: int
    ) -> Score:
        """Score `compute_statistic(scores, is_error)`."""
        return Score.from_statistic(
            compute_statistic, self.image_indices, self.scores, self.is_error, self.image_count, digits
        )

    def score_auc(self) -> Score:
        """Score the AUC on the scored values."""
        return self.select_rows(~np.isnan(self.scores)).score_statistic(compute_auc, digits=3)

    def score_recall(self, max_false_positive_rate: float) -> Score:
        """Score the percentage of errors that are flagged. Each resample selects its own threshold."""
        return self.score_statistic(
            lambda scores, is_error: (
                100 * compute_recall_at_false_positive_rate(scores, is_error, max_false_positive_rate)
            ),
            digits=1,
        )

    def score_percentage(self, condition: np.ndarray, population: np.ndarray) -> Score:
        """Score the percentage of the values in the mask `population` that are in the mask `condition`."""
        numerators, denominators = (
            np.bincount(self.image_indices, mask, self.image_count)
            for mask in (condition & population, population)
        )
        return Score.ratio(numerators, denominators)


def _score_count(count: int | np.integer) -> Score:
    return Score(np.array([count], float), digits=0)


def _score_probabilities(task: ValueTask, detections: Detections) -> Scores:
    """Score what only a probability has: its calibration, and the effect of a fixed threshold."""
    is_error, is_flagged = detections.is_error, detections.scores > THRESHOLD
    masks_by_suffix = {"": is_error} | {
        f", {label}": detections.labels == label for label in _ERROR_LABELS.get(task, ())
    }
    return {
        "expected calibration error": detections.score_statistic(compute_calibration_error, digits=3),
        **{
            f"errors removed at {THRESHOLD}{suffix}": detections.score_percentage(is_flagged, mask)
            for suffix, mask in masks_by_suffix.items()
        },
        f"correct values kept at {THRESHOLD}": detections.score_percentage(~is_flagged, ~is_error),
    }


def score_detections(task: ValueTask, detections: Detections) -> Scores:
    """Return the metrics of `task` for one detector."""
    is_error, error_labels = detections.is_error, _ERROR_LABELS.get(task, ())
    scores = {"values": _score_count(len(is_error))}
    scores |= {f"errors, {label}": _score_count(np.sum(detections.labels == label)) for label in error_labels}
    if task is ValueTask.TAGS:
        scores["unlabelled values"] = _score_count(detections.unlabelled_count)
    scores["unscored values"] = _score_count(np.isnan(detections.scores).sum())
    scores["error rate"] = detections.score_percentage(is_error, np.ones_like(is_error))
    scores["AUC"] = detections.score_auc()
    scores |= {f"AUC, {label}": detections.select_errors(label).score_auc() for label in error_labels}
    for title, label, max_rate in _OPERATING_POINTS[task]:
        scores[title] = detections.select_errors(label).score_recall(max_rate)
    return scores | _score_probabilities(task, detections) if detections.is_probability else scores
