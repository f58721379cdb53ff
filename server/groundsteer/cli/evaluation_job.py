"""Builds an `EvaluationJob` from the arguments of `groundsteer evaluate`."""

from __future__ import annotations

import argparse
import sys
from contextlib import redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

from calibration_artifacts.errors import UserError
from groundsteer.cli import options

if TYPE_CHECKING:
    from groundsteer.datasets.class_lexicon import ClassLexicon
    from groundsteer.datasets.field_labels import FieldRecord
    from groundsteer.datasets.images import ImageRecord
    from groundsteer.datasets.prompt_suite import PromptCase
    from groundsteer.datasets.questions import Question
    from groundsteer.evaluate.tasks import EvaluationJob, PromptGroup
    from groundsteer.evaluate.value_tasks import ValueCase, ValueTask


class Task(StrEnum):
    CAPTIONS = "captions"
    LOG_LOSS = "log-loss"
    PROMPT_SUITE = "everyday"
    RANDOM = "random"
    POPULAR = "popular"
    ADVERSARIAL = "adversarial"
    SKILLS = "skills"
    FORMS = "forms"
    TAGS = "tags"
    FIELDS = "fields"
    PREMISES = "premises"
    CLAIMS = "claims"


TASKS_REQUIRING_LABELS = {Task.RANDOM, Task.POPULAR, Task.ADVERSARIAL, Task.SKILLS, Task.FORMS}
# The members of ValueTask. They are not among the default tasks.
VALUE_TASKS = {Task.TAGS, Task.FIELDS, Task.PREMISES, Task.CLAIMS}
SUITE_PROMPTS_PER_IMAGE = 2
RENDERED_DOCUMENT_COUNT = 40
# `calibrate` uses other seeds.
RENDERED_DOCUMENT_SEED = 1
# Hidden, so that --images skips it if --output is inside that directory.
SYNTHETIC_DIRECTORY_NAME = ".drawn"


def _is_fields_only(args: argparse.Namespace) -> bool:
    """Return whether `fields` is the only task that the arguments request."""
    if args.pope or args.prompts:
        return False
    if args.tasks:
        return set(args.tasks) == {Task.FIELDS}
    return bool(args.fields) and not options.has_label_source(args)


def _read_images(args: argparse.Namespace) -> tuple[list[ImageRecord], ClassLexicon]:
    if _is_fields_only(args):
        args = argparse.Namespace(**vars(args) | dict.fromkeys(("dataset", "coco", "labels", "images")))
    elif not (options.has_label_source(args) or args.images or args.pope):
        raise UserError(
            "pass images with --dataset, --images, --coco or --labels, questions with --pope, or documents "
            "with --fields"
        )
    if args.pope and not (args.coco or args.labels or args.prompts):
        # Here --images is only the base directory of the questions' paths, and may contain all of COCO.
        args = argparse.Namespace(**vars(args) | {"images": None})
    # The image summary goes to stderr with the progress bars, so that stdout starts with the verdict.
    with redirect_stdout(sys.stderr):
        images, lexicon = options.read_images(args, is_evaluation=True)
        if args.dataset and not all(image.complete for image in images):
            print("Your own images lack complete labels, so all images are evaluated as unlabelled.")
    return images, lexicon


def _select_tasks(args: argparse.Namespace, has_labels: bool) -> set[Task]:
    implied_tasks = {Task.FIELDS} if args.fields else set()
    if not args.tasks:
        if has_labels:
            return set(Task) - VALUE_TASKS | implied_tasks
        if args.prompts or _is_fields_only(args):
            return implied_tasks
        return {Task.CAPTIONS, Task.PROMPT_SUITE} | implied_tasks
    tasks = set(map(Task, args.tasks)) | implied_tasks
    tasks_requiring_labels = VALUE_TASKS - {Task.FIELDS} | (set() if args.pope else TASKS_REQUIRING_LABELS)
    if not has_labels and (unavailable_tasks := tasks & tasks_requiring_labels):
        raise UserError(
            f"--tasks {' '.join(sorted(unavailable_tasks))} needs complete labels for every image, from "
            "--dataset, --coco or --labels"
        )
    # Log-loss is measured on captions.
    return tasks | {Task.CAPTIONS} if Task.LOG_LOSS in tasks else tasks


def _build_caption_cases(args: argparse.Namespace, image_paths: list[Path]) -> list[PromptCase]:
    from groundsteer.datasets.caption_prompts import HELD_OUT_CAPTION_PROMPTS, build_caption_cases
    from groundsteer.datasets.questions import CAPTION_PROMPT
    from groundsteer.prompt import Prompt

    if not all(text.strip() for text in args.caption_prompt):
        raise UserError("--caption-prompt is empty; pass the prompt's text")
    texts = [*(HELD_OUT_CAPTION_PROMPTS if args.held_out_prompts else ()), *args.caption_prompt]
    prompts = [Prompt.from_text(text, args.max_tokens) for text in dict.fromkeys(texts or [CAPTION_PROMPT])]
    return build_caption_cases(image_paths, prompts, args.prompts_per_image)


