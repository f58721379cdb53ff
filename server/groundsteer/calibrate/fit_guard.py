"""Fits guard's rules for prose.

The risk probe predicts whether the object about to be mentioned is absent, and the mention probe whether an
object is about to be mentioned at all. Three rules share both probes, with increasing risk thresholds, so
more steering vectors apply as the risk rises.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import accumulate, filterfalse
from math import isnan
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, softplus

from calibration_artifacts.fitting import LinearProbe, fit_probe, normalize_states
from calibration_artifacts.profile import RISK_SCALE, Rules
from groundsteer.calibrate.labeling import LabelledCompletion
from groundsteer.calibrate.tensor_table import (
    SYNTHETIC_IMAGE_INDEX,
    TensorTable,
    build_condition,
    build_rules,
)
from groundsteer.datasets.class_lexicon import ClassLexicon
from groundsteer.datasets.images import ImageRecord
from groundsteer.prompt import PromptKind
from groundsteer.scoring.bootstrap import compute_auc
from steering_kernels import layout
from steering_kernels.reference import compute_risk_scores

# Each rule's threshold, as a quantile of the risk at first mentions.
THRESHOLD_QUANTILES = (0.01, 0.65, 0.85)
# In other kinds, a changed word can duplicate an item or break a format, so their tokens are negatives.
PROSE_KINDS = frozenset(
    {
        PromptKind.CAPTION,
        PromptKind.ALT_TEXT,
        PromptKind.SYSTEM_PROMPT,
        PromptKind.SEVERAL_TURNS,
        PromptKind.CUSTOM,
    }
)
# A token is mapped to an object if it starts that object's name in more than this fraction of its uses.
MIN_NAME_START_FRACTION = 0.6
# A mention is likely at a position where its probability exceeds this fraction of the table's maximum.
MIN_RELATIVE_MENTION_PROB = 0.02
# The weight of a judge's label, where ground truth has weight 1.
MODEL_LABEL_WEIGHT = 0.15
# The weight of a repeated mention, where a first mention has weight 1.
REPEATED_MENTION_WEIGHT = 0.3
RISK_L2_PENALTY = 150
MENTION_L2_PENALTY = 10
# The mention probe's negatives are subsampled to about this many.
NON_MENTION_TOKEN_COUNT = 30000

# The steering vectors' objective. Mentioning an absent object costs 1. For a present object: the reward for
# mentioning one that the completion omits, the cost of delaying one, and the cost of repeating one.
RECALL_REWARD = 0.5
DELAY_COST = 0.4
REPETITION_COST = 0.1
MIN_RARITY = 0.1
# The KL divergence, in nats, that is worth spending to avoid one certain hallucination.
REWARD_SCALE = 16.0
STEERING_L2_PENALTY = 2.0


class TokenLabel(NamedTuple):
    """The object whose name a token starts."""

    name: str
    is_ground_truth: bool
    # The smoothed mean over its mentions, used for an image that has no label for this object.
    prior_p_absent: float


def _find_mention_positions(labelled: LabelledCompletion) -> list[int]:
    """Return the position of each mention's first token."""
    end_offsets = list(accumulate(map(len, labelled.completion.token_texts)))
    return [bisect_right(end_offsets, mention.start) for mention in labelled.mentions]


def _label_tokens(completions: list[LabelledCompletion]) -> dict[int, TokenLabel]:
    """Map the id of each token that usually starts one object's name to that object."""
    token_counts, p_absent_by_start = Counter[int](), defaultdict(list)
    for labelled in completions:
        token_ids = labelled.completion.token_ids
        token_counts.update(token_ids)
        for position, mention in zip(_find_mention_positions(labelled), labelled.mentions):
            key = token_ids[position], mention.name, mention.is_ground_truth
            p_absent_by_start[key].append(mention.p_absent)
    return {
        token_id: TokenLabel(name, is_ground_truth, fmean([0.5, *filterfalse(isnan, p_absent)]))
        for (token_id, name, is_ground_truth), p_absent in p_absent_by_start.items()
        if len(p_absent) > MIN_NAME_START_FRACTION * token_counts[token_id]
    }


