"""The held-out caption prompts, and their rotation over images."""

from collections import Counter
from pathlib import Path

import pytest

import groundsteer
from groundsteer.datasets.caption_prompts import HELD_OUT_CAPTION_PROMPTS, build_caption_cases
from groundsteer.prompt import Prompt
from groundsteer.scoring.defects import is_yes_no_question

PROMPTS = list(map(Prompt.from_text, HELD_OUT_CAPTION_PROMPTS))
IMAGE_PATHS = [Path(f"{index}.jpg") for index in range(10)]


def test_only_evaluate_uses_the_held_out_prompts():
    package_directory = Path(groundsteer.__file__).parent
    patterns = "calibrate/*.py", "datasets/*.py", "datasets/*.toml"
    names = {
        path.name
        for pattern in patterns
        for path in package_directory.glob(pattern)
        if any(text in path.read_text() for text in (*HELD_OUT_CAPTION_PROMPTS, "HELD_OUT_CAPTION_PROMPTS"))
    }
    assert names == {"caption_prompts.py"}


def test_a_bare_yes_is_a_defect_for_every_held_out_prompt():
    assert not any(map(is_yes_no_question, PROMPTS))


@pytest.mark.parametrize(("prompts_per_image", "expected_count"), [(1, 1), (2, 2), (9, 5), (None, 5)])
def test_prompts_rotate_evenly_without_repeating_on_an_image(prompts_per_image, expected_count):
    cases = build_caption_cases(IMAGE_PATHS, PROMPTS, prompts_per_image)
    assert Counter(case.path for case in set(cases)) == dict.fromkeys(IMAGE_PATHS, expected_count)
    assert Counter(case.prompt for case in cases) == dict.fromkeys(PROMPTS, 2 * expected_count)
    assert set(build_caption_cases(IMAGE_PATHS[:7], PROMPTS, 1)) < set(cases)
