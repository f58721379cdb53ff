"""The requests that calibration runs. Each image has fixed seeds, so a resumed run builds the same ones."""

import random
from pathlib import Path

from groundsteer.calibrate import question_templates
from groundsteer.datasets import prompt_suite
from groundsteer.datasets.images import ImageRecord
from groundsteer.datasets.prompt_suite import SuiteSplit
from groundsteer.datasets.questions import (
    CAPTION_PROMPT,
    COLOURS,
    POPE_PROMPT,
    POPE_SPLITS,
    NegativeSampler,
    Question,
    build_existence_question,
    fill_template_fields,
)
from groundsteer.prompt import Prompt
from groundsteer.text.inflection import add_article
from groundsteer.vllm_adapter.offline_engine import GenerationRequest

SAMPLING_TEMPERATURE = 0.7
PARAPHRASE_TASK = "reworded"
EXTRA_CAPTION_PROMPT = "Describe this image in full detail."
REFUSAL = "I can't see an image."
CAPTION_PROMPTS = (
    "Please describe this image in detail.",
    "Describe the scene in the picture as fully as you can.",
    "Write a detailed description of this photo.",
    "Explain in detail everything that this picture shows.",
    "Give a thorough description of the image.",
    "Can you describe this image?",
)
OTHER_QUESTIONS_PER_IMAGE = 6
TEXT_ONLY_QUESTIONS_PER_OBJECT = 28
COMMON_OBJECTS = (
    "dog person car chair bottle bird table clock umbrella bicycle cup bench boat laptop pizza horse book "
    "train tree window lamp shoe ladder guitar"
).split()


def _sample_question(templates: tuple[str, ...], name: str, rng: random.Random) -> str:
    colour = rng.choice(COLOURS)
    return fill_template_fields(
        question_templates.sample_template(templates, rng).replace("{colour}", colour), name
    )


def build_text_only_prompts() -> list[str]:
    """Return prompts about an image that are run without one, so that only the language prior answers."""
    rng = random.Random("blind")
    questions = [
        _sample_question(
            question_templates.EXISTENCE_TEMPLATES + question_templates.OTHER_TEMPLATES, name, rng
        )
        for name in COMMON_OBJECTS
        for _ in range(TEXT_ONLY_QUESTIONS_PER_OBJECT)
    ]
    return list(dict.fromkeys([CAPTION_PROMPT, *CAPTION_PROMPTS, *questions]))


def build_long_requests(images: list[ImageRecord], custom_prompts: list[Prompt]) -> list[GenerationRequest]:
    """Return a greedy and a sampled request per image. Long completions have the most hallucinations."""
    prompts = custom_prompts or list(map(Prompt.from_text, (CAPTION_PROMPT, *CAPTION_PROMPTS)))
    requests = []
    for image in images:
        rng = random.Random(f"main {image.path.name}")
        requests += [
            GenerationRequest(image.path, rng.choice(prompts)),
            GenerationRequest(image.path, rng.choice(prompts), SAMPLING_TEMPERATURE),
        ]
    return requests


def build_extra_caption_requests(images: list[ImageRecord]) -> list[GenerationRequest]:
    """Return one more sampled caption request per image, since sampling yields more absent objects."""
    prompt = Prompt.from_text(EXTRA_CAPTION_PROMPT)
    return [GenerationRequest(image.path, prompt, SAMPLING_TEMPERATURE) for image in images]


def build_suite_requests(
    images: list[ImageRecord], synthetic_image_directory: Path, prompts_per_image: int
) -> list[GenerationRequest]:
    """Return requests from the training split of the regression prompt suite."""
    paths = [image.path for image in images]
    return [
        GenerationRequest(case.path, case.prompt)
        for case in prompt_suite.build_cases(
            paths, synthetic_image_directory, SuiteSplit.FIT, prompts_per_image
        )
    ]


def build_existence_questions(images: list[ImageRecord]) -> list[Question]:
    """Return questions on fully labelled images, for each POPE split, in POPE's template and paraphrased."""
    images = [image for image in images if image.complete]
    sampler, questions = NegativeSampler(images), []
    for image in images:
        rng = random.Random(f"fit {image.path.name}")
        for split in POPE_SPLITS:
            present = rng.sample(sorted(image.objects), min(3, len(image.objects)))
            names = present + sampler.sample_absent_classes(image, present, split, rng)
            questions += [build_existence_question(image, name, POPE_PROMPT, split) for name in names]
            questions += [
                build_existence_question(
                    image,
                    name,
                    question_templates.sample_template(question_templates.EXISTENCE_TEMPLATES, rng),
                    PARAPHRASE_TASK,
                )
                for name in names
            ]
    return questions


def build_other_question_requests(
    images: list[ImageRecord], present_objects: dict[Path, list[str]]
) -> list[GenerationRequest]:
    """Return questions about each image's `present_objects` that are not existence questions."""
    requests = []
    for image in images:
        rng = random.Random(f"open {image.path.name}")
        for name in rng.choices(present_objects.get(image.path) or ["object"], k=OTHER_QUESTIONS_PER_IMAGE):
            requests.append(
                GenerationRequest.from_text(
                    image.path, _sample_question(question_templates.OTHER_TEMPLATES, name, rng)
                )
            )
    return requests


def build_revis_captions(image: ImageRecord, sampler: NegativeSampler) -> tuple[str, str]:
    """Return a correct caption, and a copy that adds the absent objects that co-occur most often."""
    present = sorted(image.objects)[:3]
    caption = (
        image.captions[0]
        if image.captions
        else f"The photo shows {' and '.join(map(add_article, present)) or 'a scene'}."
    )
    absent = sampler.sample_absent_classes(image, present[:2], "adversarial", random.Random(0)) or ["giraffe"]
    return caption, f"{caption.rstrip('. ')}, with {' and '.join(map(add_article, absent))} nearby."
