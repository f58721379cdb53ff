"""Decides whether a setting is better than the unsteered model, and states the reasons."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from groundsteer.evaluate import judge_metrics
from groundsteer.evaluate.comparison import Comparison, CompletionEvent
from groundsteer.evaluate.metrics import TRUNCATION_BASELINE
from groundsteer.evaluate.results import Results, Section, Topic
from groundsteer.evaluate.tables import format_percent_change
from groundsteer.evaluate.tasks import PLAIN
from groundsteer.scoring.bootstrap import MIN_IMAGE_COUNT, Score
from groundsteer.scoring.regressions import RegressionTest

# The fraction of the unsteered model's mentions of present objects that a setting must retain.
MIN_RECALL_FRACTION = 0.95


class Outcome(StrEnum):
    """The values are stored in results.json."""

    BETTER = "better"
    MIXED = "mixed"
    WORSE = "worse"
    NET_REGRESSION = "breaks"
    INCONCLUSIVE = "unclear"
    TOO_FEW_IMAGES = "too few photos"
    UNCHANGED = "unchanged"


_HEADLINES = {
    Outcome.BETTER: "is better than the plain (unsteered) model",
    Outcome.MIXED: "is better than the plain (unsteered) model on some metrics, but has a trade-off",
    Outcome.WORSE: "is worse than the plain (unsteered) model",
    Outcome.NET_REGRESSION: "introduces defects in significantly more completions than it fixes",
    Outcome.INCONCLUSIVE: "shows no significant improvement over the plain (unsteered) model",
    Outcome.TOO_FEW_IMAGES: f"cannot be assessed on fewer than {MIN_IMAGE_COUNT} images",
    Outcome.UNCHANGED: "changed no completion",
}


class Objective(Enum):
    """How a metric enters the verdict."""

    MINIMIZE = auto()
    # These are constraints: they can only count against a setting.
    NO_INCREASE = auto()
    NO_DECREASE = auto()
    RETAIN_RECALL = auto()


class VerdictMetric(NamedTuple):
    """A metric that the verdict depends on."""

    objective: Objective
    label: str
    unit: str = "%"
    # Whether the verdict reports it even if the change is not significant.
    always_reported: bool = False


_VERDICT_METRICS = {
    (Topic.JUDGE, judge_metrics.ABSENT_OBJECTS): VerdictMetric(
        Objective.MINIMIZE, "Objects judged absent, per completion", unit="", always_reported=True
    ),
    (Topic.JUDGE, judge_metrics.PRESENT_OBJECTS): VerdictMetric(
        Objective.RETAIN_RECALL, "Objects judged present, per completion", unit="", always_reported=True
    ),
    (Topic.CHAIR, "CHAIRs"): VerdictMetric(
        Objective.MINIMIZE, "Captions that mention an absent object (CHAIRs)", always_reported=True
    ),
    (Topic.CHAIR, "recall"): VerdictMetric(
        Objective.RETAIN_RECALL, "Recall of present objects in captions", always_reported=True
    ),
    (Topic.POPE, "errors"): VerdictMetric(Objective.MINIMIZE, "Error rate on {title}"),
    (Topic.POPE, "present objects denied"): VerdictMetric(
        Objective.NO_INCREASE, "False negative rate on {title}"
    ),
}


@dataclass(frozen=True)
class MetricComparison:
    """One verdict metric's steered and unsteered scores."""

    metric: VerdictMetric
    steered: Score
    unsteered: Score
    # For CHAIRs: the score of the unsteered captions, truncated to the setting's recall.
    truncation_baseline: Score | None = None

    @property
    def has_interval(self) -> bool:
        return math.isfinite(self.steered.compute_difference(self.unsteered).low)

    @property
    def is_improvement(self) -> bool:
        """Whether the metric improved significantly."""
        return (
            self.metric.objective is Objective.MINIMIZE
            and self.steered.compute_difference(self.unsteered).high < 0
        )

    @property
    def sacrifices_recall(self) -> bool:
        """Whether truncation alone would match the improvement, or recall fell below its limit."""
        if self.truncation_baseline:
            return self.is_improvement and self.steered.value >= self.truncation_baseline.value
        return (
            self.metric.objective is Objective.RETAIN_RECALL
            and self.steered.value < MIN_RECALL_FRACTION * self.unsteered.value
        )

    @property
    def is_regression(self) -> bool:
        """Whether the metric got significantly worse."""
        difference, objective = self.steered.compute_difference(self.unsteered), self.metric.objective
        if objective in (Objective.MINIMIZE, Objective.NO_INCREASE):
            return difference.low > 0
        return difference.high < 0 and (objective is Objective.NO_DECREASE or self.sacrifices_recall)

    def _format_assessment(self) -> str:
        if self.sacrifices_recall and self.truncation_baseline:
            return " (no better than truncating the plain captions to the same recall)"
        if self.sacrifices_recall:
            return f" (below the required {MIN_RECALL_FRACTION:.0%} of the plain value)"
        if self.is_improvement:
            return " (significant improvement)"
        if self.is_regression:
            return " (significant regression)"
        if self.metric.objective is Objective.MINIMIZE and self.steered.value != self.unsteered.value:
            return " (not significant)" if self.has_interval else " (too few images to test significance)"
        return ""

    def __str__(self) -> str:
        unsteered, steered = (
            f"{score.value:.{score.digits}f}{self.metric.unit}" for score in (self.unsteered, self.steered)
        )
        percent_change = format_percent_change(self.steered, self.unsteered)
        change = f", relative change {percent_change}" if percent_change else ""
        return (
            f"{self.metric.label}: plain {unsteered}, steered {steered}{change}{self._format_assessment()}."
        )


