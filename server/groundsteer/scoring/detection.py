"""Metrics for a score that detects errors, where a higher score means that an error is more likely.

Each array has shape [num_values]. A NaN score is an unscored value, which no threshold flags.
"""

import math

import numpy as np

CALIBRATION_BIN_COUNT = 10


def _replace_unscored(scores: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(scores), -np.inf, scores)


def compute_calibration_error(probs: np.ndarray, is_error: np.ndarray) -> float:
    """Return the expected calibration error over equal-width bins, or NaN if no value is scored."""
    is_scored = ~np.isnan(probs)
    if not is_scored.any():
        return math.nan
    bin_indices = (probs[is_scored] * CALIBRATION_BIN_COUNT).astype(int).clip(0, CALIBRATION_BIN_COUNT - 1)
    residual_sums = np.bincount(bin_indices, (probs - is_error)[is_scored])
    return float(np.abs(residual_sums).sum() / is_scored.sum())


def compute_recall_at_false_positive_rate(scores: np.ndarray, is_error: np.ndarray, max_rate: float) -> float:
    """Return the fraction of errors above the lowest threshold that flags at most `max_rate` of the rest.

    `max_rate` is in [0, 1). Return NaN unless both errors and correct values occur.
    """
    if is_error.all() or not is_error.any():
        return math.nan
    correct_scores = np.sort(_replace_unscored(scores[~is_error]))
    # Rounding keeps a product such as 0.29 * 100 from falling below the integer.
    false_positive_count = int(round(max_rate * len(correct_scores), 9))
    return float(np.mean(scores[is_error] > correct_scores[-1 - false_positive_count]))


def compute_precision_coverage_curve(
    scores: np.ndarray, is_error: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the fraction of values kept, and the fraction of those that are correct, at each threshold."""
    _, ranks = np.unique(_replace_unscored(scores), return_inverse=True)
    kept_counts = np.bincount(ranks).cumsum()
    return kept_counts / len(scores), np.bincount(ranks, ~is_error).cumsum() / kept_counts
