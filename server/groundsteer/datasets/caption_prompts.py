"""The caption prompts that are reserved for evaluation, and their assignment to images."""

from pathlib import Path

from groundsteer.datasets.prompt_suite import PromptCase
from groundsteer.prompt import Prompt

# Calibration must never use these, so that a gain on them measures generalization to other prompts.
HELD_OUT_CAPTION_PROMPTS = (
    "Tell me what you can see in this photograph, in as much detail as possible.",
    "What does this picture show? Answer with a long, detailed paragraph.",
    "I need a complete description of this photo, including its background.",
    "Walk me through everything that is visible in this image.",
    "Provide an in-depth account of this scene.",
)


def build_caption_cases(
    image_paths: list[Path], prompts: list[Prompt], prompts_per_image: int | None = None
) -> list[PromptCase]:
    """Give each image `prompts_per_image` of `prompts`, or by default all, starting one later for each image.

    Appending images or raising `prompts_per_image` only adds cases, so cached completions stay valid.
    """
    return [
        PromptCase(path, prompts[(image_index + offset) % len(prompts)])
        for image_index, path in enumerate(image_paths)
        for offset in range(len(prompts))[:prompts_per_image]
    ]
