"""Scores with paired bootstrap confidence intervals over images."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import mannwhitneyu

RESAMPLE_COUNT = 2000
# Fewer, because a statistic such as the AUC is recomputed for each resample instead of by one matrix product.
AUC_RESAMPLE_COUNT = 500

# With fewer images a bootstrap interval is far too narrow, so none is computed.
MIN_IMAGE_COUNT = 10


def compute_auc(scores: ArrayLike, is_positive: ArrayLike) -> float:
    """Return the area under the ROC curve, or NaN unless both classes occur. Ties count half.

    `scores` and `is_positive` have shape [num_samples].
    """
    values, mask = np.asarray(scores).astype(float), np.asarray(is_positive).astype(bool)
    positives, negatives = values[mask], values[~mask]
    if not (positives.size and negatives.size):
        return float("nan")
    # The p-value is unused, and the asymptotic method computes it fastest.
    u_statistic = mannwhitneyu(positives, negatives, method="asymptotic").statistic
    return float(u_statistic / (positives.size * negatives.size))


class Estimate(NamedTuple):
    """A value and its 95% confidence interval, whose bounds are NaN below MIN_IMAGE_COUNT images."""

    value: float
    low: float
    high: float


def _compute_estimate(values: np.ndarray) -> Estimate:
    """Return the percentile interval. `values[0]` is the sample's statistic; the rest are the resamples'."""
    finite_values = values[1:][np.isfinite(values[1:])]
    low, high = np.quantile(finite_values, [0.025, 0.975]) if len(finite_values) else (np.nan, np.nan)
    return Estimate(float(values[0]), float(low), float(high))


@lru_cache(maxsize=8)
def _draw_resample_weights(image_count: int, resample_count: int = RESAMPLE_COUNT) -> np.ndarray:
    """Return how often each image is drawn, with shape [1 + resample_count, image_count].

    Row 0 is the sample itself. The seed is fixed so that all settings share resamples, which pairs them.
    """
    if image_count < MIN_IMAGE_COUNT:
        return np.ones((1, image_count))
    probs = np.full(image_count, 1 / image_count)
    draw_counts = np.random.default_rng(0).multinomial(image_count, probs, resample_count)
    return np.vstack([np.ones(image_count), draw_counts])


@dataclass
class Score:
    """One metric's value on the sample (`values[0]`) and on each resample, printed with `digits` decimals."""

    values: np.ndarray
    digits: int = 1

    @classmethod
    def ratio(
        cls,
        numerators: Sequence[float] | np.ndarray,
        denominators: Sequence[float] | np.ndarray | None = None,
        scale: float = 100,
        digits: int = 1,
    ) -> "Score":
        """Score `scale * sum(numerators) / sum(denominators)`, given one entry per image.

        `denominators` defaults to ones, which gives the mean.
        """
        weights = _draw_resample_weights(len(numerators))
        totals = weights @ np.array(np.ones(len(numerators)) if denominators is None else denominators)
        with np.errstate(invalid="ignore", divide="ignore"):
            return cls(scale * (weights @ np.array(numerators)) / totals, digits)

    @classmethod
    def from_rows(
        cls,
        image_keys: Sequence[Hashable],
        numerators: Sequence[float] | np.ndarray,
        denominators: Sequence[float] | np.ndarray | None = None,
        scale: float = 100,
        digits: int = 1,
    ) -> "Score":
        """Score a ratio given one entry per row. Rows with the same image key are resampled together."""
        index_by_key: dict[Hashable, int] = {}
        indices = [index_by_key.setdefault(key, len(index_by_key)) for key in image_keys]
        totals = np.bincount(indices, None if denominators is None else np.array(denominators, float))
        return cls.ratio(np.bincount(indices, np.array(numerators, float)), totals, scale, digits)

    @classmethod
    def from_statistic(
        cls,
        compute_statistic: Callable[[np.ndarray, np.ndarray], float],
        image_indices: np.ndarray,
        scores: np.ndarray,
        is_positive: np.ndarray,
        image_count: int,
        digits: int = 3,
    ) -> "Score":
        """Score `compute_statistic(scores, is_positive)`. The three arrays have one entry per row."""
        image_weights = _draw_resample_weights(image_count, AUC_RESAMPLE_COUNT).astype(int)
        row_weights = image_weights[:, image_indices.astype(int)]
        values = [
            compute_statistic(scores.repeat(counts), is_positive.repeat(counts)) for counts in row_weights
        ]
        return cls(np.array(values), digits)

    @classmethod
    def from_auc(cls, rows: Sequence[tuple[int, float, bool]], image_count: int) -> "Score":
        """Score the AUC of `rows`, each of which is (image index, score, is_positive)."""
        image_indices, scores, is_positive = np.array(rows, float).reshape(-1, 3).T
        return cls.from_statistic(compute_auc, image_indices, scores, is_positive, image_count)

    @property
    def value(self) -> float:
        """The value on the sample itself."""
        return float(self.values[0])

    def estimate(self) -> Estimate:
        """Return the value with its confidence interval."""
        return _compute_estimate(self.values)

    def compute_difference(self, other: "Score") -> Estimate:
        """Return the paired difference from `other`, which must cover the same images."""
        return _compute_estimate(self.values - other.values)

    def compute_percent_change(self, other: "Score") -> Estimate:
        """Return the paired change relative to `other`, in percent."""
        with np.errstate(invalid="ignore", divide="ignore"):
            return _compute_estimate(100 * (self.values / other.values - 1))


Scores = dict[str, Score]