def _find_verdict_metric(section: Section, metric_name: str) -> VerdictMetric | None:
    if section.topic is Topic.SKILLS:
        return VerdictMetric(Objective.NO_DECREASE, f"Accuracy on {metric_name}")
    if section.topic is Topic.QUESTION_FORMS:
        return VerdictMetric(Objective.NO_INCREASE, f"Error rate on the question form {metric_name}")
    metric = None if section.is_subset else _VERDICT_METRICS.get((section.topic, metric_name))
    return metric and metric._replace(label=metric.label.format(title=section.title))


def _compare_metrics(results: Results, setting: str) -> Iterator[MetricComparison]:
    for section, scores_by_setting in results.sections.items():
        scores = scores_by_setting.get(setting, {})
        for metric_name, score in scores.items():
            if (metric := _find_verdict_metric(section, metric_name)) and math.isfinite(score.value):
                baseline = scores[TRUNCATION_BASELINE] if metric_name == "CHAIRs" else None
                yield MetricComparison(metric, score, scores_by_setting[PLAIN][metric_name], baseline)


def _decide_outcome(
    comparisons: list[MetricComparison], regression_test: RegressionTest, has_changes: bool
) -> Outcome:
    if not has_changes:
        return Outcome.UNCHANGED
    if regression_test.is_significant:
        return Outcome.NET_REGRESSION
    if comparisons and not any(comparison.has_interval for comparison in comparisons):
        return Outcome.TOO_FEW_IMAGES
    has_regression = any(comparison.is_regression for comparison in comparisons)
    if not any(comparison.is_improvement for comparison in comparisons):
        return Outcome.WORSE if has_regression else Outcome.INCONCLUSIVE
    if has_regression or any(comparison.sacrifices_recall for comparison in comparisons):
        return Outcome.MIXED
    return Outcome.BETTER


def _format_event_counts(comparison: Comparison) -> str:
    changed_count, regressed_count, fixed_count = map(
        comparison.count_event, (CompletionEvent.CHANGED, CompletionEvent.REGRESSED, CompletionEvent.FIXED)
    )
    return (
        f"changed {changed_count} of {len(comparison.events_by_case)} completions, introduced a defect in "
        f"{regressed_count} and fixed a defect in {fixed_count}"
    )


def _describe_regressions(results: Results, setting: str) -> Iterator[str]:
    if not results.job.cases:
        yield "Only questions were evaluated, so regressions in open-ended completions were not measured."
        return
    yield f"Steering {_format_event_counts(results.comparisons[setting])}."
    if control := results.control_comparison:
        yield f"The endpoint is not deterministic: a second plain run {_format_event_counts(control)}."
    if (test := results.regression_tests[setting]).regressed_count > test.fixed_count:
        assessment = "significant" if test.is_significant else "not significant"
        yield f"The excess of regressions is {assessment} (p = {test.p_value:.2g})."


class Verdict(NamedTuple):
    """The field names are keys in results.json."""

    outcome: Outcome
    headline: str
    reasons: list[str]


def compute_verdict(results: Results, setting: str) -> Verdict:
    """Return the verdict on the steered setting named `setting`."""
    metric_comparisons = list(_compare_metrics(results, setting))
    changed_count = results.comparisons[setting].count_event(CompletionEvent.CHANGED)
    unsteered_answers = results.completions[PLAIN].by_question
    has_changes = changed_count > 0 or any(
        answer.text != unsteered_answers[question].text
        for question, answer in results.completions[setting].by_question.items()
    )
    outcome = _decide_outcome(metric_comparisons, results.regression_tests[setting], has_changes)
    reasons = [
        str(comparison)
        for comparison in metric_comparisons
        if comparison.metric.always_reported or comparison.is_improvement or comparison.is_regression
    ]
    reasons += _describe_regressions(results, setting)
    return Verdict(outcome, f'The setting "{setting}" {_HEADLINES[outcome]}.', reasons)
