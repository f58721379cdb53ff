"""Decides whether an English completion asserts that a mentioned object is in the image."""

import re

import regex

from groundsteer.text.inflection import get_word_list, singularize
from groundsteer.text.pos_tagging import OBJECT_NOUNS, PartOfSpeech, TaggedWord, tag_words

# How far back, in characters, a negation or a modal can apply.
CONTEXT_LENGTH = 300
_NON_OBJECTS = get_word_list("image_regions") | get_word_list("quantifiers") | get_word_list("abstract")

_ABSTRACT_ENDING = re.compile(r"\w{2}(tion|sion|ness|ity|ment|ance|ence|ancy|ency|ism|ship|logy|phy)$")
# `(?r)` matches backwards from the end of the searched range.
_SENTENCE_PREFIX = regex.compile(r'(?r)[^.;!?\n"]*\Z')
# This and `_MODAL` match text in lower case, which is three times as fast as `re.IGNORECASE`.
_NEGATION = re.compile(
    r"\b(?:no|not(?! only| just)|without|neither|nor|never|none|nothing|cannot|unable|lacks?|lacking|absence"
    r"|devoid|instead of|rather than)\b|n['’]t\b"
)
_CLAUSE_STARTS = {"but", "while", "although", "though", "however", "only", "just", "except", "so", "because"}
# Advice, a hypothesis or a generalization. "Appears to be" and "possibly" still assert the object.
_MODAL = re.compile(
    r"\b(?:(?:should|would|could|might|may|must|will|(?:you|one|we|they) can|can(?= be| help| also))"
    r"(?! (?:also |clearly )?(?:see|spot|notice|observe|be seen|be found|be spotted|be observed)\b)"
    r"|needs? to|you(?: need|['’]ll|['’]d)|recommend\w*|consider|make sure|if|whether|unless|imagine)\b"
    r"(?!.*(?:\b(?:but|while|however)\b|, and (?:an?|the|there|is|are)\b))"
    # These apply only up to the next comma.
    r"|\b(?:typically|usually|often|generally|commonly|normally"
    r"|(?:used|designed|suitable|ideal|perfect) (?:for|to))\b[^,]*$"
)
_DENIAL_AFTER_NAME = regex.compile(
    r"""(?:\ (?:or|and)(?:\ the|\ an?)?\ \w+|\ (?:that\ )?you\ \w+(?:\ \w+)?)?
        (?:\ in\ (?:the|this)\ (?:image|picture|photo))?
        (?:\ (?:is|are|was|were|can|does|do)(?:\ ?not|n['’]t|['’]t)
            \ (?:visible|present|shown|depicted|pictured|there|be\ seen|be\ found|appear(?!\ to)|exist
                |in\ (?:the|this)\ (?:image|picture|photo))
          |\ (?:is|are)\ (?:nowhere|(?:absent|missing)(?:[.,]|\ from|\ in)))""",
    regex.X,
)
_STRING_START = regex.compile(r"""(?r)(?:^|[{,\n])\s{0,16}["'][\w -]{0,40}\Z""")
_KEY_END = regex.compile(r"""[\w -]{0,40}["']\s{0,4}:""")


def is_abstract(noun: str) -> bool:
    """Return whether `noun`, singular and in lower case, denotes no physical object."""
    return noun not in OBJECT_NOUNS and (noun in _NON_OBJECTS or bool(_ABSTRACT_ENDING.search(noun)))


def _ends_negation(previous: TaggedWord, word: TaggedWord) -> bool:
    """Whether `word`, after a denied object, starts a new phrase: "no cats or dogs on the sofa"."""
    if word.pos is PartOfSpeech.PREPOSITION:
        return word.text not in ("of", "like", "as")
    return word.pos is PartOfSpeech.VERB or (word.text == "the" and previous.text != "of")


def _is_negated(sentence_prefix: str) -> bool:
    """Whether a negation in `sentence_prefix` applies to the object that follows it."""
    negations = list(_NEGATION.finditer(sentence_prefix))
    if not negations:
        return False
    negation = negations[-1]
    words = [word for word in tag_words(sentence_prefix) if word.start >= negation.end()]
    # "No, it is a cat" denies the question and not what follows.
    if negation[0] == "no" and words and words[0].pos is PartOfSpeech.BREAK:
        return False
    has_denied_object = False
    for index, word in enumerate(words):
        if word.text in _CLAUSE_STARTS or (has_denied_object and _ends_negation(words[index - 1], word)):
            return False
        # "It is not raining, and ..." starts a clause, while "no cat, dog, and ..." continues a list.
        if word.text == "and" and index and words[index - 1].text == "," and not has_denied_object:
            return False
        has_denied_object |= word.pos is PartOfSpeech.NOUN and not is_abstract(singularize(word.text))
    return True


def _match_disclaimer(text: str, start: int, end: int, partial: bool) -> regex.Match[str] | None:
    """Match what follows a name and shows that it is not asserted: a denial, or the end of a JSON key."""
    if _STRING_START.match(text, 0, start) and (match := _KEY_END.match(text, end, partial=partial)):
        return match
    return _DENIAL_AFTER_NAME.match(text, end, partial=partial)


def is_asserted(text: str, start: int, end: int) -> bool:
    """Return False if `text[start:end]` is denied, advised, hypothetical or a JSON key."""
    prefix = _SENTENCE_PREFIX.match(text, max(0, start - CONTEXT_LENGTH), start)[0].lower()
    return not (_match_disclaimer(text, start, end, False) or _MODAL.search(prefix) or _is_negated(prefix))


def needs_more_text(text: str, start: int, end: int) -> bool:
    """Return whether appending to `text` could change `is_asserted(text, start, end)`."""
    match = _match_disclaimer(text, start, end, True)
    return bool(match and match.partial)
