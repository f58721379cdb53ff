"""Extraction of object mentions from completions. The examples are model-labelled."""

import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from groundsteer.datasets.class_lexicon import ClassLexicon
from groundsteer.text.object_extraction import find_object_mentions

# Brackets delimit the expected spans.
EXAMPLES = [
    "The image features a [man] in a red [shirt] holding a [tennis racket].",
    "A brown [teddy bear] rests on a wooden [bench], to the left of a metal [fence].",
    "The focus is on a variety of [hot dogs], which adds to the atmosphere.",
    "A [bear] stands by the [sink], and two [men] ride [horses].",
    "An [orange] lies next to an orange [cat]. The [wall] is bright orange.",
    "The [table] is made of wood and glass, and holds a [glass] and a [soda can].",
    "A [horse]-drawn [carriage] near a body of [water] in Boston.",
    "A [street] scene with [food] items and the [woman]'s [t-shirt].",
    "A [girl] wearing a pink [top] sits on top of the [stairs].",
    'A [sign] with the word "Pizza" on it.',
    "There is no dog, cat or bird on the [sofa].",
    "A [boy] without a hat is holding a [kite].",
    "The [dog] isn't wearing a collar, but it has a [leash].",
    "No, there is a [cat] on the [bed].",
    "A [woman] waters [plants].",
    "The ball is not visible.",
    "A [Dog] Rests On The [Beach]",
    "[laptop], [mouse], [remote], [orange], [wine glasses]",
    "### Animals\n**Objects in the Kitchen:**\n- Two [zebras]\n- [Giraffe]\n1. **[Oven]**: white",
    '```json\n{"animal": "[cat]", "color": "orange", "toys": "[ball]\\n[rope]", "dog": null}\n```',
    "Yes.",
    "",
    "Un perro está en la playa con una pelota.",
    "Ein Hund liegt auf dem Sofa.",
    "Un chat dort sur la table.",
    "Een man zit op een bank in het park.",
    "桌子上有一个 pizza",
]


@pytest.mark.parametrize("expected", EXAMPLES)
def test_mention_spans_match_the_annotation(expected):
    text = annotated = re.sub(r"[\[\]]", "", expected)
    for _, start, stop in reversed(find_object_mentions(text)):
        annotated = f"{annotated[:start]}[{annotated[start:stop]}]{annotated[stop:]}"
    assert annotated == expected


def test_names_are_singular_and_lower_case():
    text = '["People", "Buses", "wine glasses", "glasses", "shelves", "jeans", "taxis", "hoodies", "cactus"]'
    names = "person, bus, wine glass, glasses, shelf, jeans, taxi, hoodie, cactus"
    assert [mention.name for mention in find_object_mentions(text)] == names.split(", ")


def test_every_coco_class_is_extracted():
    lexicon = ClassLexicon.load()
    texts = [f"I can see the {phrase} in the image." for phrase in lexicon.covered | {"people", "donuts"}]
    spans = [[text[start:stop] for _, start, stop in find_object_mentions(text)] for text in texts]
    assert spans == [[text[14:-14]] for text in texts]


EXAMPLE_TOKENS = sorted({token for example in EXAMPLES for token in re.findall(r"\w+|\W", example)})


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(EXAMPLE_TOKENS) | st.text(max_size=3), max_size=30).map(" ".join))
def test_spans_are_whole_words_in_order(text):
    mentions = find_object_mentions(text)
    assert all(first.stop <= second.start for first, second in pairwise(mentions))
    for name, start, stop in mentions:
        assert name and name == name.lower() and text[start].isalnum() and text[stop - 1].isalnum()
        assert not text[start - 1 : start].isalnum() and not text[stop : stop + 1].isalnum()
