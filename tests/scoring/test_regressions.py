"""The regression test's exact p-values, false rejection rate and power."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest

from groundsteer.scoring.defects import Defect, DefectChange
from groundsteer.scoring.regressions import SIGNIFICANCE_LEVEL, assess_regressions

# Keyed by regressions minus fixes.
CHANGES = {
    1: DefectChange.between(set(), {Defect.REPETITION}),
    0: DefectChange.between(set(), set()),
    -1: DefectChange.between({Defect.REPETITION}, set()),
}
IMAGE_COUNT, COMPLETIONS_PER_IMAGE, SIMULATION_COUNT = 250, 3, 300
IMAGE_PATHS = [Path(str(index)) for index in range(IMAGE_COUNT)]


def run_test(rows, control_rows=None):
    """Each row has the keys of CHANGES for one image's completions."""
    paths = [path for path, row in zip(IMAGE_PATHS, rows) for _ in row]
    changes = [CHANGES[value] for row in rows for value in row]
    control_changes = control_rows and [CHANGES[value] for row in control_rows for value in row]
    return assess_regressions(paths, changes, control_changes)


def simulate_rejection_rate(rates, control_rates=None, is_correlated=False):
    """The rates are (regression, fix). If `is_correlated`, an image's completions all change alike."""
    rng = np.random.default_rng(0)

    def sample_rows(regression_rate, fix_rate):
        shape = IMAGE_COUNT, 1 if is_correlated else COMPLETIONS_PER_IMAGE
        values = rng.choice([1, -1, 0], shape, p=[regression_rate, fix_rate, 1 - regression_rate - fix_rate])
        return np.broadcast_to(values, (IMAGE_COUNT, COMPLETIONS_PER_IMAGE)).tolist()

    return np.mean(
        [
            run_test(sample_rows(*rates), control_rates and sample_rows(*control_rates)).is_significant
            for _ in range(SIMULATION_COUNT)
        ]
    )


@pytest.mark.parametrize(
    ("regressed_count", "fixed_count", "is_significant"),
    [(1, 0, False), (4, 0, False), (5, 0, True), (0, 9, False), (12, 8, False), (30, 10, True)],
)
def test_one_completion_per_image_gives_mcnemars_exact_test(regressed_count, fixed_count, is_significant):
    test = run_test([[1]] * regressed_count + [[-1]] * fixed_count + [[0]] * 50)
    expected = binomtest(regressed_count, regressed_count + fixed_count, alternative="greater").pvalue
    assert (test.regressed_count, test.fixed_count) == (regressed_count, fixed_count)
    assert test.p_value == pytest.approx(expected) and test.is_significant == is_significant


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.lists(st.sampled_from(list(CHANGES)), max_size=4), max_size=7))
def test_the_p_value_equals_that_of_enumerating_every_sign(rows):
    sums = list(map(sum, rows))
    totals = [np.dot(signs, sums) for signs in product((1, -1), repeat=len(rows))]
    assert run_test(rows).p_value == pytest.approx(np.mean(np.array(totals) >= sum(sums)))


def test_fixes_in_the_control_do_not_count_against_a_setting():
    assert run_test([[0]] * 20, [[-1]] * 20).p_value == 1


@pytest.mark.parametrize(
    ("rates", "control_rates", "is_correlated"),
    [
        ((0.002, 0.002), None, False),
        ((0.05, 0.05), None, False),
        ((0.05, 0.05), None, True),
        # Noise that only regresses, such as a language that differs from the first plain run's.
        ((0.04, 0.01), (0.04, 0.01), False),
    ],
)
def test_a_harmless_setting_is_rarely_rejected(rates, control_rates, is_correlated):
    assert simulate_rejection_rate(rates, control_rates, is_correlated) <= SIGNIFICANCE_LEVEL


@pytest.mark.parametrize(
    ("rates", "control_rates", "min_power"),
    [((0.03, 0.01), None, 0.8), ((0.05, 0.01), None, 0.99), ((0.05, 0.01), (0.01, 0.01), 0.95)],
)
def test_a_harmful_setting_is_usually_rejected(rates, control_rates, min_power):
    assert simulate_rejection_rate(rates, control_rates) >= min_power
