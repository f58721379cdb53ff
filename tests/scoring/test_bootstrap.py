"""The AUC, and paired bootstrap confidence intervals."""

import math
from pathlib import Path

import numpy as np
import pytest

from groundsteer.scoring.bootstrap import Score, compute_auc


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("scores", "is_positive", "expected"),
    [
        ([0.1, 0.4, 0.35, 0.8], [False, False, True, True], 0.75),
        ((3, 2, 1), (1, 0, 0), 1),
        (np.array([1, 2], np.float32), np.array([1.0, 0.0]), 0),
        ([7, 7, 7], [True, False, False], 0.5),
    ],
)
def test_auc_matches_worked_examples(scores, is_positive, expected):
    assert compute_auc(scores, is_positive) == expected


@pytest.mark.parametrize("seed", range(3))
def test_auc_counts_tied_pairs_as_half(seed):
    scores = np.random.default_rng(seed).integers(5, size=40)
    expected = np.sign(scores[:15, None] - scores[15:]).mean() / 2 + 0.5
    assert compute_auc(scores, np.arange(40) < 15) == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_positive", [[], [True, True], [False]])
def test_auc_is_nan_unless_both_classes_occur(is_positive):
    assert math.isnan(compute_auc(range(len(is_positive)), is_positive))


def test_confidence_intervals_are_paired():
    sample = np.random.default_rng(0).random(200)
    assert Score.ratio(sample + 0.01).compute_difference(Score.ratio(sample)) == pytest.approx((1, 1, 1))
    _, low, high = Score.ratio(sample).estimate()
    assert high - low == pytest.approx(2 * 1.96 * 100 * sample.std() / 200**0.5, rel=0.1)


def test_too_few_images_give_no_interval_regardless_of_row_count():
    value, low, high = Score.from_rows([Path("a"), Path("b")] * 50, [1, 0] * 50).estimate()
    assert value == 50 and math.isnan(low) and math.isnan(high)
