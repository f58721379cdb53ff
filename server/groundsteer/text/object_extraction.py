"""Extracts the physical objects, of any class, that a completion asserts are in the image."""

import re
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from groundsteer.text.assertions import is_abstract, is_asserted
from groundsteer.text.inflection import get_word_list, singularize
from groundsteer.text.pos_tagging import (
    COMPOUNDS,
    OBJECT_NOUNS,
    PartOfSpeech,
    TaggedWord,
    is_english,
    is_in_lexicon,
    tag_words,
)

MATERIALS = get_word_list("materials")
COMPOUND_HEADS = get_word_list("compound_heads")
GENERIC_HEADS = get_word_list("generic_heads")
EXCLUDED_MODIFIERS = get_word_list("image_regions") | get_word_list("quantifiers") | MATERIALS
_NOT_PROSE = re.compile(
    r"""^[ \t]*\#{1,6}[ \t].*             # a heading
    | ^\*\*[^*\n]+\*\*:?[ \t]*$           # a bold line that serves as a heading
    | "?[Cc]olou?r"?:\s*"?\w+"?  # a color field, whose value may also be an object noun
    | \b(?:words?|text|reads?|says?|reading)\s"[^"\n]*"  # text quoted from the image
    | "[^"\n]*"(?=\s*:) | '[\w ]+'(?=:)   # a JSON key
    | ```\w* | \\[nt] | https?://\S+""",
    re.M | re.X,
)
_MADE_OF_PREFIX = re.compile(r"\b(?:made|constructed|built) (?:of|from|out of) (?:\w+,? ){0,4}$")
_SHORT_PHRASE = re.compile(r"[a-z]{2,20}(?:[ '’-][a-z]{1,20}){0,4}")
_IDIOM = re.compile(r"(?:body|bodies|signs|stages?) of\b")
_WEARING_PREFIX = re.compile(r"\bwearing (?:[\w-]+ ){1,4}$")


class ObjectMention(NamedTuple):
    """An object's name, singular and in lower case, and the character span that mentions it."""

    name: str
    start: int
    stop: int


def _is_object_noun(name: str, in_compound: bool) -> bool:
    if name in OBJECT_NOUNS or name in COMPOUNDS or (in_compound and name in COMPOUND_HEADS):
        return True
    return len(name) > 1 and not is_abstract(name)


def _parse_mention(nouns: list[TaggedWord], text: str) -> ObjectMention | None:
    """Return the head of consecutive `nouns` with up to two modifiers, if it is an asserted object."""
    if len(nouns) > 1 and singularize(nouns[-1].text) in GENERIC_HEADS and nouns[-2].text not in MATERIALS:
        nouns = nouns[:-1]
    phrase = nouns[-1:]
    for word in reversed(nouns[-3:-1]):
        if word.text in EXCLUDED_MODIFIERS or word.tag == "NNS" or " " in phrase[0].text:
            break
        phrase.insert(0, word)
    start, stop = phrase[0].start, phrase[-1].stop
    head = singularize(phrase[-1].text)
    is_worn = head == "top" and _WEARING_PREFIX.search(text, max(0, start - 60), start)
    if not (is_worn or _is_object_noun(head, len(phrase) > 1)) or not is_asserted(text, start, stop):
        return None
    if phrase[-1].text in MATERIALS and _MADE_OF_PREFIX.search(text, max(0, start - 60), start):
        return None
    if _IDIOM.match(text, phrase[-1].start):
        return None
    return ObjectMention(singularize(" ".join(word.text for word in phrase)), start, stop)


def find_object_mentions(text: str) -> list[ObjectMention]:
    """Return the asserted object mentions in order, or none if `text` is not English."""
    prose = _NOT_PROSE.sub(lambda match: "\n" * len(match[0]), text)
    runs = groupby(tag_words(prose) if is_english(prose) else [], lambda word: word.pos is PartOfSpeech.NOUN)
    return [mention for are_nouns, run in runs if are_nouns and (mention := _parse_mention(list(run), prose))]


@lru_cache(1 << 12)
def _is_object_phrase(phrase: str) -> bool:
    sentence = f"There is a {phrase}."
    return any(mention.stop == len(sentence) - 1 for mention in find_object_mentions(sentence))


def is_object_name(text: str) -> bool:
    """Return whether `text` is nothing but the English name of a physical object."""
    phrase = text.lower().replace("_", " ")
    if not _SHORT_PHRASE.fullmatch(phrase):
        return False
    # An unknown word is tagged as a noun, but if it is capitalized it is more probably a proper name.
    return (text.islower() or is_in_lexicon(phrase.split()[-1])) and _is_object_phrase(phrase)
