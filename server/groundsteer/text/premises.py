"""Finds what an English question takes for granted about its image: definite objects, and text."""

import re

from groundsteer.text.object_extraction import find_object_mentions
from groundsteer.text.pos_tagging import PartOfSpeech, is_english, tag_words

MAX_PREMISES = 8
# Only the end of a longer message is read.
MAX_QUESTION_LENGTH = 1000
_SENTENCE = re.compile(r"[^.?!\n]+[.?!]?")
_REQUEST = re.compile(
    r"\W*(?:please )?(?:wh(?:at|ere|ich|o|ose|y|en)|how|describe|identify|name|read|transcribe|tell me)\b"
    r"|.*\?",
    re.I,
)
# These ask whether an object is there, offer alternatives, or ask for advice.
_EXISTENCE_QUESTION = re.compile(
    r"\b(?:if|whether|any|or)\b|^\W*how (?:do|can|should) (?:i|we|you)\b"
    r"|^\W*(?:is|are) there\b|^\W*(?:do|can) you (?:see|find|spot)\b"
    r"|^\W*(?:is|are|does|do) .*\b(?:visible|present|shown|pictured|appear|there)\W*"
    r"(?:in (?:the|this) \w+\W*)?$"
    r"|^\W*(?:is|are) (?:the|my) (?:\w+ ){1,2}in (?:the|this) (?:image|picture|photo)\W*$",
    re.I,
)
_DEFINITE_DETERMINERS = frozenset("the this that these those his her their its 's".split())
# "The capital of France" and "the name of" are relations, and "the word" is text.
_NOT_OBJECT_AFTER = re.compile(r" of\b| (?:called|named) ")
_TEXT_NOUNS = frozenset(
    "text word writing letter lettering caption heading headline title sentence number page document".split()
)
_TEXT_REQUEST = re.compile(
    r"^\W*(?:please )?(?:read|transcribe|ocr)\b|\b(?:written|printed)\b|\bwhat (?:does|do) .* (?:say|read)\b"
    r"|\b(?:the|what|which) (?:text|words?|writing)\b",
    re.I,
)


def _split_requests(message: str) -> list[str]:
    """Return the sentences that are questions or instructions, other than those about existence."""
    sentences = (sentence.strip() for sentence in _SENTENCE.findall(message[-MAX_QUESTION_LENGTH:]))
    return [
        sentence
        for sentence in sentences
        if _REQUEST.match(sentence) and not _EXISTENCE_QUESTION.search(sentence) and is_english(sentence)
    ]


def _is_definite(sentence: str, start: int) -> bool:
    for word in reversed([word for word in tag_words(sentence) if word.stop <= start]):
        if word.text in _DEFINITE_DETERMINERS:
            return True
        # "The nearest hospital" need not be in the image.
        if word.tag == "JJS":
            break
        if word.pos not in (PartOfSpeech.ADJECTIVE, PartOfSpeech.NOUN) and word.tag != "CD":
            break
    return False


def find_presupposed_objects(message: str) -> list[str]:
    """Return the distinct objects that a question in `message` refers to with a definite determiner."""
    names = [
        sentence[mention.start : mention.stop]
        for sentence in _split_requests(message)
        for mention in find_object_mentions(sentence)
        if _is_definite(sentence, mention.start)
        and not _NOT_OBJECT_AFTER.match(sentence, mention.stop)
        and mention.name.split()[-1] not in _TEXT_NOUNS
    ]
    return list(dict.fromkeys(names))[:MAX_PREMISES]


def presupposes_text(message: str) -> bool:
    """Return whether `message` asks for text in the image to be read."""
    return any(map(_TEXT_REQUEST.search, _split_requests(message)))
