"""Claims from scripted tokens: their spans, their offsets in the content, and when they are incomplete."""

import random

import pytest

from groundsteer.api.claim_report import ClaimReporter
from groundsteer.steering.claims import ABSENT_COLUMN, CLAIM_COLUMN, find_claims
from steering_kernels import layout

OBJECT_TOKENS = {
    "dog",
    "cat",
    "pitcher",
    "mound",
    "tennis",
    "racket",
    "phone",
    "perro",
    "Sushi",
    "狗",
    "网球",
    "拍",
}


def build_gate_values(token_text):
    gate_values = [0.0] * layout.NUM_GATE_VALUES
    gate_values[CLAIM_COLUMN] = 1 if token_text.strip(" \"'") in OBJECT_TOKENS | {"s", "S"} else -1
    return gate_values


def report_claims(tokens, contents=None, has_image=True):
    """`tokens` and `contents` are separated by "|". By default the content equals the tokens."""
    tokens = tokens.split("|")
    reporter, generated, claims = ClaimReporter(has_image), "", []
    for token, content in zip(tokens, contents.split("|") if contents is not None else tokens, strict=True):
        generated += token
        reporter.add_token(token, build_gate_values(token), is_reasoning=False)
        claims += reporter.take_claims(generated, content, finished=False)
    claims += reporter.take_claims(generated, "", finished=True)
    assert all(reporter.alignment.content[claim["start"] : claim["end"]] == claim["text"] for claim in claims)
    return [claim["text"] for claim in claims], reporter.get_skip_reason(bool(claims))


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ("A| tennis| racket| and| a| dog", ["tennis racket", "dog"]),
        ("The| pitcher|'s| mound|.", ["pitcher's mound"]),
        ("The| pitcher|’|s| mound|.", ["pitcher’s mound"]),
        ("The| dog|'s| asleep|.", ["dog"]),
        ("It|'s| a| dog|.", ["dog"]),
        ('{"|phone|":| "|dog|"}', ["dog"]),
        ("The| dog| is| not| visible|.| The| cat| is|.", ["cat"]),
        ("Sushi| is| on| the| table|.", ["Sushi"]),
        ("The| old| wooden| sign| by| the| side| of| the| road| says| 一只|狗|和|网球|拍", ["狗", "网球拍"]),
    ],
)
def test_claim_spans_cover_asserted_objects(tokens, expected):
    assert report_claims(tokens) == (expected, None)


@pytest.mark.parametrize(
    ("tokens", "reason"),
    [
        ("No| hay| un| perro| en| la| imagen|.", "language"),
        ("Un| perro|.", "language"),
        ("图片|里|有|一只|狗|。", "language"),
        ("Yes|.", "incomplete"),
        ("No|.", None),
    ],
)
def test_an_unchecked_answer_has_a_skip_reason(tokens, reason):
    assert report_claims(tokens) == ([], reason)


def test_one_non_english_sentence_makes_the_answer_unchecked():
    tokens = (
        "There| is| a| dog| on| the| left| side| of| the| small| and| very| old| red| house| in| the| town|."
    )
    assert report_claims(f"{tokens}| También| aparece| una| bicicleta| roja|.") == (["dog"], "language")


def test_a_word_without_gate_values_makes_the_answer_incomplete():
    reporter, gate_values = ClaimReporter(has_image=True), build_gate_values(" dog")
    gate_values[CLAIM_COLUMN] = gate_values[ABSENT_COLUMN] = layout.UNSET
    reporter.add_token("A dog", gate_values, is_reasoning=False)
    assert (reporter.take_claims("A dog", "A dog", True), reporter.get_skip_reason(has_claims=True)) == (
        [],
        "incomplete",
    )


def test_reasoning_that_begins_like_the_answer_has_no_claims():
    tokens = "A| dog| and| a| cat|.|</think>|A| dog|."
    assert report_claims(tokens, "|||||||A| dog|.") == (["dog"], None)
    assert report_claims(tokens, "|||||||||A dog.") == (["dog"], None)
    assert report_claims(tokens, "|||||||||") == ([], "no_answer")


def test_claims_on_both_sides_of_a_tool_call_are_kept():
    tokens = "A| dog|.|<tool_call>| a| cat| and| a| phone|</tool_call>| A| cat|."
    assert report_claims(tokens, "A| dog|.|||||||| A| cat|.") == (["dog", "cat"], None)
    assert report_claims(tokens, "||||||||||||A dog.\nA cat.") == (["dog", "cat"], None)


def test_an_echoed_prompt_shifts_the_offsets():
    assert report_claims("A| dog|.", "||Is it a dog? A dog.") == (["dog"], None)


@pytest.mark.parametrize("seed", range(100))
def test_claims_are_independent_of_stream_chunking(seed):
    rng = random.Random(seed)
    vocabulary = [
        " dog",
        " cat",
        " a",
        " the",
        " is",
        " not",
        " visible",
        " and",
        " on",
        " dog|'s",
        ".",
        ",",
        '"',
        ":",
    ]
    tokens = "|".join(rng.choices(vocabulary, k=rng.choice([5, 50, 500]))).split("|")
    contents, buffered_text = [], ""
    for index, token in enumerate(tokens, 1):
        buffered_text += token
        is_flushed = index == len(tokens) or rng.random() < 0.3
        contents.append(buffered_text * is_flushed)
        buffered_text *= not is_flushed
    text, claims = "".join(tokens), find_claims(tokens, map(build_gate_values, tokens))
    expected = [text[claim.start : claim.end] for claim in claims]
    assert report_claims("|".join(tokens), "|".join(contents))[0] == expected
    assert all(name.startswith(("dog", "cat")) and name.endswith(("dog", "cat")) for name in expected)
