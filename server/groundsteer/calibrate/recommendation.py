"""Step 6: decides from trials which setting, if any, runs by default."""

import math
from collections.abc import Callable

from calibration_artifacts.profile import Profile
from calibration_artifacts.settings import Methods
from groundsteer.calibrate.validation import Trial, TrialMetric
from groundsteer.scoring.bootstrap import Estimate, Score

# Limits on the loss of present objects, in percent of the plain model's count. Even 400 images measure it
# only to within a few percent, so a setting fails if its whole confidence interval is beyond the first limit,
# or its point estimate is beyond the second.
MAX_SIGNIFICANT_RECALL_LOSS = 5
MAX_ESTIMATED_RECALL_LOSS = 9
# Ranking uses a stricter limit, because selecting the best trial biases its estimate.
MAX_RANKING_RECALL_LOSS = 4
# In the ranking, losing a present object costs this fraction of mentioning an absent one.
PRESENT_OBJECT_WEIGHT = 0.5
OBJECT_METRICS = TrialMetric.ABSENT_OBJECTS, TrialMetric.PRESENT_OBJECTS
# A decrease in one of these counts as a gain.
TARGET_METRICS = TrialMetric.ABSENT_OBJECTS, TrialMetric.WRONG_ANSWERS


def _compute_percent_change(trial: Trial, metric: TrialMetric) -> Estimate:
    return trial.steered[metric].compute_percent_change(trial.plain[metric])


def find_regressions(trial: Trial) -> list[str]:
    """Return a description of each way in which the steered model is worse than the plain one."""
    regressions = []
    if trial.regression_test.is_significant:
        regressions.append("regresses more completions than it fixes")
    recall_change = _compute_percent_change(trial, TrialMetric.PRESENT_OBJECTS)
    if recall_change.high < -MAX_SIGNIFICANT_RECALL_LOSS or recall_change.value < -MAX_ESTIMATED_RECALL_LOSS:
        regressions.append("mentions fewer present objects")
    error_metrics = sorted(trial.steered.keys() & {*TARGET_METRICS, TrialMetric.FALSE_NEGATIVES})
    return regressions + [
        f"more {metric}" for metric in error_metrics if _compute_percent_change(trial, metric).low > 0
    ]


def is_improvement(trial: Trial) -> bool:
    """Whether there is no regression, and a gain whose 95% confidence interval excludes zero."""
    return not find_regressions(trial) and any(
        _compute_percent_change(trial, metric).high < 0
        for metric in TARGET_METRICS
        if metric in trial.steered
    )


def preserves_recall(trial: Trial) -> bool:
    return _compute_percent_change(trial, TrialMetric.PRESENT_OBJECTS).value >= -MAX_RANKING_RECALL_LOSS


def _compute_cost(trial: Trial) -> float:
    absent, present = (trial.steered[metric].value for metric in OBJECT_METRICS)
    return absent - PRESENT_OBJECT_WEIGHT * present


def rank_settings[Setting](trials: dict[Setting, Trial]) -> list[Setting]:
    """Return the settings that preserve recall and reduce absent objects, best first."""
    settings = [
        setting
        for setting, trial in trials.items()
        if preserves_recall(trial) and _compute_percent_change(trial, TrialMetric.ABSENT_OBJECTS).value < 0
    ]
    return sorted(settings, key=lambda setting: _compute_cost(trials[setting]))


def select_recommendation[Setting](
    finalists: dict[Setting, Profile], run_trial: Callable[[Setting], Trial]
) -> Profile:
    """Return the first finalist that is an improvement, or else the first with an empty recommendation."""
    rows = []
    for setting, profile in finalists.items():
        trial = run_trial(setting)
        rows.append(build_evidence_row(trial))
        if is_improvement(trial):
            return profile.with_metadata(expected_rates=trial.activation_rates, evidence={"decision": rows})
    return next(iter(finalists.values())).with_metadata(recommendation=Methods(), evidence={"decision": rows})


def format_change(plain: Score, steered: Score) -> str:
    """Format as "plain 16.7, steered 8.3, -50% [-71, -20]". The brackets are the change's 95% interval."""
    percent, low, high = steered.compute_percent_change(plain)
    interval = f" [{low:+.0f}, {high:+.0f}]" if math.isfinite(low) else ""
    change = f", {percent:+.0f}%{interval}" if math.isfinite(percent) else ""
    return f"plain {plain.value:.1f}, steered {steered.value:.1f}{change}"


def build_evidence_row(trial: Trial) -> dict[str, str]:
    """Return a row of the `trials` or `decision` table in the profile's evidence."""
    row = {"setting": trial.name}
    for metric, score in trial.steered.items():
        row[metric.value] = format_change(trial.plain[metric], score)
    verdict = "; ".join(find_regressions(trial)) or ("helps" if is_improvement(trial) else "no clear gain")
    test = trial.regression_test
    return row | {"broken": str(test.regressed_count), "mended": str(test.fixed_count), "verdict": verdict}
