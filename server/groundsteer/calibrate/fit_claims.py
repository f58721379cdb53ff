"""Fits two probes on the hidden state at a word: whether it names an object, and whether that is absent."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor

from calibration_artifacts.fitting import LinearProbe, fit_probe
from calibration_artifacts.profile import RISK_SCALE, Rules
from groundsteer.calibrate.labeling import LabelledCompletion
from groundsteer.calibrate.tensor_table import TensorTable, build_condition, build_rules
from groundsteer.scoring.bootstrap import compute_auc
from groundsteer.steering.claims import continues_word
from steering_kernels.methods import ABSENT, CLAIM, HINDSIGHT

# Sample weights for the absence probe. The head word of a first mention with ground truth has weight 1.
MODEL_LABEL_WEIGHT = 0.4
REPEATED_MENTION_WEIGHT = 0.2
MODIFIER_WEIGHT = 0.3
OBJECT_L2_PENALTY = 10
ABSENCE_L2_PENALTY = 200
# The object probe's negatives are subsampled to about this many.
NON_OBJECT_WORD_COUNT = 40000
# The absence probe needs this many absent objects, and as many present ones.
MIN_OBJECTS_PER_CLASS = 5


@dataclass
class WordTable(TensorTable):
    """A row for each token that ends a word or is punctuation, with the hidden state at that token."""

    is_object: Tensor
    p_absent: Tensor
    is_ground_truth: Tensor
    is_first_mention: Tensor
    # The last word of the object's name. The words before it are modifiers.
    is_head: Tensor

    @classmethod
    def from_completion(cls, labelled: LabelledCompletion, image_index: int) -> Self:
        token_texts = labelled.completion.token_texts
        end_offsets = torch.tensor(list(accumulate(map(len, token_texts[:-1]))), dtype=torch.long)
        is_word_end = [
            not (continues_word(next_text) and text[-1:].isalpha())
            for text, next_text in pairwise(token_texts)
        ]
        table = cls(
            image_index=torch.full(end_offsets.shape, image_index),
            # The hidden state at token i is the one that produced token i + 1.
            hidden_states=labelled.completion.hidden_states[1:],
            p_absent=torch.zeros(end_offsets.shape),
            **{
                name: torch.zeros(end_offsets.shape, dtype=torch.bool)
                for name in ("is_object", "is_ground_truth", "is_first_mention", "is_head")
            },
        )
        seen_names = set()
        for mention in labelled.mentions:
            in_mention = (mention.start < end_offsets) & (end_offsets <= mention.stop)
            table.is_object[in_mention] = True
            table.p_absent[in_mention] = mention.p_absent
            table.is_ground_truth[in_mention] = mention.is_ground_truth
            table.is_first_mention[in_mention] = mention.name not in seen_names
            table.is_head[end_offsets == mention.stop] = True
            seen_names.add(mention.name)
        return table[torch.tensor(is_word_end, dtype=torch.bool)]

    @property
    def evaluation_mask(self) -> Tensor:
        """Labelled first mentions; only those with ground truth, if enough of those are absent."""
        mask = self.is_head & self.is_first_mention & ~self.p_absent.isnan()
        return mask & self.is_ground_truth if self.has_ground_truth() else mask

    def has_ground_truth(self) -> bool:
        """Whether ground truth marks enough first mentions as absent."""
        mask = self.is_head & self.is_first_mention & self.is_ground_truth
        return bool((mask & (self.p_absent > 0.5)).sum() >= MIN_OBJECTS_PER_CLASS)

    def has_enough_examples(self) -> bool:
        p_absent = self.p_absent[self.is_head & self.is_first_mention]
        return bool(min(p_absent.nansum(), (1 - p_absent).nansum()) >= MIN_OBJECTS_PER_CLASS)


def _fit_absence_probe(words: WordTable, layer_index: int) -> LinearProbe:
    objects = words[words.is_object & ~words.p_absent.isnan()]
    model_label_weight = MODEL_LABEL_WEIGHT if objects.is_ground_truth.any() else 1.0
    weights = (
        torch.where(objects.is_ground_truth, 1.0, model_label_weight)
        * torch.where(objects.is_first_mention, 1, REPEATED_MENTION_WEIGHT)
        * torch.where(objects.is_head, 1, MODIFIER_WEIGHT)
    )
    return fit_probe(objects.hidden_states[:, layer_index], objects.p_absent, ABSENCE_L2_PENALTY, weights)


def compute_held_out_auc(train: WordTable, test: WordTable, layer_index: int) -> float:
    """Fit the absence probe on `train`, and return its AUC on the first mentions in `test`."""
    test = test[test.evaluation_mask]
    probe = _fit_absence_probe(train, layer_index)
    return compute_auc(probe(test.hidden_states[:, layer_index]), test.p_absent > 0.5)


class ClaimProbes(NamedTuple):
    object_probe: LinearProbe
    absence_probe: LinearProbe

    @classmethod
    def fit(cls, words: WordTable, layer_index: int) -> Self:
        sample = words[words.sample_row_mask(words.is_object, NON_OBJECT_WORD_COUNT)]
        # Upweight the subsampled negatives, to keep the class prior.
        negative_weight = (~words.is_object).sum() / (~sample.is_object).sum().clamp_min(1)
        weights = torch.where(sample.is_object, 1, negative_weight)
        hidden_states = sample.hidden_states[:, layer_index]
        object_probe = fit_probe(hidden_states, sample.is_object, OBJECT_L2_PENALTY, weights)
        return cls(object_probe, _fit_absence_probe(words, layer_index))

    def build_rules(self) -> dict[str, Rules]:
        """Return the rules by method. They are only read, so their steering vectors are zero."""
        is_object = build_condition(self.object_probe)
        is_absent = build_condition(self.absence_probe, RISK_SCALE)
        return {
            CLAIM: build_rules([[is_object]]),
            ABSENT: build_rules([[is_absent]]),
            HINDSIGHT: build_rules([[is_absent, is_object]]),
        }
