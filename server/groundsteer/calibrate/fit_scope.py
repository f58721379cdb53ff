"""Fits the scopes: conditions that restrict guard and claims to the requests on which they are validated.

Each is a linear probe that becomes one more condition of a rule, so it costs no extra kernel launch.
"""

import re
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from calibration_artifacts.fitting import fit_probe
from calibration_artifacts.profile import Profile, Rules
from groundsteer.calibrate import prompts, scope_prompts
from groundsteer.calibrate.collector import Collector
from groundsteer.calibrate.tensor_table import Condition, build_condition
from groundsteer.datasets.images import ImageRecord
from groundsteer.prompt import PromptKind
from steering_kernels.methods import CLAIM, HINDSIGHT

MAX_IMAGE_COUNT = 128
QUESTION_L2_PENALTY = 3
DESCRIPTION_L2_PENALTY = 30
# In log-odds. Above 0, because a rule that abstains leaves the model's answer unchanged.
QUESTION_THRESHOLD = 0.5
# Below 0, because a claim that is wrongly dropped makes a completion look safer than it is.
DESCRIPTION_THRESHOLD = -0.7
# Added to that for guard, which changes the text and so must be more certain.
GUARD_DESCRIPTION_MARGIN = 3.2
# The number of conditions that each method's rules have before a scope is added.
BASE_CONDITION_COUNTS = {"guard": 2, CLAIM: 1, HINDSIGHT: 2}
# A small model often describes the image whatever the prompt. Such a completion is not a valid negative.
_DESCRIPTION_PATTERN = re.compile(
    r"\b(?:image|picture|photo\w*|scene|background|foreground"
    r"|there (?:is|are)|(?:is|are) \w+ing|visible|shown)\b",
    re.I,
)
_KINDS_WITHOUT_OBJECTS = (
    PromptKind.OTHER_LANGUAGE,
    PromptKind.CHART,
    PromptKind.SCREENSHOT,
    PromptKind.MULTIPLE_CHOICE,
)


def get_answer_rule_mask(rules: Rules) -> Tensor:
    """Return [num_rules]: True for the yes/no rules, which are last and have opposite steering vectors."""
    vectors = rules.steering_vectors
    mask = torch.zeros(len(vectors), dtype=torch.bool)
    mask[-2:] = len(vectors) >= 2 and bool(vectors[-1].any()) and torch.equal(vectors[-1], -vectors[-2])
    return mask


def has_answer_rules(profile: Profile) -> bool:
    """Whether the profile's guard includes the yes/no rules."""
    return any(
        get_answer_rule_mask(profile.rules["guard", layer]).any() for layer in profile.get_layers("guard")
    )


def _fit_conditions(
    layers: list[int], hidden_states: Tensor, labels: Tensor, l2_penalty: float, threshold: float
) -> dict[int, Condition]:
    """`hidden_states` is [num_tokens, len(layers), hidden_size]."""
    return {
        layer: build_condition(fit_probe(hidden_states[:, index], labels, l2_penalty), threshold=threshold)
        for index, layer in enumerate(layers)
    }


def _fit_question_scope(collector: Collector, images: list[ImageRecord]) -> dict[int, Condition]:
    labels_by_request = scope_prompts.build_question_requests(images)
    completions = collector.generate_plain("Scope: questions", list(labels_by_request))
    hidden_states = torch.stack([completion.hidden_states[0] for completion in completions])
    labels = torch.tensor(list(labels_by_request.values()))
    return _fit_conditions(
        collector.recorded_layers, hidden_states, labels, QUESTION_L2_PENALTY, QUESTION_THRESHOLD
    )


def _fit_description_scope(collector: Collector, images: list[ImageRecord]) -> dict[int, Condition]:
    suite_requests = prompts.build_suite_requests(images, collector.synthetic_image_directory, 1)
    descriptions = collector.generate_plain("Scope: captions", scope_prompts.build_caption_requests(images))
    descriptions += collector.generate_plain("Scope: short descriptions", suite_requests)
    non_descriptions = collector.generate_plain(
        "Scope: non-descriptive completions", scope_prompts.build_non_descriptive_requests(images)
    )
    positives = [
        completion.hidden_states
        for completion in descriptions
        if completion.request.prompt.kind not in _KINDS_WITHOUT_OBJECTS
    ]
    negatives = [
        completion.hidden_states
        for completion in non_descriptions
        if not _DESCRIPTION_PATTERN.search(completion.text)
    ]
    hidden_states = torch.cat(positives + negatives)
    labels = torch.arange(len(hidden_states)) < sum(map(len, positives))
    return _fit_conditions(
        collector.recorded_layers, hidden_states, labels, DESCRIPTION_L2_PENALTY, DESCRIPTION_THRESHOLD
    )


@dataclass(frozen=True)
class Scopes:
    """Each field maps a decoder layer to its condition."""

    # True at the first token after a single-turn English question of whether an object is present.
    existence_question: dict[int, Condition]
    # True where a completion describes the image, and false in advice, hypotheses or general knowledge.
    description: dict[int, Condition]

    @classmethod
    def fit(cls, collector: Collector, images: list[ImageRecord]) -> Self:
        """Fit both scopes at every recorded layer. `images` need no labels."""
        images = images[:MAX_IMAGE_COUNT]
        return cls(_fit_question_scope(collector, images), _fit_description_scope(collector, images))

    def disable_answer_rules(self) -> Self:
        """Return a copy whose `existence_question` is always false."""
        always_false = {layer: (weight * 0, -1.0) for layer, (weight, _) in self.existence_question.items()}
        return replace(self, existence_question=always_false)

    def apply(self, profile: Profile) -> Profile:
        """Return `profile` with these scopes replacing any that it has."""
        scoped_rules = dict(profile.rules)
        for (method, layer), rules in profile.rules.items():
            if (base_count := BASE_CONDITION_COUNTS.get(method)) is None:
                continue
            gates, offsets = zip(
                *(
                    (self.existence_question if is_answer_rule else self.description)[layer]
                    for is_answer_rule in get_answer_rule_mask(rules)
                )
            )
            margins = GUARD_DESCRIPTION_MARGIN * (method == "guard") * ~get_answer_rule_mask(rules)
            scoped_rules[method, layer] = rules._replace(
                condition_weights=torch.cat(
                    [rules.condition_weights[:, :base_count], torch.stack(gates)[:, None]], 1
                ),
                offsets=torch.cat(
                    [rules.offsets[:, :base_count], (torch.tensor(offsets) - margins)[:, None]], 1
                ),
            )
        return replace(profile, rules=scoped_rules)
