"""The criteria for ranking and recommending a setting."""

from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from groundsteer.calibrate import recommendation
from groundsteer.calibrate.fit import Hyperparameters
from groundsteer.calibrate.strength_search import select_strengths
from groundsteer.calibrate.validation import Trial, TrialMetric
from groundsteer.scoring.bootstrap import Score
from groundsteer.scoring.regressions import RegressionTest
from tests.models import create_random_profile


def build_trial(absent=0.5, present=1.0, wrong=1.0, denied=1.0, image_count=200, **fields):
    """Return a trial in which steering multiplies the mean of each metric by its argument."""
    rng, paths = np.random.default_rng(0), [Path(str(index)) for index in range(image_count)]
    plain, steered = {}, {}
    for metric, factor in zip(TrialMetric, (absent, present, wrong, denied)):
        counts = rng.poisson(2, image_count)
        plain[metric] = Score.from_rows(paths, counts)
        steered[metric] = Score.from_rows(
            paths, counts * factor + rng.permutation([-0.5, 0.5] * (image_count // 2))
        )
    return Trial("setting", plain, steered, **fields)


@pytest.fixture
def finalists():
    methods = {"both": {"guard": {}, "revis": {}}, "guard": {"guard": {}}, "revis": {"revis": {}}}
    layers = {"guard": [1], "revis": [2]}
    return {
        name: create_random_profile("m", layers, recommendation=recommended)
        for name, recommended in methods.items()
    }


def test_the_first_improving_finalist_is_returned_with_its_recommendation(finalists):
    trials = {
        "both": build_trial(regression_test=RegressionTest(9, 1, p_value=0.01)),
        "guard": build_trial(
            regression_test=RegressionTest(1, 0, p_value=0.5), activation_rates={"guard": 0.2}
        ),
        "revis": build_trial(0.1),
    }
    metadata = recommendation.select_recommendation(finalists, trials.get).metadata
    assert metadata.recommendation == finalists["guard"].metadata.recommendation
    assert [row["verdict"] for row in metadata.evidence["decision"]] == [
        "regresses more completions than it fixes",
        "helps",
    ]
    assert metadata.expected_rates == {"guard": 0.2}


@pytest.mark.parametrize(
    ("fields", "verdict"),
    [
        ({"regression_test": RegressionTest(5, 0, p_value=0.03)}, "regresses more completions than it fixes"),
        ({"present": 0.85}, "mentions fewer present objects"),
        ({"denied": 1.2}, "more present things denied in 100"),
        ({"wrong": 1.2}, "more wrong answers in 100"),
        ({"absent": 1.2, "wrong": 0.5}, "more absent things in 100 replies"),
        ({"absent": 0.99}, "no clear gain"),
        ({"image_count": 4}, "no clear gain"),
    ],
)
def test_a_regression_or_an_insignificant_gain_empties_the_recommendation(finalists, fields, verdict):
    metadata = recommendation.select_recommendation(finalists, lambda _: build_trial(**fields)).metadata
    assert not metadata.recommendation.get_enabled() and "guard" in metadata.methods
    assert [row["verdict"] for row in metadata.evidence["decision"]] == [verdict] * 3


@pytest.mark.parametrize(
    ("harmful_count", "mgap_alpha", "revis_settings"),
    [(0, 1.0, (1.6, -0.2)), (2, 0.25, (1.6, 0.24)), (4, 0.1, (0.4, 0.24))],
)
def test_mgap_and_revis_get_the_strongest_settings_that_help(
    finalists, harmful_count, mgap_alpha, revis_settings
):
    trial_counts = Counter()

    def run_trial(name, get_profile):
        (method,) = get_profile(None).metadata.recommendation.get_enabled()
        trial_counts[method] += 1
        is_harmful = trial_counts[method] <= harmful_count
        # Both lose recall, which only a significant gain justifies.
        return build_trial(absent=1 if is_harmful else 0.5, present=0.95, activation_rates={method: 0.5})

    metadata = select_strengths(finalists["guard"], SimpleNamespace(run_trial=run_trial)).metadata
    assert metadata.mgap.alpha == mgap_alpha
    assert (metadata.revis.alpha, metadata.revis.threshold) == pytest.approx(revis_settings)
    assert metadata.recommendation == finalists["guard"].metadata.recommendation
    assert metadata.expected_rates == {"mgap": 0.5, "revis": 0.5}
    assert len(metadata.evidence["MGAP and REVIS"]) == trial_counts.total()


def test_harmless_settings_need_no_gain(finalists):
    validation_set = SimpleNamespace(run_trial=lambda *_: build_trial(absent=1))
    metadata = select_strengths(finalists["guard"], validation_set).metadata
    assert (metadata.mgap.alpha, metadata.revis.alpha) == (1.0, 1.6)


def test_settings_that_preserve_recall_are_ranked_by_gain():
    trials = {
        "small gain": build_trial(0.8),
        "low recall": build_trial(0.1, 0.9),
        "large gain": build_trial(0.5, 0.98),
        "no gain": build_trial(1.1),
        "more recall": build_trial(0.51, 1.02),
    }
    assert recommendation.rank_settings(trials) == ["more recall", "large gain", "small gain"]


@pytest.mark.parametrize(
    ("hyperparameters", "expected"),
    [
        (Hyperparameters(2, 0.4), "guard strength 2 + retract threshold 0.4"),
        (Hyperparameters(0, 0.85, is_quantile=True), "retract quantile 0.85"),
        (Hyperparameters(2, None), "guard strength 2"),
        (Hyperparameters(0, 0.4), "retract threshold 0.4"),
        (Hyperparameters(0, None), "guard on yes/no questions only"),
    ],
)
def test_a_trial_name_states_each_enabled_method_and_its_parameter(hyperparameters, expected):
    assert str(hyperparameters) == expected
