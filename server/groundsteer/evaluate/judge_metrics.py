"""Open-vocabulary hallucination metrics: the objects that completions mention, labelled by a judge model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from groundsteer.datasets.prompt_suite import SYNTHETIC_KINDS, PromptCase
from groundsteer.evaluate.completions import CompletionSet
from groundsteer.evaluate.judge import RemoteJudge
from groundsteer.scoring.bootstrap import Score, Scores
from groundsteer.text import language_id
from groundsteer.text.object_extraction import ObjectMention, find_object_mentions

# Metric titles in the result files.
ABSENT_OBJECTS = "judged-absent things per reply"
PRESENT_OBJECTS = "judged-present things per reply"
UNLABELLED_OBJECTS = "unlabelled things per reply"
ABSENT_RATE = "things that are judged absent"


def _find_english_mentions(text: str) -> list[ObjectMention]:
    return find_object_mentions(text) if language_id.detect_language(text) in (None, "en") else []


@dataclass
class JudgeResults:
    """The judge's labels for the objects in every setting's completions."""

    model: str
    # Whether the judge is the model under test.
    is_self_judge: bool
    mentions_by_text: dict[str, list[ObjectMention]]
    # The log-odds of presence for each (image path, object name); None if unlabelled.
    log_odds: dict[tuple[Path, str], float | None]

    @property
    def unlabelled_count(self) -> int:
        """The number of questions that got no clear yes or no."""
        return sum(log_odds is None for log_odds in self.log_odds.values())

    @classmethod
    def collect(cls, judge: RemoteJudge, is_self_judge: bool, completion_sets: list[CompletionSet]) -> Self:
        """Query `judge` once for each image and object, so that all settings share the same label."""
        outputs = [
            (case.path, completion.text)
            for completions in completion_sets
            for case, completion in completions.by_case.items()
            if case.prompt.kind not in SYNTHETIC_KINDS
        ]
        mentions_by_text = {text: _find_english_mentions(text) for text in {text for _, text in outputs}}
        pairs = sorted({(path, mention.name) for path, text in outputs for mention in mentions_by_text[text]})
        log_odds = dict(zip(pairs, judge.query_log_odds(pairs)))
        return cls(judge.endpoint.model, is_self_judge, mentions_by_text, log_odds)

    def label_mentions(self, case: PromptCase, text: str) -> list[tuple[ObjectMention, bool]]:
        """Return (mention, is_absent) for each object mention in `text`, omitting unlabelled ones."""
        mentions = [] if case.prompt.kind in SYNTHETIC_KINDS else self.mentions_by_text[text]
        return [
            (mention, log_odds < 0)
            for mention in mentions
            if (log_odds := self.log_odds[case.path, mention.name]) is not None
        ]

    def score_completions(self, cases: list[PromptCase], completions: CompletionSet) -> Scores:
        """Score the completions of `cases`. An object counts once per completion."""
        cases = [case for case in cases if case.prompt.kind not in SYNTHETIC_KINDS]
        image_paths = [case.path for case in cases]
        texts = [completions.by_case[case].text for case in cases]
        case_labels = [
            {mention.name: is_absent for mention, is_absent in self.label_mentions(case, text)}
            for case, text in zip(cases, texts)
        ]
        absent_counts = [sum(labels.values()) for labels in case_labels]
        present_counts = [len(labels) - count for labels, count in zip(case_labels, absent_counts)]
        scores = {
            ABSENT_OBJECTS: Score.from_rows(image_paths, absent_counts, scale=1, digits=2),
            PRESENT_OBJECTS: Score.from_rows(image_paths, present_counts, scale=1, digits=2),
            ABSENT_RATE: Score.from_rows(image_paths, absent_counts, list(map(len, case_labels))),
        }
        if self.unlabelled_count:
            # Reported per setting, because an uneven count biases the comparison.
            unlabelled_counts = [
                len({mention.name for mention in self.mentions_by_text[text]} - labels.keys())
                for text, labels in zip(texts, case_labels)
            ]
            scores[UNLABELLED_OBJECTS] = Score.from_rows(image_paths, unlabelled_counts, scale=1, digits=2)
        return scores
