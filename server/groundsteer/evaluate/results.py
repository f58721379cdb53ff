"""Scores every setting, section by section, and compares each with the unsteered model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from groundsteer.datasets.prompt_suite import PromptCase
from groundsteer.datasets.questions import SKILLS, Question
from groundsteer.evaluate import claim_metrics, metrics
from groundsteer.evaluate.comparison import UNSTEERED_EVENTS, Comparison, CompletionEvent
from groundsteer.evaluate.completions import CompletionSet
from groundsteer.evaluate.judge_metrics import JudgeResults
from groundsteer.evaluate.metrics import Caption, TruncationPoint, is_not_person
from groundsteer.evaluate.tasks import PLAIN, EvaluationJob, PromptGroup
from groundsteer.evaluate.value_results import build_value_tables
from groundsteer.evaluate.value_runner import ScoredReplies
from groundsteer.scoring.bootstrap import Estimate, Score, Scores
from groundsteer.scoring.regressions import RegressionTest, assess_regressions

# Maps a metric to a baseline that is stronger than the unsteered model.
BASELINE_BY_METRIC = {"CHAIRs": metrics.TRUNCATION_BASELINE, "accuracy": metrics.SHIFT_BASELINE}

# Maps "value", "difference" and so on to [value, low, high].
type ScoreJson = dict[str, list[float | None]]


class Topic(Enum):
    """The type of a section, which selects its chart, glossary terms and role in the verdict."""

    JUDGE = auto()
    CHAIR = auto()
    COMPLETIONS = auto()
    CLAIMS = auto()
    POPE = auto()
    SKILLS = auto()
    QUESTION_FORMS = auto()
    VALUES = auto()


@dataclass(frozen=True)
class Section:
    """One table of the report."""

    title: str
    topic: Topic
    # Whether it covers a subset of another section's data. The verdict and the charts skip such sections.
    is_subset: bool = False


def _serialize_estimate(estimate: Estimate) -> list[float | None]:
    return [round(value, 4) if math.isfinite(value) else None for value in estimate]


class Results:
    """All scores of an evaluation. `completions` and `comparisons` are keyed by setting name."""

    def __init__(
        self,
        job: EvaluationJob,
        completions: dict[str, CompletionSet],
        judge_results: JudgeResults | None = None,
        scored_replies: ScoredReplies | None = None,
        control: CompletionSet | None = None,
    ) -> None:
        self.job, self.completions, self.judge_results = job, completions, judge_results
        self.comparisons = {
            setting: Comparison(completions[setting], completions[PLAIN]) for setting in completions
        }
        self.control_comparison = Comparison(control, completions[PLAIN]) if control else None
        self.regression_tests = {setting: self._assess_regressions(setting) for setting in job.steered}
        # Keyed by section, then setting. A setting may lack a section or a metric that another has.
        self.sections: dict[Section, dict[str, Scores]] = {}
        for setting in completions:
            for section, scores in (*self._score_prompt_groups(setting), *self._score_questions(setting)):
                self.sections.setdefault(section, {}).setdefault(setting, {}).update(scores)
        self.scored_replies = scored_replies or {}
        self.value_tables = list(build_value_tables(self.scored_replies, job.classes))
        for table in self.value_tables:
            self.sections[Section(table.title, Topic.VALUES)] = table.score_columns()

    def _assess_regressions(self, setting: str) -> RegressionTest:
        changes_by_case, control = self.comparisons[setting].changes_by_case, self.control_comparison
        return assess_regressions(
            [case.path for case in changes_by_case],
            list(changes_by_case.values()),
            [control.changes_by_case[case] for case in changes_by_case] if control else None,
        )

    def _build_captions(self, setting: str) -> list[Caption]:
        job, completions = self.job, self.completions[setting].by_case
        index_by_path = {path: index for index, path in enumerate(job.labelled_images)}
        return [
            completions[case].to_caption(
                job.labelled_images[case.path], job.lexicon, index_by_path[case.path]
            )
            for case in job.cases[PromptGroup.CAPTIONS]
        ]

    @cached_property
    def truncation_curve(self) -> list[TruncationPoint]:
        """CHAIRs and recall of the unsteered captions at increasing token limits."""
        return metrics.compute_truncation_curve(self._build_captions(PLAIN), self.job.lexicon)

    def _score_prompt_groups(self, setting: str) -> Iterator[tuple[Section, Scores]]:
        job, completions, judge_results = self.job, self.completions[setting], self.judge_results
        if judge_results and job.cases:
            section = Section("Judged things", Topic.JUDGE)
            yield section, judge_results.score_completions(job.all_cases, completions)
        for group, cases in job.cases.items():
            if judge_results and len(job.cases) > 1:
                section = Section(f"Judged things, {group.lower()}", Topic.JUDGE, is_subset=True)
                yield section, judge_results.score_completions(cases, completions)
            if group is PromptGroup.CAPTIONS and job.labelled_images:
                section, captions = Section(group, Topic.CHAIR), self._build_captions(setting)
                yield from self._score_captions(captions, section)
                if len(job.caption_prompts) > 1:
                    yield (
                        Section("Captions by prompt", Topic.CHAIR, is_subset=True),
                        self._score_each_prompt(captions),
                    )
                yield from self._score_claims(captions)
            else:
                section = Section(group, Topic.COMPLETIONS)
            yield section, self._score_text_quality(setting, cases)

    def _score_text_quality(self, setting: str, cases: list[PromptCase]) -> Scores:
        """Compute the metrics that need neither labels nor a judge."""
        image_paths = [case.path for case in cases]
        completions = [self.completions[setting].by_case[case] for case in cases]
        case_events = [self.comparisons[setting].events_by_case[case] for case in cases]
        scores = {
            str(event): Score.from_rows(image_paths, [event in events for events in case_events])
            for event in (UNSTEERED_EVENTS if setting == PLAIN else tuple(CompletionEvent))
        }
        scores["doubled words"] = Score.from_rows(
            image_paths, [metrics.has_doubled_word(completion.text) for completion in completions]
        )
        mean_metrics: list[tuple[str, list[float | None], int]] = [
            ("tokens", [completion.token_count for completion in completions], 1),
            ("log-loss", [completion.log_loss for completion in completions], 3),
            ("retractions per reply", [completion.retraction_count for completion in completions], 2),
        ]
        for metric, values, digits in mean_metrics:
            if any(has_value := [value is not None for value in values]):
                numerators = [value or 0 for value in values]
                scores[metric] = Score.from_rows(image_paths, numerators, has_value, scale=1, digits=digits)
        return scores

    def _score_captions(self, captions: list[Caption], section: Section) -> Iterator[tuple[Section, Scores]]:
        lexicon, selected_classes = self.job.lexicon, self.job.classes
        auc_titles = {method: f"AUC of {method}'s risk" for caption in captions for method in caption.risks}
        scores = metrics.score_chair(captions, lexicon)
        truncation = metrics.find_truncation_at_recall(self.truncation_curve, scores["recall"].value)
        scores[metrics.TRUNCATION_BASELINE] = truncation.chair_s
        non_person_scores = metrics.score_chair(captions, lexicon, is_not_person)
        scores |= {f"{metric} without person": non_person_scores[metric] for metric in ("CHAIRs", "recall")}
        for method, title in auc_titles.items():
            scores[title] = metrics.score_risk_auc(captions, method, lexicon)
            scores[f"{title} without person"] = metrics.score_risk_auc(
                captions, method, lexicon, is_not_person
            )
        yield section, scores

        if selected_classes:
            is_selected = selected_classes.__contains__
            scores = metrics.score_chair(captions, lexicon, is_selected)
            for method, title in auc_titles.items():
                scores[title] = metrics.score_risk_auc(captions, method, lexicon, is_selected)
            yield Section("Captions, chosen classes", Topic.CHAIR, is_subset=True), scores

    def _score_each_prompt(self, captions: list[Caption]) -> Scores:
        scores: Scores = {}
        cases = self.job.cases[PromptGroup.CAPTIONS]
        for prompt in self.job.caption_prompts:
            subset = [caption for caption, case in zip(captions, cases) if case.prompt == prompt]
            chair_scores = metrics.score_chair(subset, self.job.lexicon)
            scores |= {f"{metric}: {prompt.text}": chair_scores[metric] for metric in ("CHAIRs", "recall")}
        return scores

    def _score_claims(self, captions: list[Caption]) -> Iterator[tuple[Section, Scores]]:
        if all(caption.claims is None for caption in captions):
            return
        job, lexicon = self.job, self.job.lexicon
        scores = claim_metrics.score_claims(captions, lexicon, is_not_person)
        reference_captions = [
            job.labelled_images[case.path].captions for case in job.cases[PromptGroup.CAPTIONS]
        ]
        if any(reference_captions):
            scores["false alarms outside the classes"] = claim_metrics.score_false_positives(
                captions, reference_captions, lexicon
            )
        yield Section("Claims", Topic.CLAIMS), scores
        if job.classes:
            scores = claim_metrics.score_claims(captions, lexicon, job.classes.__contains__)
            yield Section("Claims, chosen classes", Topic.CLAIMS, is_subset=True), scores

    def _score_questions(self, setting: str) -> Iterator[tuple[Section, Scores]]:
        for task in dict.fromkeys(question.task for question in self.job.questions):
            questions = [question for question in self.job.questions if question.task == task]
            answers = self.completions[setting].get_answers(questions)
            metric = f"{task} ({len(questions)} questions)"
            if questions[0].is_form:
                section = Section("Question forms, errors", Topic.QUESTION_FORMS)
                yield section, {metric: metrics.score_errors(answers)}
            elif task in SKILLS:
                yield (
                    Section("Other skills, accuracy", Topic.SKILLS),
                    {metric: metrics.score_accuracy(answers)},
                )
            else:
                yield from self._score_pope(setting, task, questions)

    def _score_pope(
        self, setting: str, split: str, questions: list[Question]
    ) -> Iterator[tuple[Section, Scores]]:
        subsets = {
            split: questions,
            f"{split}, chosen classes": [
                question for question in questions if question.subject in self.job.classes
            ],
        }
        if split == "adversarial":
            subsets[f"{split}, without person"] = [
                question for question in questions if question.subject and is_not_person(question.subject)
            ]
        for name, subset in subsets.items():
            if subset:
                section = Section(
                    f"POPE {name} ({len(subset)} questions)", Topic.POPE, is_subset=name != split
                )
                answers = self.completions[setting].get_answers(subset)
                yield section, metrics.score_pope(answers, self.completions[PLAIN].get_answers(subset))

    def count_events_by_kind(self) -> dict[str, dict[str, dict[str, int]]]:
        """Return the prompt suite's event counts, keyed by setting, prompt kind and event."""
        if not (cases := self.job.cases.get(PromptGroup.PROMPT_SUITE)):
            return {}
        return {
            setting: comparison.count_events_by_kind(cases)
            for setting, comparison in self.comparisons.items()
        }

    def to_json(self) -> dict[str, dict[str, dict[str, ScoreJson]]]:
        """Return all scores, keyed by section title, metric and setting."""
        document: dict[str, dict[str, dict[str, ScoreJson]]] = {}
        for section, scores_by_setting in self.sections.items():
            for setting, scores in scores_by_setting.items():
                for metric, score in scores.items():
                    entry = {"value": _serialize_estimate(score.estimate())}
                    if setting != PLAIN and (unsteered := scores_by_setting.get(PLAIN, {}).get(metric)):
                        entry["difference"] = _serialize_estimate(score.compute_difference(unsteered))
                        entry["percent_change"] = _serialize_estimate(score.compute_percent_change(unsteered))
                    if setting != PLAIN and (baseline := scores.get(BASELINE_BY_METRIC.get(metric, ""))):
                        entry["difference_from_baseline"] = _serialize_estimate(
                            score.compute_difference(baseline)
                        )
                    document.setdefault(section.title, {}).setdefault(metric, {})[setting] = entry
        return document
