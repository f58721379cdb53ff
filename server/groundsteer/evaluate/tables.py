"""Formats the results as text tables."""

import math

from groundsteer.evaluate.comparison import UNSTEERED_EVENTS, CompletionEvent
from groundsteer.evaluate.results import Results, Topic
from groundsteer.evaluate.tasks import PLAIN, PromptGroup
from groundsteer.scoring.bootstrap import Score


def format_percent_change(score: Score, unsteered: Score) -> str:
    """Format the relative change and its interval as "-32% [-45, -18]". Return "" if it is undefined."""
    value, low, high = score.compute_percent_change(unsteered)
    interval = f" [{low:+.0f}, {high:+.0f}]" if math.isfinite(low) else ""
    return f"{value:+.0f}%{interval}" if math.isfinite(value) else ""


def _format_cell(score: Score | None, unsteered: Score | None, has_percent_change: bool) -> str:
    """Format the value and, on a second line, its difference from `unsteered` or else its interval."""
    if score is None or not math.isfinite(score.value):
        return ""
    baseline = unsteered if unsteered and math.isfinite(unsteered.value) else None
    estimate = score.compute_difference(baseline) if baseline else score.estimate()
    format_spec = f"{'+' if baseline else ''}.{score.digits}f"
    second_line = [f"{estimate.value:{format_spec}}"] if baseline else []
    if math.isfinite(estimate.low):
        second_line.append(f"[{estimate.low:{format_spec}}, {estimate.high:{format_spec}}]")
    third_line = format_percent_change(score, baseline) if baseline and has_percent_change else ""
    return f"{score.value:.{score.digits}f}\n{' '.join(second_line)}\n{third_line}".strip()


def build_tables(results: Results) -> dict[str, list[list[str]]]:
    """Return the rows of each table, keyed by title. The first row is the header."""
    tables = {}
    for section, scores_by_setting in results.sections.items():
        rows = [["", *scores_by_setting]]
        for metric in dict.fromkeys(metric for scores in scores_by_setting.values() for metric in scores):
            unsteered = scores_by_setting.get(PLAIN, {}).get(metric)
            has_percent_change = section.topic is Topic.CHAIR and metric.startswith(("CHAIR", "recall"))
            cells = [
                _format_cell(scores.get(metric), None if setting == PLAIN else unsteered, has_percent_change)
                for setting, scores in scores_by_setting.items()
            ]
            rows.append([metric, *cells])
        tables[section.title] = rows
    for setting, counts_by_kind in results.count_events_by_kind().items():
        columns = ["replies", *(UNSTEERED_EVENTS if setting == PLAIN else CompletionEvent)]
        tables[f"{PromptGroup.PROMPT_SUITE} by kind: {setting} (counts)"] = [
            ["", *columns],
            *(
                [kind, *(str(counts[column]) for column in columns)]
                for kind, counts in counts_by_kind.items()
            ),
        ]
    return tables
