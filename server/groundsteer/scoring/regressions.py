"""The paired test of whether steering introduces more defects than it removes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from groundsteer.scoring.defects import DefectChange

# One-sided. Five regressions on different images, against no fix, are the fewest that reach it.
SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class RegressionTest:
    """The result of `assess_regressions`. The counts are of steered completions."""

    regressed_count: int = 0
    fixed_count: int = 0
    p_value: float = 1.0

    @property
    def is_significant(self) -> bool:
        """Whether the regressions exceed what chance explains, so that the setting is rejected."""
        return self.p_value < SIGNIFICANCE_LEVEL


def _compute_sign_flip_p_value(differences: Counter[Path]) -> float:
    """Return the probability of a sum at least as large, if each difference has a random sign."""
    # probs[k] is the probability that the positive differences sum to k.
    probs = np.ones(1)
    for magnitude in filter(None, map(abs, differences.values())):
        probs = (np.pad(probs, (0, magnitude)) + np.pad(probs, (magnitude, 0))) / 2
    positive_sum = sum(difference for difference in differences.values() if difference > 0)
    return min(1.0, float(probs[positive_sum:].sum()))


def _count_net_regressions(image_paths: Sequence[Path], changes: Sequence[DefectChange]) -> Counter[Path]:
    net_counts: Counter[Path] = Counter()
    for path, change in zip(image_paths, changes, strict=True):
        net_counts[path] += change.regressed - change.fixed
    return net_counts


def assess_regressions(
    image_paths: Sequence[Path],
    changes: Sequence[DefectChange],
    control_changes: Sequence[DefectChange] | None = None,
) -> RegressionTest:
    """Run an exact sign-flip test on each image's regressions minus fixes.

    The sequences have one entry per completion. An image is one observation, because its completions are
    correlated; with one completion per image this is McNemar's exact test. `control_changes` compare a second
    unsteered run with the first. If they are given, the net regressions must also significantly exceed the
    control's, so the p-value is the larger of the two tests'.
    """
    net_counts = _count_net_regressions(image_paths, changes)
    p_value = _compute_sign_flip_p_value(net_counts)
    if control_changes is not None:
        net_counts.subtract(_count_net_regressions(image_paths, control_changes))
        p_value = max(p_value, _compute_sign_flip_p_value(net_counts))
    return RegressionTest(
        sum(change.regressed for change in changes), sum(change.fixed for change in changes), p_value
    )
