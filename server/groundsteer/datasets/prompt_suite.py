"""The regression prompt suite: typical application requests, on which steering must add no defects."""

import math
import random
import tomllib
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from itertools import zip_longest
from pathlib import Path
from typing import NotRequired, TypedDict

from groundsteer.datasets import synthetic_images
from groundsteer.prompt import Prompt, PromptKind

SUITE_PATH = Path(__file__).with_name("prompt_suite.toml")


class SuiteSplit(StrEnum):
    FIT = "fit"
    HELD_OUT = "held_out"


# Prompts of these kinds are paired with synthetic images instead of the dataset's.
SYNTHETIC_KINDS = {
    PromptKind.CHART: synthetic_images.draw_chart,
    PromptKind.SCREENSHOT: synthetic_images.draw_screenshot,
}


@dataclass(frozen=True)
class PromptCase:
    """A prompt, and the path of the image that is sent with it."""

    path: Path
    prompt: Prompt


class _SuiteEntry(TypedDict):
    """A prompt in prompt_suite.toml."""

    text: str
    system: NotRequired[str]
    turns: NotRequired[list[list[str]]]
    schema: NotRequired[str]
    tool: NotRequired[str]
    language: NotRequired[str]
    choices: NotRequired[list[str]]


@cache
def load_prompts(split: SuiteSplit) -> dict[PromptKind, tuple[Prompt, ...]]:
    """Return the prompts of `split`, by kind."""
    suite = tomllib.loads(SUITE_PATH.read_text(encoding="utf-8"))

    def build_prompt(kind: PromptKind, entry: str | _SuiteEntry, max_tokens: int) -> Prompt:
        fields: _SuiteEntry = {"text": entry} if isinstance(entry, str) else entry
        return Prompt(
            kind,
            fields["text"],
            system=fields.get("system"),
            turns=tuple((user, assistant) for user, assistant in fields.get("turns", ())),
            schema=suite["schemas"][fields["schema"]] if "schema" in fields else None,
            tool=fields.get("tool"),
            max_tokens=max_tokens,
            language=fields.get("language", "en"),
            choices=tuple(fields.get("choices", ())),
        )

    return {
        PromptKind(name): tuple(
            build_prompt(PromptKind(name), entry, table["max_tokens"]) for entry in table[split]
        )
        for name, table in suite["kinds"].items()
    }


def build_cases(
    image_paths: list[Path], output_directory: Path, split: SuiteSplit, prompts_per_image: int
) -> list[PromptCase]:
    """Return `prompts_per_image` cases for each image, followed by cases with synthetic images.

    Each synthetic kind gets about as many cases as any other kind, and its images are written to
    `output_directory`. An image's prompts depend only on its file name, so cached completions stay valid
    when other images are added or removed.
    """
    suite = load_prompts(split)
    kinds = [kind for kind in suite if kind not in SYNTHETIC_KINDS]
    cases = []
    for path in image_paths:
        rng = random.Random(f"{split} {path.name}")
        shuffled = [rng.sample(suite[kind], len(suite[kind])) for kind in rng.sample(kinds, len(kinds))]
        # Round-robin, so that every kind occurs once before any kind repeats.
        interleaved = [prompt for prompts in zip_longest(*shuffled) for prompt in prompts if prompt]
        cases += [PromptCase(path, prompt) for prompt in interleaved[:prompts_per_image]]
    prompts_per_synthetic = min(prompts_per_image, *(len(suite[kind]) for kind in SYNTHETIC_KINDS))
    synthetic_count = math.ceil(len(cases) / len(kinds) / prompts_per_synthetic) if cases else 0
    output_directory.mkdir(parents=True, exist_ok=True)
    for kind, draw_image in SYNTHETIC_KINDS.items():
        for image_index in range(synthetic_count):
            path = output_directory / f"{kind}-{split}-{image_index}.png"
            draw_image(random.Random(path.name)).save(path)
            indices = range(image_index * prompts_per_synthetic, (image_index + 1) * prompts_per_synthetic)
            cases += [PromptCase(path, suite[kind][index % len(suite[kind])]) for index in indices]
    return cases