@dataclass
class CandidateTable(TensorTable):
    """A row for each generated token. Fields after `is_prose` are [num_rows, num_candidates]."""

    is_prose: Tensor
    # The top candidates, most likely first.
    token_ids: Tensor
    logprobs: Tensor
    # Whether the re-ranking kernel may change this candidate's logit.
    is_rerankable: Tensor
    # 0 for a candidate that starts no object's name.
    label_weight: Tensor
    p_absent: Tensor
    mentioned_before: Tensor
    mentioned_later: Tensor
    # The fraction of images in which the object is absent.
    rarity: Tensor

    @property
    def mention_probs(self) -> Tensor:
        """[num_rows, num_candidates]: the probability times the label weight; 0 outside prose."""
        return self.logprobs.exp() * self.label_weight * self.is_prose[:, None]

    @property
    def first_mention_probs(self) -> Tensor:
        """[num_rows]: the probability of mentioning an object that the completion has not yet mentioned."""
        return (self.mention_probs * ~self.mentioned_before).sum(1)

    @property
    def likely_mention_mask(self) -> Tensor:
        """[num_rows]. The threshold is relative, so that it also suits a model with flat distributions."""
        probs = self.mention_probs.sum(1)
        return probs > MIN_RELATIVE_MENTION_PROB * probs.max()


class CandidateLabeller:
    """Labels each candidate token with the object that it would mention, and that object's `p_absent`."""

    def __init__(
        self,
        completions: list[LabelledCompletion],
        images: list[ImageRecord],
        lexicon: ClassLexicon,
        token_groups: list[int],
    ) -> None:
        token_labels = _label_tokens(completions)
        # Object 0 represents every token that starts no object's name.
        objects = [
            TokenLabel("", False, 0.0),
            *{label.name: label for label in token_labels.values()}.values(),
        ]
        self.object_indices = {label.name: index for index, label in enumerate(objects)}
        self.image_indices: dict[Path | None, int] = {image.path: index for index, image in enumerate(images)}

        # [vocab_size]
        self.object_by_token = torch.zeros(len(token_groups), dtype=torch.long)
        self.object_by_token[list(token_labels)] = torch.tensor(
            [self.object_indices[label.name] for label in token_labels.values()], dtype=torch.long
        )
        self.is_word = torch.tensor(token_groups) == layout.WORDS

        # [num_objects]
        is_ground_truth = torch.tensor([label.is_ground_truth for label in objects])
        model_label_weight = MODEL_LABEL_WEIGHT if is_ground_truth.any() else 1.0
        self.label_weight = torch.where(is_ground_truth, 1.0, model_label_weight)
        self.label_weight[0] = 0

        # [num_images, num_objects]: the prior, overwritten by mention labels and then by ground truth.
        self.p_absent = torch.tensor([label.prior_p_absent for label in objects]).repeat(len(images), 1)
        for completion, mentions in completions:
            if (image_index := self.image_indices.get(completion.request.image_path)) is None:
                continue
            for mention in mentions:
                if mention.is_labelled:
                    self.p_absent[image_index, self.object_indices.get(mention.name, 0)] = mention.p_absent
        for image_index, image in enumerate(images):
            for object_index in is_ground_truth.nonzero()[:, 0].tolist():
                if (is_present := image.has_class(objects[object_index].name, lexicon)) is not None:
                    self.p_absent[image_index, object_index] = float(not is_present)
        self.rarity = torch.where(is_ground_truth, self.p_absent.mean(0), 1).clamp_min(MIN_RARITY)

    def build_table(self, labelled: LabelledCompletion) -> CandidateTable:
        """Return a row for each token of the completion."""
        completion, num_tokens = labelled.completion, len(labelled.completion.token_ids)
        image_index = self.image_indices.get(completion.request.image_path, SYNTHETIC_IMAGE_INDEX)
        is_prose = image_index != SYNTHETIC_IMAGE_INDEX and completion.request.prompt.kind in PROSE_KINDS
        first_positions = torch.full((len(self.label_weight),), torch.inf)
        for position, mention in reversed(list(zip(_find_mention_positions(labelled), labelled.mentions))):
            first_positions[self.object_indices.get(mention.name, 0)] = position
        object_indices = self.object_by_token[completion.candidate_ids]
        is_word = self.is_word[completion.candidate_ids]
        is_plausible = completion.logprobs >= completion.logprobs[:, :1] - layout.PLAUSIBLE_NATS
        mentioned_before = first_positions[object_indices] < torch.arange(num_tokens)[:, None]
        return CandidateTable(
            image_index=torch.full((num_tokens,), image_index),
            hidden_states=completion.hidden_states,
            is_prose=torch.full((num_tokens,), is_prose),
            token_ids=completion.candidate_ids,
            logprobs=completion.logprobs,
            is_rerankable=is_word & is_word[:, :1] & is_plausible,
            label_weight=self.label_weight[object_indices],
            p_absent=self.p_absent[image_index, object_indices],
            mentioned_before=mentioned_before,
            mentioned_later=first_positions[object_indices].isfinite() & ~mentioned_before,
            rarity=self.rarity[object_indices],
        )


