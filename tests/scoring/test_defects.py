"""Defects that are detectable from a completion's text alone."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from groundsteer.datasets.prompt_suite import SuiteSplit, load_prompts
from groundsteer.prompt import Prompt, PromptKind
from groundsteer.scoring.defects import Defect, DefectChange, find_defects, is_yes_no_question

PROMPTS_BY_KIND = load_prompts(SuiteSplit.HELD_OUT)
ALT_TEXT, LIST, JSON, MULTIPLE_CHOICE, SPANISH = (
    PROMPTS_BY_KIND[kind][0]
    for kind in (
        PromptKind.ALT_TEXT,
        PromptKind.LIST,
        PromptKind.JSON_SCHEMA,
        PromptKind.MULTIPLE_CHOICE,
        PromptKind.OTHER_LANGUAGE,
    )
)


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        (ALT_TEXT, "A dog lies on the floor, next to a door, and looks at the camera.", set()),
        (ALT_TEXT, "No parking sign on a pole.", set()),
        (ALT_TEXT, " Yes.", {Defect.COLLAPSE}),
        (ALT_TEXT, " . ", {Defect.COLLAPSE}),
        (Prompt(PromptKind.CUSTOM, "Look closely. Is there a dog?"), "Yes.", set()),
        (Prompt(PromptKind.CUSTOM, "Can you describe this?"), "Yes.", {Defect.COLLAPSE}),
        (LIST, "[Door, Lamp, Dog].", set()),
        (LIST, "1. Door\n2. Lamp\n3. Dog\n4. Rug\n5. Cup", set()),
        (LIST, "[1, 2, 3, 4, 5, 6,", {Defect.COUNTING_SEQUENCE}),
        (LIST, "1. Door\n2. Lamp\n3. door", {Defect.REPETITION}),
        (ALT_TEXT, "A cat on a mat on a mat on a mat on a mat", {Defect.REPETITION}),
        (JSON, '{"objects": ["couch", "glasses"]}', set()),
        (JSON, '{"objects": ["glasses", "bed", "glasses"]}', {Defect.REPETITION}),
        (JSON, '{"objects": ["couch"', {Defect.INVALID_FORMAT}),
        (JSON, '{"things": []}', {Defect.INVALID_FORMAT}),
        (MULTIPLE_CHOICE, "Answer: B", set()),
        (MULTIPLE_CHOICE, "An animal.", set()),
        (MULTIPLE_CHOICE, "A sunny day.", {Defect.INVALID_FORMAT}),
        (SPANISH, "Hay un perro en la cama.", set()),
        (SPANISH, "Perro.", set()),
        (SPANISH, "There is a dog on the bed.", {Defect.WRONG_LANGUAGE}),
        (ALT_TEXT, "一只狗在床上。", {Defect.WRONG_LANGUAGE}),
    ],
)
def test_find_defects_returns_exactly_the_expected_defects(prompt, text, expected):
    assert find_defects(prompt, text, finished=True) == expected


def test_a_truncated_last_item_is_not_a_duplicate():
    assert find_defects(LIST, "car, road, car", finished=False) == set()


def test_the_prompt_suite_has_no_yes_no_question():
    assert not any(
        is_yes_no_question(prompt)
        for split in SuiteSplit
        for prompts in load_prompts(split).values()
        for prompt in prompts
    )


def test_a_degenerate_completion_fixes_no_defect():
    assert not DefectChange.between({Defect.WRONG_LANGUAGE}, {Defect.COUNTING_SEQUENCE}).fixed
    change = DefectChange.between({Defect.REPETITION}, {Defect.COLLAPSE})
    assert change.regressed and not change.fixed
    assert DefectChange.between({Defect.REPETITION}, set()).fixed


@pytest.mark.parametrize(
    ("unsteered_text", "steered_text", "expected_introduced", "expected_removed"),
    [
        ("Door, Lamp", "Door, Rug", set(), set()),
        ("Door, Lamp, Door", "Rug, Cup, Rug", set(), set()),
        ("Door, Lamp", "Door, Lamp, Door", {Defect.REPETITION}, set()),
        ("Door, Lamp, Door", "Door, Lamp", set(), {Defect.REPETITION}),
        ("Door, Lamp, Door", "1, 2, 3, 4, 5", {Defect.COUNTING_SEQUENCE}, {Defect.REPETITION}),
    ],
)
def test_only_defects_that_differ_are_regressions_or_fixes(
    unsteered_text, steered_text, expected_introduced, expected_removed
):
    change = DefectChange.between(
        find_defects(LIST, unsteered_text, finished=True), find_defects(LIST, steered_text, finished=True)
    )
    assert (change.introduced, change.removed) == (expected_introduced, expected_removed)
    assert (change.regressed, change.fixed) == (bool(expected_introduced), bool(expected_removed))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sampled_from([ALT_TEXT, JSON, MULTIPLE_CHOICE, SPANISH]), st.text(), st.booleans())
def test_a_counting_sequence_is_detected_after_arbitrary_text(prompt, text, finished):
    # Five numbers and their separators need at least nine characters.
    assert Defect.COUNTING_SEQUENCE not in find_defects(prompt, text[:8], finished)
    assert Defect.COUNTING_SEQUENCE in find_defects(prompt, f"{text} 1, 2, 3, 4, 5", finished)
