"""Labelling the object mentions of a completion."""

from pathlib import Path

import pytest

from groundsteer.calibrate.labeling import JudgeLabeller
from groundsteer.datasets.images import ImageRecord, attach_lexicon

IMAGE_PATH = Path("dock.jpg")
COMPLETION_TEXT = "A worker drives a forklift past a truck and a pallet."


class TruckDenyingJudge:
    def query_log_odds(self, queries):
        return [-6.0 if name == "truck" else 6.0 for _, name in queries]


def label_mentions(image):
    other_image = ImageRecord(Path("other_image.jpg"), frozenset({"pallet"}))
    labeller = JudgeLabeller(TruckDenyingJudge(), *attach_lexicon([image, other_image], None, set()))
    (mentions,) = labeller.label_texts([(IMAGE_PATH, COMPLETION_TEXT)])
    return {
        COMPLETION_TEXT[mention.start : mention.stop]: (round(mention.p_absent), mention.is_ground_truth)
        for mention in mentions
    }


@pytest.mark.parametrize(("partial", "expected_pallet"), [(False, (1, True)), (True, (0, False))])
def test_ground_truth_takes_precedence_and_the_judge_labels_other_classes(partial, expected_pallet):
    labels = label_mentions(ImageRecord(IMAGE_PATH, frozenset({"forklift"}), partial=partial))
    assert labels == {
        "worker": (0, False),
        "forklift": (0, True),
        "truck": (1, False),
        "pallet": expected_pallet,
    }


def test_an_unclear_answer_leaves_the_object_unlabelled():
    class TruckAbstainingJudge:
        def query_log_odds(self, queries):
            return [None if name == "truck" else 6.0 for _, name in queries]

    labeller = JudgeLabeller(
        TruckAbstainingJudge(), *attach_lexicon([ImageRecord(IMAGE_PATH, labelled=False)], None, set())
    )
    (mentions,) = labeller.label_texts([(IMAGE_PATH, COMPLETION_TEXT)])
    assert [mention.name for mention in mentions if not mention.is_labelled] == ["truck"] and len(
        mentions
    ) == 4
