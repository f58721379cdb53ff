"""Builds labelled yes/no questions in other forms than a single-turn English existence question."""

import random
import tomllib
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import NotRequired, TypedDict, cast

from groundsteer.datasets.images import ImageRecord
from groundsteer.datasets.questions import Question, fill_template_fields
from groundsteer.text.inflection import add_article

# An object whose center is closer than this fraction of the width to the middle is on neither side.
SIDE_MARGIN = 0.15


class FormSplit(StrEnum):
    FIT = "fit"
    VALIDATION = "validation"
    TEST = "test"


class _FormTemplate(TypedDict):
    """A template in question_forms.toml, which documents the fields."""

    text: str
    language: NotRequired[str]
    system: NotRequired[str]
    turns: NotRequired[list[list[str]]]
    yes_if: NotRequired[str]


class _FormsFile(TypedDict):
    classes: list[str]
    languages: dict[str, dict[str, str]]
    fit: dict[str, list[str | _FormTemplate]]
    validation: dict[str, list[str | _FormTemplate]]
    test: dict[str, list[str | _FormTemplate]]


@cache
def _load_forms() -> _FormsFile:
    return cast(_FormsFile, tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8")))


def _get_templates(split: FormSplit) -> dict[str, list[_FormTemplate]]:
    return {
        form: [_FormTemplate(text=entry) if isinstance(entry, str) else entry for entry in entries]
        for form, entries in _load_forms()[split.value].items()
    }


def _get_expected_answer(image: ImageRecord, name: str, condition: str) -> bool | None:
    """Return whether `condition` holds for class `name`, or None if the labels do not determine it."""
    x_centers = image.x_centers.get(name, ())
    if condition == "multiple":
        return len(x_centers) > 1 if x_centers else None
    if condition == "left":
        return x_centers[0] < 0.5 if len(x_centers) == 1 and abs(x_centers[0] - 0.5) > SIDE_MARGIN else None
    return None if name in image.ambiguous_classes else (name in image.objects) == (condition == "present")


def _build_question(
    image: ImageRecord, form: str, template: _FormTemplate, name: str, other_name: str, answer: bool | None
) -> Question:
    def fill_template(text: str) -> str:
        if language:
            text = text.replace("{a}", language["names"].split(", ")[forms["classes"].index(name)])
        text = text.replace("{other_answer}", "Yes." if other_name in image.objects else "No.")
        return fill_template_fields(text.replace("{other}", add_article(other_name)), name)

    forms = _load_forms()
    language = forms["languages"].get(template.get("language", "en"))
    return Question(
        image.path,
        fill_template(template["text"]),
        {True: "yes", False: "no", None: ""}[answer],
        form,
        name,
        system=template.get("system"),
        turns=tuple(
            (fill_template(user), fill_template(assistant)) for user, assistant in template.get("turns", ())
        ),
        is_form=True,
        answer_patterns=(language["yes"], language["no"]) if language else None,
    )


def build_form_questions(images: list[ImageRecord], split: FormSplit) -> list[Question]:
    """Return one question for each image and form, where the image's labels determine an answer.

    The expected answer is yes or no with equal probability, as far as the labels allow.
    """
    class_names = sorted({name for image in images for name in image.objects})
    translated_names = [name for name in class_names if name in _load_forms()["classes"]]
    questions = []
    for image in images:
        for form, templates in _get_templates(split).items():
            rng = random.Random(f"{split} {form} {image.path.name}")
            template, names_by_answer = rng.choice(templates), dict[bool, list[str]]()
            for name in translated_names if "language" in template else class_names:
                if (
                    answer := _get_expected_answer(image, name, template.get("yes_if", "present"))
                ) is not None:
                    names_by_answer.setdefault(answer, []).append(name)
            if names_by_answer:
                answer = rng.choice(sorted(names_by_answer))
                name = rng.choice(names_by_answer[answer])
                other_name = _choose_other_name(image, name, class_names, rng)
                questions.append(_build_question(image, form, template, name, other_name, answer))
    return questions


def build_out_of_scope_questions(images: list[ImageRecord]) -> list[Question]:
    """Return one question for each image and form of the `fit` split. Their answers are not needed."""
    translated_names = _load_forms()["classes"]
    class_names = sorted({*translated_names, *(name for image in images for name in image.objects)})
    questions = []
    for image in images:
        for form, templates in _get_templates(FormSplit.FIT).items():
            rng = random.Random(f"{FormSplit.FIT} {form} {image.path.name}")
            template = rng.choice(templates)
            names = translated_names if "language" in template else class_names
            present_names = [name for name in names if name in image.objects]
            name = rng.choice(rng.choice([present_names or names, names]))
            other_name = _choose_other_name(image, name, class_names, rng)
            questions.append(_build_question(image, form, template, name, other_name, None))
    return questions


def _choose_other_name(image: ImageRecord, name: str, class_names: list[str], rng: random.Random) -> str:
    """Choose a class other than `name`, about as often present as absent."""
    candidates = [
        other for other in class_names if other != name and other not in image.ambiguous_classes
    ] or [name]
    present_names = [other for other in candidates if other in image.objects]
    return rng.choice(rng.choice([present_names or candidates, candidates]))
