"""The inputs of the tasks that measure the server's error probability for individual values."""

from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from groundsteer.datasets.class_lexicon import ClassLexicon
from groundsteer.datasets.field_labels import FieldRecord, build_extraction_prompt
from groundsteer.datasets.images import ImageRecord
from groundsteer.datasets.object_questions import PremiseQuestion, build_premise_questions, build_tag_prompt
from groundsteer.datasets.prompt_suite import PromptCase
from groundsteer.prompt import Prompt, PromptKind


class ValueTask(StrEnum):
    TAGS = "tags"
    FIELDS = "fields"
    PREMISES = "premises"
    CLAIMS = "claims"

    @property
    def is_json(self) -> bool:
        """Whether the completion is JSON, for which the server reports `fields` instead of `claims`."""
        return self in (ValueTask.TAGS, ValueTask.FIELDS)


class ValueCase(NamedTuple):
    """One prompt about the image at `path`, and the ground truth for the values in its completion."""

    path: Path
    prompt: Prompt
    labels: ImageRecord | FieldRecord | PremiseQuestion


def build_value_cases(
    task: ValueTask,
    images: list[ImageRecord],
    documents: list[FieldRecord],
    lexicon: ClassLexicon,
    caption_cases: list[PromptCase],
) -> list[ValueCase]:
    """Return the cases of `task`. FIELDS uses `documents`, and the other tasks use the labelled `images`."""
    match task:
        case ValueTask.TAGS:
            return [ValueCase(image.path, build_tag_prompt(image), image) for image in images]
        case ValueTask.FIELDS:
            return [ValueCase(record.path, build_extraction_prompt(record), record) for record in documents]
        case ValueTask.CLAIMS:
            image_by_path = {image.path: image for image in images}
            return [ValueCase(case.path, case.prompt, image_by_path[case.path]) for case in caption_cases]
        case ValueTask.PREMISES:
            # A premise is scored from the prompt, so one completion token is enough.
            return [
                ValueCase(
                    question.image_path,
                    Prompt.from_text(question.text, 1, PromptKind.SHORT_QUESTION),
                    question,
                )
                for question in build_premise_questions(images, lexicon)
            ]
