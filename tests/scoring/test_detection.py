"""The detection metrics, against brute-force definitions."""

import math

import numpy as np
import pytest

from groundsteer.scoring.detection import (
    compute_calibration_error,
    compute_precision_coverage_curve,
    compute_recall_at_false_positive_rate,
)


def sample_detections(seed):
    """Return scores with ties and NaNs, and labels of both classes."""
    rng = np.random.default_rng(seed)
    scores = rng.integers(0, 21, rng.integers(2, 120)) / 20
    is_error = rng.random(len(scores)) < scores
    is_error[:2] = True, False
    scores[1:][rng.random(len(scores) - 1) < 0.1] = np.nan
    return scores, is_error


@pytest.mark.parametrize("seed", range(20))
def test_recall_is_the_highest_that_any_allowed_threshold_reaches(seed):
    scores, is_error = sample_detections(seed)
    for max_rate in (0, 0.05, 0.1, 0.29):
        expected = max(
            np.mean(scores[is_error] > threshold)
            for threshold in (-1, *scores[~np.isnan(scores)])
            if np.mean(scores[~is_error] > threshold) <= max_rate
        )
        assert compute_recall_at_false_positive_rate(scores, is_error, max_rate) == expected


@pytest.mark.parametrize("seed", range(20))
def test_the_curve_has_one_point_for_each_threshold(seed):
    scores, is_error = sample_detections(seed)
    kept_masks = [~(scores > threshold) for threshold in (-1, *np.unique(scores[~np.isnan(scores)]))]
    expected = [(mask.mean(), (~is_error[mask]).mean()) for mask in kept_masks if mask.any()]
    np.testing.assert_allclose(np.transpose(compute_precision_coverage_curve(scores, is_error)), expected)


def test_calibration_error_weights_each_bin_by_its_size():
    probs = np.array([0.0, 0.05, 0.25, 0.9, 1.0, np.nan])
    is_error = np.array([False, False, True, True, False, True])
    assert compute_calibration_error(probs, is_error) == pytest.approx((0.05 + 0.75 + 0.9) / 5)


def test_calibrated_probabilities_have_a_small_calibration_error():
    probs, uniform_samples = np.random.default_rng(0).random((2, 20_000))
    assert compute_calibration_error(probs, uniform_samples < probs) < 0.015
    assert compute_calibration_error(probs**2, uniform_samples < probs) > 0.15


def test_empty_inputs_give_nan_and_an_empty_curve():
    scores, is_error = np.array([]), np.array([], bool)
    assert math.isnan(compute_calibration_error(scores, is_error))
    assert math.isnan(compute_recall_at_false_positive_rate(scores, is_error, 0.05))
    assert [len(axis) for axis in compute_precision_coverage_curve(scores, is_error)] == [0, 0]
