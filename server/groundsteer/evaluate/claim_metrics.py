"""Scores the `p_absent` of the server's claims against ground-truth labels."""

from itertools import compress
from typing import NamedTuple

import numpy as np

from groundsteer.datasets.class_lexicon import ClassLexicon, ClassMention
from groundsteer.evaluate.metrics import (
    Caption,
    ClassFilter,
    ReportedClaim,
    count_images,
    is_any_class,
    score_caption_ratio,
)
from groundsteer.scoring.bootstrap import Score, Scores
from groundsteer.text.inflection import singularize
from groundsteer.text.object_extraction import find_object_mentions

PRECISION_RECALL_THRESHOLDS = (0.3, 0.5, 0.7)
FALSE_POSITIVE_THRESHOLD = 0.5


class FirstMention(NamedTuple):
    """A caption's first mention of a class."""

    image_index: int
    is_absent: bool
    # NaN if no claim overlaps the mention.
    p_absent: float


def _has_overlap(claim: ReportedClaim, mention: ClassMention) -> bool:
    return claim.start < mention.stop and mention.start < claim.end


def find_first_mentions(
    caption: Caption, lexicon: ClassLexicon, class_filter: ClassFilter = is_any_class
) -> dict[ClassMention, float | None]:
    """Map the first mention of each class to the highest `p_absent` of an overlapping claim, or to None."""
    mentions: dict[str, ClassMention] = {}
    for mention in caption.find_mentions(lexicon, class_filter):
        mentions.setdefault(mention.name, mention)
    return {
        mention: max(
            (claim.p_absent for claim in caption.claims or [] if _has_overlap(claim, mention)), default=None
        )
        for mention in mentions.values()
    }


def score_claims(captions: list[Caption], lexicon: ClassLexicon, class_filter: ClassFilter) -> Scores:
    """Score `p_absent` on each caption's first mention of each class that passes `class_filter`."""
    mentions = [
        FirstMention(
            caption.image_index, mention.name not in caption.present_classes, np.nan if prob is None else prob
        )
        for caption in captions
        for mention, prob in find_first_mentions(caption, lexicon, class_filter).items()
    ]
    image_indices, is_absent, p_absent = np.array(mentions, float).reshape(-1, 3).T
    has_claim, image_count = ~np.isnan(p_absent), count_images(captions)

    def sum_by_image(values: np.ndarray) -> np.ndarray:
        return np.bincount(image_indices.astype(int), values.astype(float), image_count)

    def score_ratio(numerators: np.ndarray, denominators: np.ndarray) -> Score:
        return Score.ratio(sum_by_image(numerators), sum_by_image(denominators))

    auc_rows = [
        (mention.image_index, mention.p_absent, mention.is_absent)
        for mention in compress(mentions, has_claim)
    ]
    scores = {
        "AUC of p_absent": Score.from_auc(auc_rows, image_count),
        "mentions that no claim covers": score_ratio(~has_claim, np.ones(len(mentions))),
        "mean p_absent": score_ratio(np.nan_to_num(p_absent), has_claim),
        "covered mentions that are absent": score_ratio(is_absent * has_claim, has_claim),
    }
    for threshold in PRECISION_RECALL_THRESHOLDS:
        is_flagged = p_absent > threshold
        scores[f"precision above {threshold}"] = score_ratio(is_absent * is_flagged, is_flagged)
        # An absent object without a claim is a false negative.
        scores[f"recall above {threshold}"] = score_ratio(is_absent * is_flagged, is_absent)
    return scores


def _get_head_noun(phrase: str) -> str:
    return singularize(phrase.lower().rpartition(" ")[2])


def score_false_positives(
    captions: list[Caption], reference_captions: list[tuple[str, ...]], lexicon: ClassLexicon
) -> Score:
    """Score the false positive rate on objects outside `lexicon` that a reference caption mentions."""
    flagged_counts, claim_counts = [], []
    for caption, references in zip(captions, reference_captions):
        reference_nouns = {
            _get_head_noun(mention.name) for text in references for mention in find_object_mentions(text)
        }
        class_mentions = lexicon.find_mentions(caption.text)
        claims = [
            claim
            for claim in caption.claims or []
            if _get_head_noun(claim.text) in reference_nouns
            and not any(_has_overlap(claim, mention) for mention in class_mentions)
        ]
        flagged_counts.append(sum(claim.p_absent > FALSE_POSITIVE_THRESHOLD for claim in claims))
        claim_counts.append(len(claims))
    return score_caption_ratio(captions, flagged_counts, claim_counts)
