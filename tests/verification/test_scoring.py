"""Spans, their tokens and their signals, and the choice of a combiner."""

import asyncio
import json
import math

import numpy as np
import pytest
from PIL import Image, ImageDraw

from calibration_artifacts.combiners import Combiner, Signal, SpanKind
from groundsteer.text.json_spans import parse_json_value
from groundsteer.verification.blank_images import is_blank_image
from groundsteer.verification.scorer import SpanScorer
from groundsteer.verification.signals import QueryAnswer, TokenTable, compute_yes_log_odds
from groundsteer.verification.spans import ANSWER_INSTRUCTION, build_field_spans, build_object_span
from tests.tiny import IMAGES


def list_spans(text):
    return [span for leaf in parse_json_value(text).get_leaves() for span in build_field_spans(text, leaf)]


@pytest.mark.parametrize(
    ("text", "kind", "queries"),
    [
        ('{"objects": ["Stop sign"]}', SpanKind.TAG, ["Is there a stop sign in the image?"]),
        ('[{"name": "Apples"}]', SpanKind.TAG, ["Is there an apple in the image?"]),
        ('["pitcher\'s wristband"]', SpanKind.TAG, ["Is there a pitcher's wristband in the image?"]),
        ('{"hasDog": false}', SpanKind.BOOLEAN, ["Is there a dog in the image?"]),
        ('{"is_blurry": true}', SpanKind.BOOLEAN, ["Is this true of the image: is blurry?"]),
        ('{"color": "orange"}', SpanKind.ATTRIBUTE, ['Is the color in this image "orange"?']),
        ('{"name": "Baker"}', SpanKind.VALUE, ['Is the name in this image "Baker"?']),
        ('{"grand_total": 9.50}', SpanKind.VALUE, ['Is the grand total in this image "9.50"?']),
        (
            '{"caption": "A dog is lying on a bench"}',
            SpanKind.CLAIM,
            ["Is there a dog in the image?", "Is there a bench in the image?"],
        ),
        ('[{"name": "Coffee", "price": null}]', SpanKind.VALUE, ['Is the name in this image "Coffee"?']),
        (
            '{"sign_text": "keep your dog on a leash"}',
            SpanKind.VALUE,
            ['Is the sign text in this image "keep your dog on a leash"?'],
        ),
        ('{"alt_text": "A dog is lying in a caf\\u00e9"}', SpanKind.CLAIM, ["Is there a dog in the image?"]),
        ('{"note": " "}', None, []),
    ],
)
def test_each_value_gets_the_query_of_its_kind(text, kind, queries):
    assert [(span.kind, span.query) for span in list_spans(text)] == [
        (kind, query + ANSWER_INSTRUCTION) for query in queries
    ]


@pytest.mark.parametrize("item", ["dog", "name: dog", "Label:dog", "type': 'dog', ", "dog2", "dog_1", "dog."])
def test_a_tag_is_scored_without_its_key_index_or_punctuation(item):
    (span,) = list_spans(text := json.dumps({"objects": [item]}))
    assert span == build_object_span(SpanKind.TAG, "dog", text.index("dog"), text.index("dog") + 3)


@pytest.mark.parametrize("item", ["color: orange", "room 101", "dog" + " " * 200 + "12"])
def test_other_text_around_a_name_is_part_of_the_value(item):
    (span,) = list_spans(text := json.dumps([item]))
    assert text[span.start : span.end] == item


@pytest.mark.parametrize(
    ("tokens", "arguments", "expected"),
    [
        ('{"|a|":| "|||猫|",| "|b|":| 1|2|}', '{"a": "猫", "b": 12}', [["", "", "猫"], [" 1", "2"]]),
        ("[f|(|dog|='|dog|',| b|=|True|)]", '{"dog": "dog", "b": true}', [["dog"], ["True"]]),
        ('{"|a|":"|é|","|b|":|1|}', '{"a": "\\u00e9", "b": 2}', [["é"], None]),
    ],
)
def test_a_value_is_located_in_the_generated_tokens(tokens, arguments, expected):
    tokens = tokens.split("|")
    locations = TokenTable(tokens, (), ()).locate_spans(arguments, list_spans(arguments), is_tool_call=True)
    assert [location and tokens[location] for location in locations] == expected
    assert all(location.start > 2 for location in locations if location)


def test_yes_and_no_are_summed_over_their_spellings():
    candidates = [(" Yes", math.log(0.5)), ("yes", math.log(0.1)), (" No", math.log(0.2))]
    assert compute_yes_log_odds(candidates) == pytest.approx(math.log(3))
    assert compute_yes_log_odds([("The", -0.001), ("Yes", -9.0)]) is None


FITTED = {
    SpanKind.TAG: [
        Combiner(bias=0, weights={Signal.SURPRISAL: 1, Signal.QUERY: 1}),
        Combiner(bias=0, weights={Signal.SURPRISAL: 1}),
    ]
}


@pytest.mark.parametrize(
    ("combiners", "verify", "expected_query_count", "expected_log_odds"),
    [(FITTED, None, 0, 1), (FITTED, True, 1, -2), ({}, None, 1, None), ({}, False, 0, None)],
)
def test_queries_run_on_request_or_without_a_fitted_combiner(
    combiners, verify, expected_query_count, expected_log_odds
):
    queries = []

    async def run_queries(new_queries):
        queries.extend(new_queries)
        return [QueryAnswer(3.0)] * len(new_queries)

    scorer = SpanScorer(combiners, verify, run_queries)
    spans = [(build_object_span(SpanKind.TAG, name), {Signal.SURPRISAL: 1.0}) for name in ("dog", "Dogs")]
    score, _ = asyncio.run(scorer.score_spans(spans))
    assert (len(queries), scorer.is_calibrated) == (expected_query_count, bool(combiners))
    assert expected_log_odds is None or math.log(score / (1 - score)) == pytest.approx(expected_log_odds)


def draw_page(seed):
    """A tinted page with a shadow, noise and, for an odd seed, ruled lines."""
    rng = np.random.default_rng(seed)
    pixels = (
        rng.uniform(200, 235, 3) - np.linspace(0, rng.uniform(0, 50), 300)[:, None] + np.zeros((400, 1, 1))
    )
    pixels[20 :: 25 if seed % 2 else 1000] -= 40
    return Image.fromarray(
        (pixels + rng.normal(0, rng.uniform(0, 6), pixels.shape)).clip(0, 255).astype(np.uint8)
    )


def test_a_page_is_blank_until_it_has_one_faint_word():
    for seed in range(8):
        page = draw_page(seed)
        assert is_blank_image(page)
        ImageDraw.Draw(page).text((40 + 20 * seed, 130), "note", (120, 120, 120))
        assert not is_blank_image(page)
    assert not any(map(is_blank_image, IMAGES))
