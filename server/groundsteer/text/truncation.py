"""Decides whether an English sentence stays grammatical if it ends early."""

import re

from groundsteer.text.inflection import singularize
from groundsteer.text.pos_tagging import VERBS, get_word_tag

_WORD = re.compile(r"[^\W\d_]+(?:-[^\W\d_]+)*")
# Each tends to open a required part of a sentence: "a variety of", "allows the player to".
_COMPLEMENT_OPENERS = ("of", "to", "as", "than", "from", "for", "a", "an", "the")
_FINITE_VERB_TAGS = ("VBZ", "VBP", "MD")
_MODIFIER_TAGS = ("JJ", "RB", "CC")
_COPULAS = ("is", "are", "be", "appears", "appear", "seems", "seem")
_DEPENDENT_OPENING = re.compile(r"\W*(?:while|although|though|if|when|because|since|as|given)\b", re.I)
# A construction without its second half, a clause without its verb, or an open bracket or quotation.
_UNFINISHED = re.compile(
    r" (?:between|both|either|neither|not only|ranging from|mix of|combination of)\b"
    r"(?!.*\b(?:and|or|to|\w+s)\b)"
    r"|(?:\b(?:that|where|while|but|because|if)|, and|, as) (?:the|his|her|its|their)\b"
    r"(?!.*\b(?:is|are|has|have|holds|appears?|seems?)\b)"
    r'|\([^)]*$|^[^"]*"[^"]*$',
    re.I,
)
_LAST_LIST_ITEM = re.compile(r"([\w-]+), ((?:[\w-]+ ){0,3}[\w-]+)$")


def _is_noun(word: str) -> bool:
    return get_word_tag(word).startswith("NN") and not word.endswith("ing")


def _ends_phrase(words: list[str]) -> bool:
    """Whether the last word is a noun, an object pronoun or a predicate adjective."""
    if _is_noun(words[-1]) or (words[-1] in ("it", "them", "him") and get_word_tag(words[-2]) == "IN"):
        return True
    head = next((word for word in reversed(words) if get_word_tag(word) not in _MODIFIER_TAGS), "")
    return get_word_tag(words[-1]) == "JJ" and head in _COPULAS


def _has_finite_verb(words: list[str]) -> bool:
    return any(
        get_word_tag(word) in _FINITE_VERB_TAGS or (word.endswith("s") and singularize(word) in VERBS)
        for word in words[1:]
    )


def _ends_in_open_list(text: str) -> bool:
    """Whether `text` ends like "a cup, a plate", before the list's conjunction."""
    if not (match := _LAST_LIST_ITEM.search(text)):
        return False
    tags = [get_word_tag(word)[:2] for word in match[2].split()]
    return _is_noun(match[1]) and tags[0] in ("DT", "CD", "JJ", "NN") and not {"CC", "VB"} & set(tags)


def can_end_sentence(sentence_prefix: str, next_text: str) -> bool:
    """Return whether `sentence_prefix` is a complete sentence without the part that `next_text` opens."""
    next_word, words = next_text.strip().lower(), _WORD.findall(sentence_prefix.lower())
    if not next_word or len(words) < 2 or not _ends_phrase(words):
        return False
    if (
        next_word in _COMPLEMENT_OPENERS
        or _is_noun(next_word)
        or get_word_tag(next_word) in _FINITE_VERB_TAGS
    ):
        return False
    if _UNFINISHED.search(sentence_prefix) or _DEPENDENT_OPENING.match(sentence_prefix):
        return False
    # A caption may be a noun phrase: "A dog on a sofa."
    return (words[0] in ("a", "an") or _has_finite_verb(words)) and not _ends_in_open_list(
        sentence_prefix.lower()
    )
