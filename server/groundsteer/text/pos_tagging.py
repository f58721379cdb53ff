"""Splits English text into words and tags each with a part of speech.

TextBlob assigns each word its most frequent tag in news text, where "bear" is a verb and "features" a noun.
The rules here correct that tag from the adjacent words.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache

import py3langid
from textblob.en import lexicon, parser

from groundsteer.text.inflection import get_word_list, singularize

OBJECT_NOUNS = get_word_list("object_nouns")
AMBIGUOUS_NOUNS = get_word_list("ambiguous_nouns")
VERBS = get_word_list("verbs")
COLORS = get_word_list("colors")
COMPOUNDS = get_word_list("compounds")
FOREIGN_WORDS = get_word_list("foreign")
ADJECTIVES = COLORS | get_word_list("adjectives")
_ARTICLES = ("a", "an", "the")
_POSSESSIVES = ("his", "her", "its", "their")
_FRUIT_ADJECTIVES = ("sliced", "peeled", "ripe", "whole", "fresh", "small", "large", "single")
_LETTERS = re.compile(r"[^\W\d_]+")
_TOKEN = re.compile(r"['’]s\b|(?<=-)drawn|[^\W_]+(?:(?:-(?!drawn)|['’](?!s\b))[^\W_]+)*|[^\s_]|\n", re.I)


class PartOfSpeech(Enum):
    NOUN = auto()
    DETERMINER = auto()
    ADJECTIVE = auto()
    VERB = auto()
    PREPOSITION = auto()
    BREAK = auto()
    OTHER = auto()


_POS_BY_TAG_PREFIX = {
    "NN": PartOfSpeech.NOUN,
    "DT": PartOfSpeech.DETERMINER,
    "CD": PartOfSpeech.DETERMINER,
    "PO": PartOfSpeech.DETERMINER,
    "JJ": PartOfSpeech.ADJECTIVE,
    "VB": PartOfSpeech.VERB,
    "MD": PartOfSpeech.VERB,
    "IN": PartOfSpeech.PREPOSITION,
    "TO": PartOfSpeech.PREPOSITION,
}


@dataclass
class TaggedWord:
    text: str
    start: int
    stop: int
    # The context-free Penn Treebank tag.
    tag: str
    # The part of speech, which `tag_words` corrects from the context.
    pos: PartOfSpeech


# The sentinel before the first word and after the last.
BOUNDARY = TaggedWord("", 0, 0, "", PartOfSpeech.BREAK)


@lru_cache(1 << 16)
def get_word_tag(text: str) -> str:
    """Return the Penn Treebank tag of `text`, which is in lower case so that title case has no effect."""
    if text[0].isdigit():
        return "CD"
    if text.endswith(("'re", "'ve", "'ll", "'d", "'m")):
        return "PRP"
    if singularize(text) in OBJECT_NOUNS:
        return "NN" if singularize(text) == text else "NNS"
    if text in ADJECTIVES or re.search(r"^mid-|-(\w+ed|like|style|\w+ing|up|down|air|tech)$", text):
        return "JJ"
    if singularize(text) in AMBIGUOUS_NOUNS and singularize(text) != text and singularize(text) not in VERBS:
        return "NNS"
    return str(parser.find_tags([text])[0][1])


def introduces_noun(word: str) -> bool:
    """Return whether `word` is a preposition, a conjunction, a determiner, a number or a modifier."""
    return get_word_tag(word) in ("IN", "TO", "CC", "DT", "PRP$", "CD", "JJ", "VBN")


@lru_cache(1 << 16)
def is_in_lexicon(text: str) -> bool:
    return text in lexicon or singularize(text) in lexicon or singularize(text) in OBJECT_NOUNS


def _is_proper_noun(match: re.Match[str]) -> bool:
    """Whether the word follows a lower-case word, and is in the lexicon only in its capitalized form."""
    prefix = match.string[max(0, match.start() - 20) : match.start()]
    return (
        match[0] in lexicon and not is_in_lexicon(match[0].lower()) and bool(re.search(r"\b[a-z]+ $", prefix))
    )


def _tag_match(match: re.Match[str]) -> TaggedWord:
    text = match[0].lower().replace("’", "'")
    if not text[-1].isalnum():
        return TaggedWord(text, *match.span(), "", PartOfSpeech.BREAK)
    tag = get_word_tag(text)
    if _is_proper_noun(match):
        tag = "JJ"
    pos = PartOfSpeech.DETERMINER if tag == "PRP$" else _POS_BY_TAG_PREFIX.get(tag[:2], PartOfSpeech.OTHER)
    return TaggedWord(text, *match.span(), tag, pos)


@lru_cache(1 << 16)
def _is_english_word(word: str) -> bool:
    return word not in FOREIGN_WORDS and is_in_lexicon(word)


def is_english(text: str) -> bool:
    """Return whether `text` is English or has no word. Calibration labels no other language."""
    words = _LETTERS.findall(text.lower())
    # Past U+024F, letters are not Latin.
    if not text.isascii():
        non_latin_length = sum(len(word) for word in words if max(word) > "\u024f")
        if non_latin_length > 0.2 * sum(map(len, words)):
            return False
    known_count = sum(map(_is_english_word, words))
    if known_count > 0.6 * len(words) or (
        known_count >= 0.5 * len(words) and FOREIGN_WORDS.isdisjoint(words)
    ):
        return True
    # The lexicon decides first, because the classifier is unreliable on a few words.
    return py3langid.classify(text)[0] == "en"


def _is_used_as_object(
    previous: TaggedWord, word: TaggedWord, following: TaggedWord, has_several_colors: bool
) -> bool:
    """Whether `word`, one of `AMBIGUOUS_NOUNS`, denotes an object here: "an orange", "a soda can"."""
    if following.pos in (PartOfSpeech.NOUN, PartOfSpeech.ADJECTIVE) or following.text in (
        "be",
        "also",
        *_ARTICLES,
    ):
        return False
    if word.text in COLORS:
        if previous.pos is PartOfSpeech.DETERMINER or previous.text in _FRUIT_ADJECTIVES:
            return not (has_several_colors and following.text in ("and", "or", ","))
        return (
            not has_several_colors
            and following.pos is PartOfSpeech.BREAK
            and previous.text in ('"', ",", "-", "[", "", "and")
        )
    if word.text == "light" and following.text in ("and", "or", "to") and previous.text in ("a", "is", "of"):
        return False
    if previous.pos is PartOfSpeech.NOUN:
        return previous.tag == "NN" and (
            word.tag != "MD" or following.pos in (PartOfSpeech.BREAK, PartOfSpeech.PREPOSITION)
        )
    return (
        previous.pos in (PartOfSpeech.DETERMINER, PartOfSpeech.ADJECTIVE)
        or previous.pos is following.pos is PartOfSpeech.BREAK
    )


def _is_verb(previous: TaggedWord, word: TaggedWord, following: TaggedWord) -> bool:
    """Whether `word`, tagged as a noun, is a verb. It must agree with its subject: "two men ride"."""
    if word.text.endswith("ing"):
        return word.text not in OBJECT_NOUNS
    if previous.text in ("is", "are") and word.text in VERBS:
        return True
    if previous.pos is PartOfSpeech.NOUN:
        has_subject = (previous.tag == "NNS") != (word.tag == "NNS")
    else:
        has_subject = previous.tag in ("PRP", "WDT", "WP", "RB", "MD", "TO") or previous.text in (
            "this",
            "each",
        )
    has_object = following.tag == word.tag == "NNS" or following.text in _ARTICLES + _POSSESSIVES
    return has_subject and (singularize(word.text) in VERBS or has_object)


def _disambiguate_pos(
    previous: TaggedWord, word: TaggedWord, following: TaggedWord, has_several_colors: bool
) -> PartOfSpeech:
    if word.text in AMBIGUOUS_NOUNS and _is_used_as_object(previous, word, following, has_several_colors):
        return PartOfSpeech.NOUN
    if word.pos is PartOfSpeech.NOUN:
        return PartOfSpeech.VERB if _is_verb(previous, word, following) else PartOfSpeech.NOUN
    is_modifier = following.pos in (PartOfSpeech.NOUN, PartOfSpeech.ADJECTIVE)
    if (
        word.tag in ("VBN", "VBD", "VBG")
        and is_modifier
        and previous.pos in (PartOfSpeech.DETERMINER, PartOfSpeech.ADJECTIVE)
    ):
        return PartOfSpeech.ADJECTIVE
    if word.tag in ("VB", "VBP") and previous.text in _ARTICLES and not is_modifier:
        return PartOfSpeech.NOUN
    return word.pos


def _join_compounds(words: list[TaggedWord]) -> list[TaggedWord]:
    joined: list[TaggedWord] = []
    for word in words:
        if joined and word.pos is not PartOfSpeech.BREAK:
            first = joined[-1]
            if {f"{first.text} {word.text}", f"{first.text} {singularize(word.text)}"} & COMPOUNDS:
                tag = "NN" if singularize(word.text) == word.text else "NNS"
                joined[-1] = TaggedWord(
                    f"{first.text} {word.text}", first.start, word.stop, tag, PartOfSpeech.NOUN
                )
                continue
        joined.append(word)
    return joined


def tag_words(text: str) -> list[TaggedWord]:
    """Return the words and punctuation of English `text`, in lower case."""
    words = _join_compounds(list(map(_tag_match, _TOKEN.finditer(text))))
    has_several_colors = len({word.text for word in words} & (COLORS | {"color", "colour", "colors"})) > 1
    for previous, word, following in zip([BOUNDARY, *words], words, [*words[1:], BOUNDARY]):
        if " " not in word.text:
            word.pos = _disambiguate_pos(previous, word, following, has_several_colors)
    return words
