"""Language identification, which abstains on text that is too short to classify."""

import py3langid
import pytest

from groundsteer.datasets.prompt_suite import SuiteSplit, load_prompts
from groundsteer.text.language_id import CANDIDATE_LANGUAGES, detect_language


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("There is a dog on the bed.", "en"),
        ("Hay un perro en la cama.", "es"),
        ("Un chat dort sur la table.", "fr"),
        ("Ein Hund liegt auf dem Sofa.", "de"),
        ("C'è un cane sul letto.", "it"),
        ("Há um cachorro na cama.", "pt"),
        ("Собака на кровати.", "ru"),
        ("一只狗在床上。", "zh"),
        ("犬がいます。", "ja"),
    ],
)
def test_sentence_is_identified(text, expected):
    assert detect_language(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "",
        "B",
        "Two zebras",
        "Pizza.",
        "Perro.",
        "1, 2, 3, 4, 5",
        "🙂" * 50,
        "pizza " * 20,
        "pizza, pasta, salami, mozzarella, spaghetti, broccoli",
        '{"objects": ["pizza", "sofa", "banana"]}',
    ],
)
def test_ambiguous_text_has_no_language(text):
    assert detect_language(text) is None


def test_global_identifier_keeps_all_languages():
    detect_language("There is a dog on the bed.")
    assert py3langid.classify("Een man zit op een bank in het park.")[0] == "nl"


@pytest.mark.parametrize("split", SuiteSplit)
def test_prompt_suite_languages_are_candidates(split):
    languages = {prompt.language for prompts in load_prompts(split).values() for prompt in prompts}
    assert languages <= set(CANDIDATE_LANGUAGES)
