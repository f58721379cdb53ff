"""Steps 5 and 6: scores a profile against the plain model, on images that it was not fitted on."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

import numpy as np
import torch

from calibration_artifacts.profile import Profile
from calibration_artifacts.settings import Steering
from groundsteer.calibrate.collector import Collector
from groundsteer.calibrate.labeling import JudgeLabeller, LabelledMention, label_completions
from groundsteer.datasets.questions import Question
from groundsteer.scoring.bootstrap import Score
from groundsteer.scoring.defects import Defect, DefectChange, find_defects
from groundsteer.scoring.regressions import RegressionTest, assess_regressions
from groundsteer.steering.registry import ProfileRegistry
from groundsteer.vllm_adapter.offline_engine import GenerationRequest, RecordedCompletion

MAX_ANSWER_TOKENS = 4

type CompletionsByRequest = dict[GenerationRequest, RecordedCompletion]


class TrialMetric(StrEnum):
    """The values are keys of the rows in a profile's evidence."""

    ABSENT_OBJECTS = "absent things in 100 replies"
    PRESENT_OBJECTS = "present things in 100 replies"
    WRONG_ANSWERS = "wrong answers in 100"
    FALSE_NEGATIVES = "present things denied in 100"


@dataclass
class Trial:
    """One setting's scores, with the plain model's on the same requests."""

    name: str
    plain: dict[TrialMetric, Score]
    steered: dict[TrialMetric, Score]
    regression_test: RegressionTest = field(default_factory=RegressionTest)
    # By method: the fraction of the long completions' tokens on which it acted.
    activation_rates: dict[str, float] = field(default_factory=dict)


def measure_activation_rates(profile: Profile, completions: list[RecordedCompletion]) -> dict[str, float]:
    """Return, for each recommended method, the fraction of the completions' tokens on which it acted."""
    plan = ProfileRegistry({"default": profile}).build_plan(Steering(), has_image=True)
    assert plan is not None
    gate_values = torch.cat([completion.gate_values for completion in completions]).tolist()
    return {
        method: sum(plan.get_active_mask(method, gate_values)) / len(gate_values) for method in plan.methods
    }


def _get_distinct_p_absent(mentions: list[LabelledMention]) -> list[float]:
    """Return `p_absent` once for each object, however often it is mentioned."""
    return list({mention.name: mention.p_absent for mention in mentions if mention.is_labelled}.values())


def _find_defects(completion: RecordedCompletion) -> set[Defect]:
    return find_defects(completion.request.prompt, completion.text, completion.finished)


@dataclass
class ValidationSet:
    """The requests of a trial. Construction generates and scores the plain model's completions."""

    collector: Collector
    labeller: JudgeLabeller
    # Scored for object mentions and defects.
    long_requests: list[GenerationRequest]
    # Whether to ignore the mentions that only the judge labelled.
    ground_truth_only: bool
    # Scored for defects.
    suite_requests: list[GenerationRequest] = field(default_factory=list)
    # Scored for accuracy.
    questions: list[Question] = field(default_factory=list)
    # Plain completions that need not be generated again.
    cached_completions: CompletionsByRequest = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.question_requests = [
            GenerationRequest.from_text(question.path, question.text, MAX_ANSWER_TOKENS)
            for question in self.questions
        ]
        self.requests = list(
            dict.fromkeys([*self.long_requests, *self.suite_requests, *self.question_requests])
        )
        missing = [request for request in self.requests if request not in self.cached_completions]
        generated = self.collector.generate_plain("Plain baseline", missing, layers=[])
        self.plain_completions = self.cached_completions | dict(zip(missing, generated))
        self.plain_scores = self._compute_scores(self.plain_completions)

    def run_trial(self, name: str, get_profile: Callable[[Path | None], Profile]) -> Trial:
        """Steer each request by the recommendation of `get_profile(image_path)`, and score the result.

        `get_profile` returns the final profile for an image that it was not fitted on, and for None.
        """
        steered: CompletionsByRequest = {}
        # In separate batches, so that a trial with more kinds of request finds the long ones in the cache.
        for group in (self.long_requests, [*self.suite_requests, *self.question_requests]):
            requests_by_digest, profiles = defaultdict(list), {}
            for request in dict.fromkeys(group):
                profile = get_profile(request.image_path)
                profiles[profile.digest] = profile
                requests_by_digest[profile.digest].append(request)
            for digest, requests in requests_by_digest.items():
                if not profiles[digest].metadata.recommendation.get_enabled():
                    # A fold can have too few images for the yes/no rules, which may be all of a setting.
                    steered |= {request: self.plain_completions[request] for request in requests}
                    continue
                completions = self.collector.generate_steered(name, requests, profiles[digest], Steering())
                steered |= dict(zip(requests, completions))
        checked_requests = [*self.long_requests, *self.suite_requests]
        changes = [
            DefectChange.between(
                _find_defects(self.plain_completions[request]), _find_defects(steered[request])
            )
            for request in checked_requests
        ]
        return Trial(
            name,
            self.plain_scores,
            self._compute_scores(steered),
            assess_regressions([request.image_path or Path() for request in checked_requests], changes),
            activation_rates=measure_activation_rates(
                get_profile(None), [steered[request] for request in self.long_requests]
            ),
        )

    def _compute_scores(self, completions: CompletionsByRequest) -> dict[TrialMetric, Score]:
        long_completions = [completions[request] for request in self.long_requests]
        labelled = label_completions(self.labeller, long_completions, self.ground_truth_only)
        p_absent = [_get_distinct_p_absent(mentions) for _, mentions in labelled]
        paths = [request.image_path or Path() for request in self.long_requests]
        scores = {
            TrialMetric.ABSENT_OBJECTS: Score.from_rows(paths, [sum(row) for row in p_absent]),
            TrialMetric.PRESENT_OBJECTS: Score.from_rows(paths, [len(row) - sum(row) for row in p_absent]),
        }
        if self.questions:
            paths = [question.path for question in self.questions]
            is_correct = np.array(
                [
                    question.is_correct(completions[request].text)
                    for question, request in zip(self.questions, self.question_requests)
                ]
            )
            is_present = np.array([question.answer == "yes" for question in self.questions])
            scores[TrialMetric.WRONG_ANSWERS] = Score.from_rows(paths, ~is_correct)
            scores[TrialMetric.FALSE_NEGATIVES] = Score.from_rows(paths, is_present & ~is_correct, is_present)
        return scores
