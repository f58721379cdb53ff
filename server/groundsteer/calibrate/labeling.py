"""Step 2: finds the objects that each completion mentions, and labels each as present or absent."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple, Protocol, Self

import torch
from scipy.special import expit

from calibration_artifacts.errors import UserError
from calibration_artifacts.fitting import fit_scaling
from groundsteer.calibrate.collector import Collector
from groundsteer.datasets.class_lexicon import ClassLexicon
from groundsteer.datasets.images import ImageRecord
from groundsteer.datasets.questions import POPE_PROMPT
from groundsteer.evaluate.judge import is_unusable_judge
from groundsteer.text.inflection import add_article, get_word_list
from groundsteer.text.object_extraction import ObjectMention, find_object_mentions
from groundsteer.verification.signals import compute_yes_log_odds
from groundsteer.vllm_adapter.offline_engine import GenerationRequest, RecordedCompletion

# Platt scaling is fitted if the ground truth has this many absent objects, and as many present ones.
MIN_OBJECTS_FOR_SCALING = 30
# Otherwise, this slope and offset map the log-odds of yes to those of absence. Models are biased to yes.
DEFAULT_SCALING = -0.8, 0.3
# A judge answers no for some names, such as "shorts", in nearly every image. This fraction of each name's
# bias is subtracted, after the pseudo-count has shrunk the estimate for names with few mentions.
BIAS_CORRECTION_FRACTION = 0.8
BIAS_PSEUDO_COUNT = 3
BODY_PARTS = get_word_list("body")
BODY_PART_P_ABSENT = 0.03

# An image's path and an object's name.
type ObjectQuery = tuple[Path, str]


class LabelledMention(NamedTuple):
    """An object mention at `text[start:stop]`. With ground truth, `name` is the label's class."""

    name: str
    start: int
    stop: int
    # NaN if the judge gave no clear answer.
    p_absent: float
    is_ground_truth: bool

    @property
    def is_labelled(self) -> bool:
        return not math.isnan(self.p_absent)


class LabelledCompletion(NamedTuple):
    completion: RecordedCompletion
    mentions: list[LabelledMention]


class Judge(Protocol):
    def query_log_odds(self, queries: Sequence[ObjectQuery], /) -> Sequence[float | None]:
        """Return the log-odds that each object is in its image, or None for an unclear answer."""


def read_yes_log_odds(completion: RecordedCompletion, collector: Collector) -> float | None:
    """Return the log-odds of yes at the first token of `completion`, or None if that is no answer."""
    token_texts = collector.engine.vocabulary.token_texts
    candidate_texts = (token_texts[token_id] for token_id in completion.candidate_ids[0].tolist())
    return compute_yes_log_odds(zip(candidate_texts, completion.logprobs[0].tolist()))


class SelfJudge:
    """Uses the calibrated model's answer to "Is there a X in the image?"."""

    def __init__(self, collector: Collector) -> None:
        self.collector = collector
        self.completions: dict[ObjectQuery, RecordedCompletion] = {}

    def query_log_odds(self, queries: Sequence[ObjectQuery]) -> Sequence[float | None]:
        """See `Judge`. Raises UserError if almost no answer starts with yes or no."""
        new_queries = sorted(set(queries) - self.completions.keys())
        requests = [
            GenerationRequest.from_text(path, POPE_PROMPT.format(a=add_article(name)), 1)
            for path, name in new_queries
        ]
        self.completions |= dict(zip(new_queries, self.collector.generate_plain("Judging", requests)))
        log_odds = [read_yes_log_odds(self.completions[query], self.collector) for query in queries]
        labelled_count = sum(value is not None for value in log_odds)
        if is_unusable_judge(labelled_count, len(log_odds)):
            example = self.completions[queries[log_odds.index(None)]].text
            raise UserError(
                f"As its own judge, the model began only {labelled_count} of {len(log_odds)} answers with "
                f"yes or no; one began with {example!r}. If it is a reasoning model, disable reasoning with "
                "--chat-template-kwargs. Otherwise use another model with --judge."
            )
        return log_odds


