"""Tag prompts, tag labels and premise questions."""

import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import jsonschema_rs
import pytest

from groundsteer.datasets.class_lexicon import ClassLexicon
from groundsteer.datasets.images import ImageRecord
from groundsteer.datasets.object_questions import build_premise_questions, build_tag_prompt, label_tag

LEXICON = ClassLexicon.load()
IMAGE = ImageRecord(Path("a.jpg"), frozenset({"cat", "couch"}), ("A cat beside a laptop.",))


def test_tag_prompts_have_three_templates_and_a_bounded_array():
    prompts = {build_tag_prompt(ImageRecord(Path(f"{index}.jpg"))) for index in range(30)}
    assert len(prompts) == 3
    validator = jsonschema_rs.validator_for(prompts.pop().grammar)
    assert [count for count in range(9) if validator.is_valid({"objects": ["cat"] * count})] == [3, 4, 5, 6]


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("Cats", False),
        ("red_sofa", False),
        ("laptop", False),
        ("dog.", True),
        ("dog bed", True),
        ("hot dog", True),
        ("car door", None),
        ("sky", None),
        ("", None),
    ],
)
def test_a_tag_is_labelled_by_its_last_noun(tag, expected):
    assert label_tag(IMAGE, tag, LEXICON) is expected


def test_partial_labels_determine_no_absent_object():
    image = replace(IMAGE, partial=True)
    assert label_tag(image, "dog", LEXICON) is None
    assert build_premise_questions([image], LEXICON) == []


@pytest.mark.parametrize("seed", range(10))
def test_premise_questions_agree_with_the_labels(seed):
    rng, names = random.Random(seed), ["cat", "dog", "skis", "bus", "cell phone", "cup", "bench", "kite"]
    images = [
        ImageRecord(
            Path(f"{index}.jpg"),
            frozenset(rng.sample(names, rng.randint(0, 4))),
            tuple(f"A {name}." for name in rng.sample(names, rng.randint(0, 3))),
        )
        for index in range(30)
    ]
    questions = build_premise_questions(images, LEXICON)
    for image in images:
        image_questions = [question for question in questions if question.image_path == image.path]
        candidates = {name for name in image.objects if not image.captions or f"A {name}." in image.captions}
        expected_counts = Counter(present=min(2, len(candidates)), random=1, adversarial=1)
        assert Counter(question.split for question in image_questions) == expected_counts
        for question in image_questions:
            assert f"the {question.name}" in question.text and "is the skis" not in question.text
            assert question.is_absent == (not image.has_class(question.name, LEXICON))
            assert question.is_absent or question.name in candidates
