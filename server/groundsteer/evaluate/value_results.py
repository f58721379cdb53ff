"""Arranges the value tasks' replies into tables, notes and a JSON Lines file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from groundsteer.evaluate.metrics import ClassFilter, is_any_class, is_not_person
from groundsteer.evaluate.scored_values import ScoredReply
from groundsteer.evaluate.value_metrics import Detections, score_detections
from groundsteer.evaluate.value_runner import DEFAULT_SETTING, VERIFY_SETTING, ScoredReplies
from groundsteer.evaluate.value_tasks import ValueTask
from groundsteer.scoring.bootstrap import Score, Scores

VALUE_FILE_NAME = "values.jsonl"
# Appended to a setting's name, for the column of the logprob baseline on that setting's replies.
BASELINE_SUFFIX = ": logprob baseline"


class ValueTable(NamedTuple):
    task: ValueTask
    title: str
    # The first table of each task is plotted.
    is_primary: bool
    detections_by_column: dict[str, Detections]

    def score_columns(self) -> dict[str, Scores]:
        """Return the metrics of each column, and each setting's paired AUC difference from its baseline."""
        columns = {
            column: score_detections(self.task, detections)
            for column, detections in self.detections_by_column.items()
        }
        for column, scores in columns.items():
            if baseline := columns.get(column + BASELINE_SUFFIX):
                scores["AUC minus baseline"] = Score(scores["AUC"].values - baseline["AUC"].values, digits=3)
        return columns


def _collect_columns(
    task: ValueTask, replies_by_setting: dict[str, list[ScoredReply]], class_filter: ClassFilter
) -> dict[str, Detections]:
    columns = {}
    for setting, replies in replies_by_setting.items():
        columns[setting] = Detections.from_replies(replies, class_filter, is_probability=True)
        if task is not ValueTask.PREMISES:
            columns[setting + BASELINE_SUFFIX] = Detections.from_replies(
                replies, class_filter, is_probability=False
            )
    return columns


def build_value_tables(scored_replies: ScoredReplies, selected_classes: set[str]) -> Iterator[ValueTable]:
    """Yield one table for FIELDS. The other tasks get one without person, and one for each other filter."""
    object_filters: dict[str, ClassFilter] = {
        ", without person": is_not_person,
        ", with person": is_any_class,
    }
    if selected_classes:
        object_filters[", chosen classes"] = selected_classes.__contains__
    for task, replies_by_setting in scored_replies.items():
        filters: dict[str, ClassFilter] = {"": is_any_class} if task is ValueTask.FIELDS else object_filters
        for index, (suffix, class_filter) in enumerate(filters.items()):
            columns = _collect_columns(task, replies_by_setting, class_filter)
            yield ValueTable(task, task.capitalize() + suffix, index == 0, columns)


def build_value_caveats(scored_replies: ScoredReplies) -> Iterator[str]:
    """Yield a note for each missing column, and for each task with truncated JSON."""
    for task, replies_by_setting in scored_replies.items():
        replies = replies_by_setting[VERIFY_SETTING]
        if task is ValueTask.PREMISES:
            yield (
                "Premises are always scored by a verification query. They have no logprob baseline, because "
                "their tokens are in the prompt."
            )
        elif DEFAULT_SETTING not in replies_by_setting:
            yield (
                f"The task `{task}` has only the setting `{VERIFY_SETTING}`: the server reports "
                "`calibrated: false`, so verification queries always run."
            )
        if task.is_json and (truncated_count := sum(not reply.completion.finished for reply in replies)):
            yield (
                f"{truncated_count} of the {len(replies)} replies of the task `{task}` reached their token "
                "limit. Only their complete values are counted."
            )


def write_scored_values(path: Path, scored_replies: ScoredReplies) -> None:
    """Write one JSON line for each value of each task and setting."""
    records = (
        {
            "task": task,
            "setting": setting,
            "image": str(reply.case.path),
            **value._asdict(),
            "prompt": reply.case.prompt.text,
            "reply": reply.completion.text,
        }
        for task, replies_by_setting in scored_replies.items()
        for setting, replies in replies_by_setting.items()
        for reply in replies
        for value in reply.values
    )
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records), encoding="utf-8")