class _JudgeScaling(NamedTuple):
    """Maps a judge's log-odds of yes to `p_absent`, by a per-name bias correction and Platt scaling."""

    bias_by_name: dict[str, float]
    slope: float
    offset: float

    @classmethod
    def fit(cls, log_odds: dict[ObjectQuery, float], ground_truth: dict[ObjectQuery, float]) -> Self:
        """`ground_truth` is 1 for an absent object and 0 for a present one."""
        median_log_odds, deviations_by_name = median(log_odds.values() or [0]), defaultdict(list)
        for (_, name), value in log_odds.items():
            deviations_by_name[name].append(value - median_log_odds)
        bias_by_name = {
            name: BIAS_CORRECTION_FRACTION * min(0, fmean(deviations + [0] * BIAS_PSEUDO_COUNT))
            for name, deviations in deviations_by_name.items()
        }
        scores = torch.tensor([log_odds[query] for query in ground_truth])
        labels = torch.tensor(list(ground_truth.values()))
        has_enough_labels = min(labels.sum(), (1 - labels).sum()) >= MIN_OBJECTS_FOR_SCALING
        return cls(bias_by_name, *(fit_scaling(scores, labels) if has_enough_labels else DEFAULT_SCALING))

    def compute_p_absent(self, name: str, yes_log_odds: float) -> float:
        return float(expit(self.slope * (yes_log_odds - self.bias_by_name.get(name, 0)) + self.offset))


class JudgeLabeller:
    """Labels a mention from ground truth if that covers its class, and from the judge otherwise."""

    def __init__(self, judge: Judge, images: list[ImageRecord], lexicon: ClassLexicon) -> None:
        self.judge = judge
        self.lexicon = lexicon
        self.images_by_path = {image.path: image for image in images}
        # Fitted on the first call only, so that plain and steered completions are scored alike.
        self.scaling: _JudgeScaling | None = None

    def label_texts(
        self, texts: Sequence[tuple[Path, str]], ground_truth_only: bool = False
    ) -> list[list[LabelledMention]]:
        """Return the labelled mentions of each (image path, completion text).

        With `ground_truth_only`, the mentions that would need the judge are omitted.
        """
        entries_by_text = []
        for path, text in texts:
            mentions = find_object_mentions(text)
            labels = self._label_from_ground_truth(path, text, mentions)
            entries_by_text.append(
                [((path, mention.name), mention, labels.get(mention)) for mention in mentions]
            )
        if ground_truth_only:
            return [[label for _, _, label in entries if label] for entries in entries_by_text]
        all_entries = [entry for entries in entries_by_text for entry in entries]
        # Fitting the scaling needs the judge's answers on mentions with ground truth too.
        queries = [query for query, _, label in all_entries if not (label and self.scaling)]
        log_odds = {
            query: value
            for query, value in zip(queries, self.judge.query_log_odds(queries))
            if value is not None
        }
        if self.scaling is None:
            ground_truth = {
                query: label.p_absent for query, _, label in all_entries if label and query in log_odds
            }
            self.scaling = _JudgeScaling.fit(log_odds, ground_truth)
        return [
            [
                label or self._label_from_judge(mention, log_odds.get(query))
                for query, mention, label in entries
            ]
            for entries in entries_by_text
        ]

    def _label_from_judge(self, mention: ObjectMention, yes_log_odds: float | None) -> LabelledMention:
        assert self.scaling
        if yes_log_odds is None:
            p_absent = math.nan
        elif mention.name.split()[-1] in BODY_PARTS:
            p_absent = BODY_PART_P_ABSENT
        else:
            p_absent = self.scaling.compute_p_absent(mention.name, yes_log_odds)
        return LabelledMention(*mention, p_absent, is_ground_truth=False)

    def _label_from_ground_truth(
        self, path: Path, text: str, mentions: list[ObjectMention]
    ) -> dict[ObjectMention, LabelledMention]:
        """A compound takes the class of its last word: a label for "dog" does not apply to "dog bowl"."""
        if (image := self.images_by_path.get(path)) is None:
            return {}
        class_by_end_offset = {match.stop: match.name for match in self.lexicon.find_mentions(text)}
        labels = {}
        for mention in mentions:
            class_name = class_by_end_offset.get(mention.stop)
            if class_name and (is_present := image.has_class(class_name, self.lexicon)) is not None:
                labels[mention] = LabelledMention(
                    class_name, mention.start, mention.stop, float(not is_present), is_ground_truth=True
                )
        return labels


def label_completions(
    labeller: JudgeLabeller, completions: list[RecordedCompletion], ground_truth_only: bool = False
) -> list[LabelledCompletion]:
    """Pair each completion with its labelled mentions."""
    texts = [(completion.request.image_path or Path(), completion.text) for completion in completions]
    return list(map(LabelledCompletion, completions, labeller.label_texts(texts, ground_truth_only)))


def group_present_objects(completions: list[LabelledCompletion]) -> dict[Path, list[str]]:
    """Return, for each image, the sorted names of the mentioned objects whose `p_absent` is below 0.5."""
    names_by_image: dict[Path, set[str]] = defaultdict(set)
    for completion, mentions in completions:
        if path := completion.request.image_path:
            names_by_image[path] |= {mention.name for mention in mentions if mention.p_absent < 0.5}
    return {path: sorted(names) for path, names in names_by_image.items()}
