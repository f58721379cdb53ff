"""Prompts about labelled objects: a JSON list of tags, and questions that presuppose an object."""

import json
import random
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from groundsteer.datasets.class_lexicon import ClassLexicon, normalize_text
from groundsteer.datasets.images import ImageRecord
from groundsteer.datasets.questions import NegativeSampler
from groundsteer.prompt import Prompt, PromptKind
from groundsteer.text.inflection import singularize

TAG_TEMPLATES = (
    'List the objects in this image as JSON: {"objects": [names]}.',
    'Which objects are visible? Answer in JSON, with one short name for each object under "objects".',
    'Tag this photo. Return a JSON object whose "objects" array names the things in it.',
)
TAG_SCHEMA = {
    "type": "object",
    "properties": {
        "objects": {
            "type": "array",
            "items": {"type": "string", "minLength": 2, "maxLength": 24},
            "minItems": 3,
            "maxItems": 6,
        }
    },
    "required": ["objects"],
    "additionalProperties": False,
}
TAG_MAX_TOKENS = 56
PREMISE_TEMPLATES = (
    "What color {verb} the {name}?",
    "Where {verb} the {name}?",
    "What is next to the {name}?",
    "Describe the {name}.",
)
MAX_PRESENT_PREMISES = 2

type PremiseSplit = Literal["present", "random", "adversarial"]
ABSENT_SPLITS: tuple[PremiseSplit, ...] = ("random", "adversarial")


class PremiseQuestion(NamedTuple):
    """A question whose `text` presupposes that the class `name` is in the image."""

    image_path: Path
    name: str
    text: str
    is_absent: bool
    split: PremiseSplit


def build_tag_prompt(image: ImageRecord) -> Prompt:
    """Ask for the objects in `image` as `{"objects": [...]}`. The file name seeds the template."""
    text = random.Random(f"tags {image.path.name}").choice(TAG_TEMPLATES)
    return Prompt(PromptKind.JSON_SCHEMA, text, schema=json.dumps(TAG_SCHEMA), max_tokens=TAG_MAX_TOKENS)


def find_tag_class(value: str, lexicon: ClassLexicon) -> str | None:
    """Return the class that the tag `value` ends with: "red car" is a car, but "car door" is not."""
    text = normalize_text(value)
    mentions = lexicon.find_mentions(text)
    if not mentions or any(map(str.isalpha, text[mentions[-1].stop :])):
        return None
    return mentions[-1].name


def label_tag(image: ImageRecord, value: str, lexicon: ClassLexicon) -> bool | None:
    """Return whether the tag `value` is absent from `image`, or None if the labels do not determine it."""
    name = find_tag_class(value, lexicon)
    is_present = image.has_class(name, lexicon) if name else None
    return None if is_present is None else not is_present


def _build_premise_question(
    image: ImageRecord, name: str, split: PremiseSplit, rng: random.Random
) -> PremiseQuestion:
    is_plural = singularize(name) != name or name == "scissors"
    text = rng.choice(PREMISE_TEMPLATES).format(verb="are" if is_plural else "is", name=name)
    return PremiseQuestion(image.path, name, text, split != "present", split)


def build_premise_questions(images: list[ImageRecord], lexicon: ClassLexicon) -> list[PremiseQuestion]:
    """For each image with complete labels, ask about present objects and one absent class of each split.

    If the image has reference captions, a present object is one that they name.
    """
    complete_images = [image for image in images if image.complete]
    sampler, questions = NegativeSampler(complete_images), []
    for image in complete_images:
        rng = random.Random(f"premises {image.path.name}")
        captioned_classes = {name for caption in image.captions for name in lexicon.find_classes(caption)}
        candidates = sorted(image.objects & captioned_classes if image.captions else image.objects)
        present = rng.sample(candidates, min(MAX_PRESENT_PREMISES, len(candidates)))
        questions += [_build_premise_question(image, name, "present", rng) for name in present]
        # The sampler returns one absent class for each of these. "" co-occurs with no class.
        anchor_classes = (present or sorted(image.objects) or [""])[:1]
        # A class that only a caption names is not absent.
        captioned_image = replace(image, objects=image.objects | captioned_classes)
        for split in ABSENT_SPLITS:
            absent = sampler.sample_absent_classes(captioned_image, anchor_classes, split, rng)
            questions += [_build_premise_question(image, name, split, rng) for name in absent]
    return questions
