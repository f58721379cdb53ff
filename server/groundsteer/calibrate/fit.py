"""Step 4: fits the rules of guard and retract, and assembles them into a profile.

A rule is a list of linear probes that must all exceed their thresholds, and a steering vector that applies
where they do. `fit_claims`, `fit_guard` and `fit_answers` each fit one group of rules.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from calibration_artifacts import fitting
from calibration_artifacts.profile import GateInfo, Metadata, ModelInfo, Profile, RetractInfo, Rules
from groundsteer.calibrate import fit_answers, fit_claims, fit_guard
from groundsteer.calibrate.fit_claims import ClaimProbes
from groundsteer.calibrate.training_data import TrainingData

# The number of prose tokens that serve as negatives for the yes/no rules.
PROSE_NEGATIVE_COUNT = 10000
# The probes' names in the report.
CLAIM_PROBE = "claims (hidden state at the word)"
PROSE_PROBE = "guard (hidden state before the word)"
ANSWER_PROBE = "guard (hidden state before a yes/no answer)"


class ProbeLayers(NamedTuple):
    """The layer that each probe reads, as an index into `TrainingData.recorded_layers`."""

    claim_index: int
    prose_index: int
    answer_index: int


def select_layers(data: TrainingData) -> tuple[ProbeLayers, dict[str, dict[int, float]]]:
    """Return the layers with the highest cross-validated AUC, and each probe's AUC by decoder layer."""
    first, second = data.split_folds()

    def cross_validate[Table](
        compute_auc: Callable[[Table, Table, int], float], first_fold: Table, second_fold: Table
    ) -> list[float]:
        return [
            (compute_auc(first_fold, second_fold, index) + compute_auc(second_fold, first_fold, index)) / 2
            for index in range(len(data.recorded_layers))
        ]

    aucs = {
        CLAIM_PROBE: cross_validate(fit_claims.compute_held_out_auc, first.words, second.words),
        PROSE_PROBE: cross_validate(fit_guard.compute_held_out_auc, first.candidates, second.candidates),
    }
    if first.answers.has_enough_examples() and second.answers.has_enough_examples():
        aucs[ANSWER_PROBE] = cross_validate(fit_answers.compute_held_out_auc, first.answers, second.answers)

    def get_best_index(probe: str) -> int:
        return int(torch.tensor(aucs.get(probe, [0])).nan_to_num(0).argmax())

    layers = ProbeLayers(*map(get_best_index, (CLAIM_PROBE, PROSE_PROBE, ANSWER_PROBE)))
    return layers, {probe: dict(zip(data.recorded_layers, values)) for probe, values in aucs.items()}


class Hyperparameters(NamedTuple):
    """The settings whose effect on a whole completion can be measured only by generating."""

    # Scales guard's steering vectors for prose. At 0, only its yes/no rules act.
    guard_strength: float
    # None disables retract.
    retract_threshold: float | None
    # Whether `retract_threshold` is a quantile of `p_absent` over the training images' first mentions.
    is_quantile: bool = False

    def __str__(self) -> str:
        parts = []
        if self.guard_strength:
            parts.append(f"guard strength {self.guard_strength:g}")
        if self.retract_threshold:
            parts.append(
                f"retract {'quantile' if self.is_quantile else 'threshold'} {self.retract_threshold:g}"
            )
        return " + ".join(parts) or "guard on yes/no questions only"


def _concatenate_rules(first: Rules, second: Rules) -> Rules:
    return Rules(*map(torch.cat, zip(first, second)))


@dataclass
class FittedRules:
    """The rules before hyperparameters and scopes are applied. Layers here are decoder layers."""

    # By method and layer.
    claim_rules: dict[tuple[str, int], Rules]
    # [num_first_mentions]: the absence probe's output on the training images.
    first_mention_p_absent: Tensor
    prose_layer: int
    prose_rules: Rules
    prose_risk_quantiles: list[float]
    answer_layer: int
    # None without enough labelled existence questions.
    answer_rules: Rules | None

    @classmethod
    def fit(cls, data: TrainingData, layers: ProbeLayers) -> Self:
        candidates = data.candidates
        claim_layer = data.recorded_layers[layers.claim_index]
        claim_probes, words = ClaimProbes.fit(data.words, layers.claim_index), data.words
        claim_rules = claim_probes.build_rules()
        first_mention_states = words.hidden_states[words.is_head & words.is_first_mention, layers.claim_index]
        prose_rules = fit_guard.fit_rules(candidates, layers.prose_index, data.token_ids, data.readout)
        prose_states = candidates.hidden_states[candidates.is_prose, layers.prose_index]
        prose_risks = fit_guard.compute_risks(prose_rules, prose_states).amax(1)
        answer_rules = None
        if data.answers.has_enough_examples():
            mask = candidates.sample_row_mask(torch.zeros_like(candidates.is_prose), PROSE_NEGATIVE_COUNT)
            negative_states = candidates.hidden_states[mask, layers.answer_index]
            answer_rules = fit_answers.fit_rules(
                data.answers, negative_states, layers.answer_index, data.yes_direction
            )
        return cls(
            claim_rules={(method, claim_layer): rules for method, rules in claim_rules.items()},
            first_mention_p_absent=claim_probes.absence_probe(first_mention_states).sigmoid(),
            prose_layer=data.recorded_layers[layers.prose_index],
            prose_rules=prose_rules,
            prose_risk_quantiles=fitting.compute_quantiles(prose_risks),
            answer_layer=data.recorded_layers[layers.answer_index],
            answer_rules=answer_rules,
        )

    def build_profile(self, model_info: ModelInfo, hyperparameters: Hyperparameters) -> Profile:
        """Return a profile that holds guard and retract, and recommends those `hyperparameters` enable."""
        guard_strength, retract_threshold, is_quantile = hyperparameters
        if retract_threshold and is_quantile:
            retract_threshold = float(self.first_mention_p_absent.quantile(retract_threshold))
        # If the recommendation omits guard, a request that names it must still get nonzero steering vectors.
        scale = guard_strength or (0 if self.answer_rules else 1)
        steering_vectors = self.prose_rules.steering_vectors * scale
        guard_rules = {self.prose_layer: self.prose_rules._replace(steering_vectors=steering_vectors)}
        if self.answer_rules:
            existing = guard_rules.get(self.answer_layer)
            guard_rules[self.answer_layer] = (
                _concatenate_rules(existing, self.answer_rules) if existing else self.answer_rules
            )
        enabled = {
            "guard": bool(guard_strength or self.answer_rules),
            "retract": retract_threshold is not None,
        }
        fields = {
            "model": model_info,
            "recommendation": {method: {} for method, is_enabled in enabled.items() if is_enabled},
            "guard": GateInfo(threshold=0.0, quantiles=self.prose_risk_quantiles),
            "retract": RetractInfo(threshold=retract_threshold or RetractInfo().threshold),
        }
        all_rules = self.claim_rules | {("guard", layer): rules for layer, rules in guard_rules.items()}
        return Profile(Metadata.model_validate(fields), None, all_rules)
