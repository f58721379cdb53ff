"""Fits guard's two rules for existence questions ("Is there a dog?"): one steers to yes, the other to no."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from calibration_artifacts.fitting import LinearProbe, fit_probe
from calibration_artifacts.profile import RISK_SCALE, Rules
from groundsteer.calibrate.tensor_table import TensorTable, build_condition, build_rules
from groundsteer.scoring.bootstrap import compute_auc
from groundsteer.vllm_adapter.offline_engine import RecordedCompletion

# Sample weights. Rows labelled by the model's answer keep the probe consistent with the model on objects
# that the ground truth does not cover.
GROUND_TRUTH_WEIGHT = 0.5
MODEL_LABEL_WEIGHT = 0.05
PRESENCE_L2_PENALTY = 100
SCOPE_L2_PENALTY = 3
# The change that a rule makes to logit(yes) - logit(no). It is large enough to decide a sampled answer too.
YES_NO_LOGIT_DELTA = 12.0
# In log-odds that the prompt is an existence question.
SCOPE_THRESHOLD = 3.0
# In log-odds. This close to its threshold the probe is no more accurate than the model, so no rule fires.
ABSTENTION_MARGIN = 0.3
THRESHOLD_FOLD_COUNT = 4


@dataclass
class AnswerTable(TensorTable):
    """A row for the first token of each completion."""

    is_existence_question: Tensor
    is_ground_truth: Tensor
    is_present: Tensor
    answered_yes: Tensor
    # The token is a yes or a no. The rules change no other token.
    is_rerankable: Tensor
    # The question does not use POPE's template.
    is_paraphrase: Tensor

    @classmethod
    def from_completion(
        cls,
        completion: RecordedCompletion,
        image_index: int,
        is_existence_question: bool,
        is_present: bool | None,
        is_paraphrase: bool,
    ) -> Self:
        """Return one row. `is_present` is the ground truth; if None, the model's answer is the label."""
        first_word = completion.token_texts[0].strip().lower()
        values = {
            "image_index": image_index,
            "is_existence_question": is_existence_question,
            "is_ground_truth": is_present is not None,
            "is_present": first_word == "yes" if is_present is None else is_present,
            # A small model that starts its answer with any other word goes on to deny the object.
            "answered_yes": first_word == "yes",
            "is_rerankable": first_word in ("yes", "no"),
            "is_paraphrase": is_paraphrase,
        }
        columns = {name: torch.tensor([value]) for name, value in values.items()}
        return cls(hidden_states=completion.hidden_states[:1], **columns)

    def has_enough_examples(self) -> bool:
        """Whether both classes have ground truth on at least two images per fold."""
        return all(
            len(self.image_index[self.is_ground_truth & mask].unique()) >= 2 * THRESHOLD_FOLD_COUNT
            for mask in (self.is_present, ~self.is_present)
        )


def _fit_presence_probe(questions: AnswerTable, layer_index: int) -> LinearProbe:
    weights = torch.where(questions.is_ground_truth, GROUND_TRUTH_WEIGHT, MODEL_LABEL_WEIGHT)
    hidden_states = questions.hidden_states[:, layer_index]
    return fit_probe(hidden_states, questions.is_present, PRESENCE_L2_PENALTY, weights)


def compute_held_out_auc(train: AnswerTable, test: AnswerTable, layer_index: int) -> float:
    """Fit the presence probe on `train`, and return its AUC on the ground-truth rows of `test`."""
    test = test[test.is_ground_truth]
    probe = _fit_presence_probe(train[train.is_existence_question], layer_index)
    return compute_auc(probe(test.hidden_states[:, layer_index]), test.is_present)


def _fit_presence_threshold(questions: AnswerTable, layer_index: int) -> float:
    """Return the log-odds threshold at which the false-negative rate does not exceed the plain model's.

    That rate depends on the prompt template, so POPE's template and the paraphrases each give a threshold,
    and the lower is used. The scores are out-of-fold, as they will be on new images.
    """
    scores = torch.zeros(len(questions))
    for fold in range(THRESHOLD_FOLD_COUNT):
        in_fold = questions.image_index % THRESHOLD_FOLD_COUNT == fold
        probe = _fit_presence_probe(questions[~in_fold], layer_index)
        scores[in_fold] = probe(questions.hidden_states[in_fold, layer_index])
    scores += torch.where(questions.answered_yes, ABSTENTION_MARGIN, -ABSTENTION_MARGIN)
    is_positive = questions.is_ground_truth & questions.is_present & questions.is_rerankable
    thresholds = [
        float(scores[mask].quantile((~questions.answered_yes[mask]).float().mean()))
        for mask in (is_positive & questions.is_paraphrase, is_positive & ~questions.is_paraphrase)
        if mask.any()
    ]
    return min(thresholds, default=0.0)


def fit_rules(
    answers: AnswerTable, negative_states: Tensor, layer_index: int, yes_direction: Tensor
) -> Rules:
    """Return the yes rule and the no rule, in that order.

    `negative_states` [num_tokens, hidden_size] are from prose, where neither rule may fire.
    """
    questions = answers[answers.is_existence_question]
    presence_probe = _fit_presence_probe(questions, layer_index)
    threshold = _fit_presence_threshold(questions, layer_index)
    hidden_states = torch.cat([answers.hidden_states[:, layer_index], negative_states])
    labels = torch.cat([answers.is_existence_question, torch.zeros(len(negative_states), dtype=torch.bool)])
    in_scope = build_condition(fit_probe(hidden_states, labels, SCOPE_L2_PENALTY), threshold=SCOPE_THRESHOLD)
    is_present = build_condition(presence_probe, RISK_SCALE, threshold + ABSTENTION_MARGIN)
    is_absent = build_condition(presence_probe, -RISK_SCALE, threshold - ABSTENTION_MARGIN)
    rules = build_rules([[is_present, in_scope], [is_absent, in_scope]])
    mean_norm = questions.hidden_states[:, layer_index].float().norm(dim=1).mean()
    steering_vector = yes_direction * YES_NO_LOGIT_DELTA * mean_norm
    return rules._replace(steering_vectors=torch.stack([steering_vector, -steering_vector]))


def compute_yes_direction(readout: Tensor, is_yes: Tensor) -> Tensor:
    """Return the minimum-norm vector that adds 0.5 to each yes token's logit and -0.5 to each no token's.

    `readout` is [hidden_size, num_tokens], for a unit-norm residual stream, and `is_yes` is [num_tokens].
    """
    return torch.linalg.pinv(readout.T.double(), rtol=1e-3).float() @ (is_yes.float() - 0.5)
