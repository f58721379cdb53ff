"""The report's charts, drawn from the same scores as its tables."""

from matplotlib.axes import Axes

from groundsteer.evaluate import judge_metrics
from groundsteer.evaluate.metrics import SHIFT_BASELINE, TRUNCATION_BASELINE, TruncationPoint
from groundsteer.evaluate.results import Results, Topic
from groundsteer.evaluate.tasks import PLAIN
from groundsteer.evaluate.value_results import BASELINE_SUFFIX, ValueTable
from groundsteer.reports import html
from groundsteer.scoring.bootstrap import Score, Scores
from groundsteer.scoring.detection import compute_precision_coverage_curve


def _compute_error_bar(score: Score) -> list[list[float]]:
    value, low, high = score.estimate()
    return [[abs(value - low)], [abs(high - value)]]


def _plot_settings(axes: Axes, scores_by_setting: dict[str, Scores], x_metric: str, y_metric: str) -> None:
    for setting, scores in scores_by_setting.items():
        axes.errorbar(
            scores[x_metric].value,
            scores[y_metric].value,
            _compute_error_bar(scores[y_metric]),
            fmt="o",
            capsize=3,
            label=html.escape_plot_text(setting),
        )


def _plot_judged_objects(scores_by_setting: dict[str, Scores]) -> Axes:
    axes = html.create_figure(
        "Objects per completion (lower right is better)", "Judged present", "Judged absent"
    )
    _plot_settings(axes, scores_by_setting, judge_metrics.PRESENT_OBJECTS, judge_metrics.ABSENT_OBJECTS)
    return axes


def _plot_chair(scores_by_setting: dict[str, Scores], curve: list[TruncationPoint]) -> Axes:
    axes = html.create_figure("CHAIRs versus recall (lower right is better)", "Recall (%)", "CHAIRs (%)")
    recalls = [scores["recall"].value for scores in scores_by_setting.values()]
    points = [point for point in curve if point.recall >= min(recalls) / 2]
    # A step plot, because a recall between two points needs the larger token limit.
    axes.step(
        [point.recall for point in points],
        [point.chair_s.value for point in points],
        ":",
        where="pre",
        color="grey",
        label="plain, truncated",
    )
    baselines = [scores[TRUNCATION_BASELINE].value for scores in scores_by_setting.values()]
    axes.plot(recalls, baselines, "x", color="grey", label="plain, truncated to each setting's recall")
    if len(scores_by_setting) > 2:
        chair_values = [scores["CHAIRs"].value for scores in scores_by_setting.values()]
        axes.plot(*zip(*sorted(zip(recalls, chair_values))), color="black", linewidth=1, label="settings")
    _plot_settings(axes, scores_by_setting, "recall", "CHAIRs")
    return axes


def _plot_pope(title: str, scores_by_setting: dict[str, Scores]) -> Axes:
    axes = html.create_figure(html.escape_plot_text(title), "Accuracy (%)", "")
    accuracies = [(setting, scores["accuracy"]) for setting, scores in scores_by_setting.items()]
    if shift_baseline := scores_by_setting[PLAIN].get(SHIFT_BASELINE):
        accuracies.append(("best constant shift", shift_baseline))
    for label, score in accuracies:
        error_bar = _compute_error_bar(score)
        axes.errorbar([score.value], [html.escape_plot_text(label)], xerr=error_bar, fmt="o", capsize=3)
    axes.invert_yaxis()
    return axes


def _plot_precision_coverage(table: ValueTable) -> Axes:
    axes = html.create_figure(
        f"{table.title} (higher is better)", "Coverage: values kept (%)", "Precision: correct among kept (%)"
    )
    for column, detections in table.detections_by_column.items():
        coverage, precision = compute_precision_coverage_curve(detections.scores, detections.is_error)
        line_style = ":" if column.endswith(BASELINE_SUFFIX) else "-"
        # The marker at full coverage keeps a curve of one point visible.
        markers = [-1] if len(coverage) else None
        axes.plot(100 * coverage, 100 * precision, line_style, marker=".", markevery=markers, label=column)
    axes.set_xlim(0, 102)
    return axes


def build_plots(results: Results) -> list[Axes]:
    """Return a chart for each judge, CHAIR and POPE section, and for each value task."""
    plots = []
    for section, scores_by_setting in results.sections.items():
        if section.is_subset:
            continue
        if section.topic is Topic.JUDGE:
            plots.append(_plot_judged_objects(scores_by_setting))
        elif section.topic is Topic.CHAIR:
            plots.append(_plot_chair(scores_by_setting, results.truncation_curve))
        elif section.topic is Topic.POPE:
            plots.append(_plot_pope(section.title, scores_by_setting))
    return plots + [_plot_precision_coverage(table) for table in results.value_tables if table.is_primary]
