"""Only a clear yes or no is parsed as one."""

import pytest

from groundsteer.text.yes_no import parse_yes_no

AFFIRMATIVE = [
    " Yes.",
    "yes",
    "**Yes**, there is a bench, though no one is on it.",
    "Yes there is",
    "There's a bench on the left.",
    "In the image, I can see two benches.",
    '{"answer": "yes"}',
    "<think>No bench at first sight.</think>\n\nYes.",
    "No, wait, there it is.</think>Yes",
]
NEGATIVE = [
    "No",
    "No, there is no bench, but there is a chair.",
    "No, I can't see a bench.",
    "I don't see a bench",
    "I don’t see a bench in this image.",
    "There isn't a bench",
    "There is no such thing.",
    "No bench is visible.",
    "The image does not contain a bench.",
    "It shows a lawn. The answer is **no**.",
    "[THINK]Yes, maybe.[/THINK]No.",
    "<think>Yes?</think><answer>No</answer>",
]
UNCLEAR = [
    "",
    "I'm sorry, I can't help with that",
    "No, I can't help with that.",
    "I can't see images.",
    "I don't see an image attached.",
    "There is no way to tell.",
    "No idea.",
    "Not sure",
    "Yes and no.",
    "Yes/No",
    "Yes. No.",
    "Yes, there is no bench.",
    "Yesterday's paper is on the table.",
    "There may be a bench.",
    "There is a chair, not a bench.",
    "There is a chair. It is not a bench.",
    "The image shows a park with a",
    "<think>Yes, the user asks about a bench",
    "Sí, hay un banco.",
]


@pytest.mark.parametrize(("texts", "expected"), [(AFFIRMATIVE, True), (NEGATIVE, False), (UNCLEAR, None)])
def test_parse_yes_no(texts, expected):
    assert {text: parse_yes_no(text) for text in texts} == dict.fromkeys(texts, expected)
