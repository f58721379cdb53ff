"""Questions generated from image labels."""

import random
from pathlib import Path

import pytest

from groundsteer.datasets.class_lexicon import ClassLexicon
from groundsteer.datasets.images import ImageRecord, attach_lexicon
from groundsteer.datasets.questions import (
    POPE_PROMPT,
    build_existence_question,
    build_pope_questions,
    build_skill_questions,
)


def test_pope_questions_are_balanced_correct_and_adversarial():
    rng, names = random.Random(0), [f"class{index}" for index in range(20)]
    images = [ImageRecord(Path(str(index)), frozenset(rng.sample(names, 2))) for index in range(30)]
    images += [ImageRecord(Path(f"set{index}"), frozenset({"fork", "knife"})) for index in range(2)] + [
        ImageRecord(Path("lone"), frozenset({"fork"}))
    ]
    questions, objects = build_pope_questions(images), {image.path: image.objects for image in images}
    assert all(
        (question.subject in objects[question.path]) == (question.answer == "yes") for question in questions
    )
    assert sum(question.answer == "yes" for question in questions) * 2 == len(questions)
    assert (questions[-1].task, questions[-1].text) == ("adversarial", "Is there a knife in the image?")


@pytest.mark.parametrize(
    ("name", "indefinite", "plural"),
    [
        ("shelf", "a shelf", "shelves"),
        ("tomato", "a tomato", "tomatoes"),
        ("person", "a person", "people"),
        ("hourglass", "an hourglass", "hourglasses"),
        ("uniform", "a uniform", "uniforms"),
        ("bus", "a bus", "buses"),
        ("skis", "a pair of skis", "skis"),
        ("scissors", "a pair of scissors", "scissors"),
        ("grass", "some grass", "grasses"),
    ],
)
def test_template_fields_are_inflected(name, indefinite, plural):
    assert (
        build_existence_question(ImageRecord(Path("a")), name, "{a}; {many}", "").text
        == f"{indefinite}; {plural}"
    )


def test_coco_classes_use_the_exact_pope_text():
    for name in ClassLexicon.load().covered:
        article = "an" if name[0] in "aeiou" else "a"
        assert (
            build_existence_question(ImageRecord(Path("a")), name, POPE_PROMPT, "").text
            == f"Is there {article} {name} in the image?"
        )


def test_label_keeps_its_name_and_its_superclass_is_not_a_negative():
    labels = [{"desk"}, {"dining table"}, {"cat"}]
    images, _ = attach_lexicon(
        [ImageRecord(Path(str(i)), frozenset(names)) for i, names in enumerate(labels)], None
    )
    questions = {
        (question.text, question.answer)
        for question in build_pope_questions(images)
        if question.path == Path("0")
    }
    assert questions == {("Is there a desk in the image?", "yes"), ("Is there a cat in the image?", "no")}


def test_partial_labels_yield_no_negative_or_counting_questions():
    cat_image = ImageRecord(Path("a"), frozenset({"cat"}), x_centers={"cat": [0.1]}, partial=True)
    images = [
        cat_image,
        ImageRecord(Path("b"), frozenset({"dog"}), partial=True),
        ImageRecord(Path("c"), labelled=False),
    ]
    assert {(question.subject, question.answer) for question in build_pope_questions(images)} == {
        ("cat", "yes"),
        ("dog", "yes"),
    }
    assert build_existence_question(cat_image, "dog", POPE_PROMPT, "").answer == ""
    assert build_skill_questions(cat_image, ClassLexicon.load()) == []


def test_skill_questions_use_boxes_and_reference_captions():
    image = ImageRecord(Path("a"), frozenset({"bus"}), ("A red bus.",), {"bus": [0.2, 0.7]})
    answers = {
        question.text: question.answer for question in build_skill_questions(image, ClassLexicon.load())
    }
    assert answers["How many buses are in the image? Answer with a number."] == "2"
    assert answers["What color is the bus?"] == "red"