def _fit_risk_probe(candidates: CandidateTable, layer_index: int) -> LinearProbe:
    """The target is the expected `p_absent` over all candidates, not only that of the generated token."""
    rows = candidates[candidates.likely_mention_mask]
    mass = rows.mention_probs * torch.where(rows.mentioned_before, 2 * REPEATED_MENTION_WEIGHT, 1)
    targets = (mass * rows.p_absent).sum(1) / mass.sum(1)
    weights = mass.sum(1) / rows.mention_probs.sum(1).sqrt()
    return fit_probe(rows.hidden_states[:, layer_index], targets, RISK_L2_PENALTY, weights)


def _fit_mention_probe(candidates: CandidateTable, layer_index: int) -> LinearProbe:
    is_mention = candidates.likely_mention_mask
    mask = candidates.sample_row_mask(is_mention, NON_MENTION_TOKEN_COUNT)
    labels = is_mention[mask]
    return fit_probe(
        candidates.hidden_states[mask, layer_index], labels, MENTION_L2_PENALTY, 1 + 3.0 * labels
    )


def compute_held_out_auc(train: CandidateTable, test: CandidateTable, layer_index: int) -> float:
    """Fit the risk probe on `train`, and return its AUC where the top token in `test` is a first mention."""
    test = test[test.is_prose & (test.label_weight[:, 0] == 1) & ~test.mentioned_before[:, 0]]
    probe = _fit_risk_probe(train, layer_index)
    return compute_auc(probe(test.hidden_states[:, layer_index]), test.p_absent[:, 0] > 0.5)


def compute_risks(rules: Rules, hidden_states: Tensor) -> Tensor:
    """Return each rule's risk [num_tokens, num_rules] for `hidden_states` [num_tokens, hidden_size]."""
    return torch.cat(
        [
            compute_risk_scores(normalize_states(chunk), rules.condition_weights, rules.offsets)
            for chunk in hidden_states.split(16384)
        ]
    )


def compute_fired_mask(rules: Rules, hidden_states: Tensor) -> Tensor:
    """Return [num_tokens, num_rules]: whether each rule fires at the default threshold of 0."""
    return compute_risks(rules, hidden_states) > 0