def _build_cases(
    args: argparse.Namespace, tasks: set[Task], image_paths: list[Path]
) -> dict[PromptGroup, list[PromptCase]]:
    from groundsteer.datasets import prompt_suite
    from groundsteer.datasets.prompt_files import read_prompts
    from groundsteer.evaluate.tasks import PromptGroup

    cases = {}
    if args.prompts:
        if not image_paths:
            raise UserError("--prompts needs images; pass --images DIR")
        custom_prompts = read_prompts(args.prompts)
        cases[PromptGroup.CUSTOM] = [
            prompt_suite.PromptCase(path, prompt) for path in image_paths for prompt in custom_prompts
        ]
    if image_paths and Task.CAPTIONS in tasks:
        cases[PromptGroup.CAPTIONS] = _build_caption_cases(args, image_paths)
    if image_paths and Task.PROMPT_SUITE in tasks:
        synthetic_image_directory = args.output / SYNTHETIC_DIRECTORY_NAME
        cases[PromptGroup.PROMPT_SUITE] = prompt_suite.build_cases(
            image_paths,
            synthetic_image_directory,
            prompt_suite.SuiteSplit.HELD_OUT,
            args.prompts_per_image or SUITE_PROMPTS_PER_IMAGE,
        )
    return cases


def _build_questions(
    args: argparse.Namespace, tasks: set[Task], labelled_images: list[ImageRecord], lexicon: ClassLexicon
) -> list[Question]:
    from groundsteer.datasets.images import ImageRecord, check_readable
    from groundsteer.datasets.question_forms import FormSplit, build_form_questions
    from groundsteer.datasets.questions import (
        POPE_PROMPT,
        POPE_SPLITS,
        build_card_questions,
        build_pope_questions,
        build_skill_questions,
    )
    from groundsteer.evaluate.tasks import read_pope

    if args.pope_prompt and "{a}" not in args.pope_prompt:
        raise UserError(f"--pope-prompt {args.pope_prompt!r} must contain {{a}}, the field for the object")
    if args.pope:
        directory = args.images or (args.coco / "images" if args.coco else None)
        questions = [question for path in args.pope for question in read_pope(path, directory or path.parent)]
        check_readable([ImageRecord(path) for path in dict.fromkeys(question.path for question in questions)])
    else:
        splits = tuple(split for split in POPE_SPLITS if split in tasks)
        questions = build_pope_questions(labelled_images, args.pope_prompt or POPE_PROMPT, splits)
    if labelled_images and Task.SKILLS in tasks:
        questions += [
            question for image in labelled_images for question in build_skill_questions(image, lexicon)
        ]
        card_count = 1 + len(labelled_images) // 6
        questions += build_card_questions(args.output / SYNTHETIC_DIRECTORY_NAME, card_count, "test")
    if Task.FORMS in tasks:
        questions += build_form_questions(labelled_images, FormSplit.TEST)
    return questions


def _read_documents(args: argparse.Namespace) -> list[FieldRecord]:
    from groundsteer.datasets.field_labels import read_field_labels
    from groundsteer.datasets.images import ImageRecord, check_readable
    from groundsteer.datasets.rendered_documents import render_documents

    image_directory = None if options.has_label_source(args) or args.pope else args.images
    if not args.fields:
        if image_directory and _is_fields_only(args):
            raise UserError("--tasks fields needs --fields FILE, the labels of the documents in --images")
        count = min(args.limit or RENDERED_DOCUMENT_COUNT, RENDERED_DOCUMENT_COUNT)
        return render_documents(args.output / SYNTHETIC_DIRECTORY_NAME, count, RENDERED_DOCUMENT_SEED)
    documents = read_field_labels(args.fields, image_directory)[: args.limit]
    check_readable([ImageRecord(document.path) for document in documents])
    return documents


def _build_value_cases(
    args: argparse.Namespace, tasks: set[Task], labelled_images: list[ImageRecord], lexicon: ClassLexicon
) -> dict[ValueTask, list[ValueCase]]:
    from groundsteer.evaluate.value_tasks import ValueTask, build_value_cases

    documents = _read_documents(args) if Task.FIELDS in tasks else []
    caption_cases = _build_caption_cases(args, [image.path for image in labelled_images])
    return {
        task: cases
        for task in ValueTask
        if Task(task) in tasks
        and (cases := build_value_cases(task, labelled_images, documents, lexicon, caption_cases))
    }


def build_job(args: argparse.Namespace) -> EvaluationJob:
    """Read or download the images, and build the requests of each selected task."""
    from groundsteer.evaluate.tasks import PLAIN, EvaluationJob

    images, lexicon = _read_images(args)
    labelled_images = images if all(image.complete for image in images) else []
    tasks = _select_tasks(args, bool(labelled_images))
    cases = _build_cases(args, tasks, [image.path for image in images])
    questions = _build_questions(args, tasks, labelled_images, lexicon)
    value_cases = _build_value_cases(args, tasks, labelled_images, lexicon)
    if value_cases and args.setting and not (cases or questions):
        raise UserError(
            f"--setting has no effect on --tasks {' '.join(value_cases)}, which score unsteered replies; "
            "remove it, or add a task such as `captions`"
        )
    if not (cases or questions or value_cases):
        raise UserError("these --tasks produce no requests for these images; add `captions` or `everyday`")
    return EvaluationJob(
        settings={PLAIN: False} | dict(args.setting or []),
        cases=cases,
        questions=questions,
        lexicon=lexicon,
        image_count=len(images) or len({case.path for cases in value_cases.values() for case in cases}),
        labelled_images={image.path: image for image in labelled_images},
        classes=options.resolve_class_names(args.classes, lexicon),
        temperature=args.temperature,
        log_loss=bool(images) and Task.LOG_LOSS in tasks,
        allows_control=not args.no_control,
        chat_template_kwargs=args.chat_template_kwargs,
        value_cases=value_cases,
    )