def _compute_rewards(rows: CandidateTable) -> tuple[Tensor, Tensor]:
    """Return each candidate's reward per unit of probability, and its cost per unit of probability lost."""
    absent = rows.label_weight * rows.p_absent
    present = rows.label_weight * (1 - rows.p_absent)
    # Mentioning an object that is in nearly every calibration image is safe only on that data set.
    rarity = rows.rarity.sqrt()
    omitted = present * ~(rows.mentioned_before | rows.mentioned_later)
    hallucinated = absent * torch.where(rows.mentioned_before, REPEATED_MENTION_WEIGHT, 1)
    # Mentioning an object earlier has no reward, and mentioning it more often leads to repetition loops.
    repeated = (rows.label_weight > 0) * (1 - rows.p_absent) * rows.mentioned_before
    rewards = RECALL_REWARD * omitted * rarity - hallucinated / rarity - REPETITION_COST * repeated
    delayed = present * (rows.mentioned_later + REPEATED_MENTION_WEIGHT * rows.mentioned_before)
    return REWARD_SCALE * rewards, REWARD_SCALE * (DELAY_COST * delayed + REPETITION_COST * repeated)


def _fit_steering_vectors(
    rows: CandidateTable, fired_mask: Tensor, layer_index: int, token_ids: Tensor, readout: Tensor
) -> Tensor:
    """Return [num_rules, hidden_size], maximizing the reward minus the KL divergence from the plain model.

    `fired_mask` is [num_rows, num_rules].
    """
    rewards, suppression_costs = _compute_rewards(rows)
    columns = torch.searchsorted(token_ids, rows.token_ids).clamp_max(len(token_ids) - 1)
    # Optimize in units where a unit-norm steering vector changes a logit by about 1.
    state_norms = rows.hidden_states[:, layer_index].float().norm(dim=1)
    readout_norm = readout.norm(dim=0).mean()
    token_readout = (readout / readout_norm).T.contiguous()
    rule_scales = fired_mask * (state_norms.mean() / state_norms)[:, None]
    # Re-ranking redistributes probability among the rerankable candidates, and preserves their total mass.
    plain_logprobs = rows.logprobs.where(rows.is_rerankable, -1e4).log_softmax(1)
    mass = (rows.logprobs.exp() * rows.is_rerankable).sum(1, keepdim=True)
    steering_vectors = torch.zeros(len(readout), fired_mask.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([steering_vectors], max_iter=50, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        logit_deltas = (embedding(columns, token_readout @ steering_vectors) * rule_scales[:, None]).sum(2)
        steered_logprobs = (plain_logprobs + logit_deltas).log_softmax(1)
        probs = steered_logprobs.exp()
        divergence, reward = probs * (steered_logprobs - plain_logprobs), probs * rewards
        suppression = suppression_costs * softplus(plain_logprobs.exp() - probs, beta=50)
        loss = (mass * (divergence - reward + suppression)).sum()
        loss = loss + STEERING_L2_PENALTY * steering_vectors.square().sum()
        loss.backward()
        return loss

    with torch.enable_grad():
        optimizer.step(compute_loss)
    return steering_vectors.detach().T * state_norms.mean() / readout_norm


def fit_rules(candidates: CandidateTable, layer_index: int, token_ids: Tensor, readout: Tensor) -> Rules:
    """Return one rule for each of THRESHOLD_QUANTILES.

    `readout` [hidden_size, num_tokens] has a column for each of the sorted `token_ids`.
    """
    risk_probe = _fit_risk_probe(candidates, layer_index)
    is_mention = build_condition(_fit_mention_probe(candidates, layer_index))
    probs = candidates.first_mention_probs
    risks = risk_probe(candidates.hidden_states[probs > probs.max() / 2, layer_index])
    thresholds = risks.quantile(torch.tensor(THRESHOLD_QUANTILES)).tolist()
    rules = build_rules(
        [[build_condition(risk_probe, RISK_SCALE, threshold), is_mention] for threshold in thresholds]
    )
    fired_mask = compute_fired_mask(rules, candidates.hidden_states[:, layer_index])
    is_steerable = fired_mask.any(1) & (candidates.is_rerankable.sum(1) > 1)
    if not is_steerable.any():
        return rules
    steering_vectors = _fit_steering_vectors(
        candidates[is_steerable], fired_mask[is_steerable], layer_index, token_ids, readout
    )
    return rules._replace(steering_vectors=steering_vectors)
