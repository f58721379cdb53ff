"""The units that are scored, and the verification query of each."""

import re
from functools import lru_cache
from typing import NamedTuple

from calibration_artifacts.combiners import SpanKind
from groundsteer.text.inflection import add_article, singularize
from groundsteer.text.json_spans import JsonNode
from groundsteer.text.object_extraction import find_object_mentions, is_object_name
from groundsteer.text.pos_tagging import is_in_lexicon
from groundsteer.text.premises import find_presupposed_objects, presupposes_text

ANSWER_INSTRUCTION = " Answer yes or no."
TEXT_PREMISE = "text"
# The kinds of span that the field probe scores.
FIELD_PROBE_KINDS = frozenset({SpanKind.ATTRIBUTE, SpanKind.VALUE})
MAX_QUERY_KEY_LENGTH, MAX_QUERY_VALUE_LENGTH = 60, 160
# A string with this many words in lower case is prose, whose objects are scored one by one.
MIN_PROSE_WORDS = 5
# A larger integer is probably read from the image, not counted in it.
MAX_COUNT = 20
# The value of such a key names an object even if it is capitalized.
_OBJECT_KEYS = frozenset("object label tag class category animal subject entity".split())
# Under such a key, a value is text that is read from the image, whatever it names.
_TEXT_KEY = re.compile(
    r"(?<![a-z])(?:text|ocr|transcri\w+|title|heading|word|line|ingredient|message)s?\b", re.I
)
# JSON with such a key is extracted from a document.
_DOCUMENT_KEY = re.compile(r'(?:price|amount|total|tax|payment|invoice|receipt)[\w ]{0,20}"\s*:', re.I)
_ESCAPED_WORD = re.compile(r"\b\w*+(?:\\u\w++)+|(?:\\u\w++)+")
_LOWER_CASE_WORDS = re.compile(r"[a-z][a-z _-]*")
# An object's name with a key before it or an index after it, as in "name: dog" and "dog2".
_DECORATED_NAME = re.compile(
    rf"(?:(?:name|type|{'|'.join(sorted(_OBJECT_KEYS))})['`]? ?: ?['`]?)?"
    r"([a-z][a-z _'’-]{0,60}?)(?:_?\d)?['`,. ]{0,4}",
    re.I,
)
_KEY_BOUNDARY = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
_EXISTENCE_KEY = re.compile(
    r"(?:(?:has|contains|shows|includes|is there|there is|is) )?(?:(?:an?|any) )?(.+?)"
    r"(?: (?:is )?(?:present|visible|detected|shown|exists|in (?:the )?image))?"
)


class Span(NamedTuple):
    """A statement about the image. `start` and `end` are character offsets, and equal for a premise."""

    kind: SpanKind
    query: str
    start: int = 0
    end: int = 0
    # False for the forms of `query` that the query probe is not fitted on.
    uses_query_probe: bool = True
    # False if the statement is true when the answer is no.
    expects_yes: bool = True


TEXT_PREMISE_SPAN = Span(SpanKind.TEXT_PREMISE, f"Is there any text in the image?{ANSWER_INSTRUCTION}")


def build_object_span(kind: SpanKind, name: str, start: int = 0, end: int = 0) -> Span:
    """Return the span of the statement that the object `name` is in the image."""
    phrase = add_article(singularize(" ".join(name.lower().split())[-MAX_QUERY_KEY_LENGTH:]))
    return Span(kind, f"Is there {phrase} in the image?{ANSWER_INSTRUCTION}", start, end)


def build_premise_spans(question: str) -> dict[str, Span]:
    """Return the span of each thing that `question` takes for granted, by its name."""
    spans = {name: build_object_span(SpanKind.PREMISE, name) for name in find_presupposed_objects(question)}
    if presupposes_text(question):
        spans[TEXT_PREMISE] = TEXT_PREMISE_SPAN
    return spans


def _get_key_words(leaf: JsonNode) -> str:
    """Return the nearest key as words in lower case: "storeName" and "store_name" give "store name"."""
    key = next((key for key in reversed(leaf.path) if isinstance(key, str)), "")
    return _KEY_BOUNDARY.sub(" ", key[:MAX_QUERY_KEY_LENGTH]).lower().strip()


@lru_cache(4)
def _is_document_extraction(text: str) -> bool:
    return bool(_DOCUMENT_KEY.search(text))


def _is_transcribed(text: str, value: str, key: str) -> bool:
    """Whether `value` is written in the image rather than depicted, as "Coffee" is on a receipt."""
    if singularize(key) in ("object", "tag"):
        return False
    return (
        value.isupper()
        or bool(_TEXT_KEY.search(key.replace("alt text", "")))
        or _is_document_extraction(text)
    )


def _is_tag(leaf: JsonNode, value: str, key: str) -> bool:
    is_in_array = any(isinstance(part, int) for part in leaf.path)
    is_object_slot = isinstance(leaf.key, int) or key in _OBJECT_KEYS or (is_in_array and key == "name")
    is_common_noun = value.islower() and is_in_lexicon(value.split()[-1])
    return (is_object_slot or is_common_noun) and not re.search("colou?r", key) and is_object_name(value)


def _build_tag_span(leaf: JsonNode, key: str, value: str, literal: str, start: int) -> Span | None:
    """Return the span of the object that `value` names, if any. Its `literal` is at offset `start`."""
    name, end = value, start + len(literal)
    if isinstance(leaf.key, int) and (match := _DECORATED_NAME.fullmatch(literal)):
        # The probe is fitted at a name's last token, and the other tokens would add to its surprisal.
        name, start, end = match[1], start + match.start(1), start + match.end(1)
    if not _is_tag(leaf, name, key):
        return None
    return build_object_span(SpanKind.TAG, name.replace("_", " "), start, end)


def build_field_spans(text: str, leaf: JsonNode) -> list[Span]:
    """Return the statements that `leaf` of the JSON in `text` makes. An empty string makes none."""
    value, key = leaf.value, _get_key_words(leaf)
    if isinstance(value, bool):
        match = _EXISTENCE_KEY.fullmatch(key)
        if match and is_object_name(match[1]):
            span = build_object_span(SpanKind.BOOLEAN, match[1], leaf.start, leaf.end)
        else:
            query = f"Is this true of the image: {key}?{ANSWER_INSTRUCTION}"
            span = Span(SpanKind.BOOLEAN, query, leaf.start, leaf.end, uses_query_probe=False)
        return [span._replace(expects_yes=value)]
    start, end = (leaf.start + 1, leaf.end - 1) if text[leaf.start] == '"' else (leaf.start, leaf.end)
    value = value.strip() if isinstance(value, str) else text[start:end]
    if not value:
        return []
    is_transcribed = _is_transcribed(text, value, key)
    if not is_transcribed and (tag_span := _build_tag_span(leaf, key, value, text[start:end], start)):
        return [tag_span]
    is_prose = sum(word.isalpha() and word.islower() for word in value.split()) >= MIN_PROSE_WORDS
    # Spaces replace each word with an escape, so that the offsets stay those of the literal.
    literal = _ESCAPED_WORD.sub(lambda match: " " * len(match[0]), text[start:end])
    if is_prose and not is_transcribed and (mentions := find_object_mentions(literal)):
        return [
            build_object_span(SpanKind.CLAIM, mention.name, start + mention.start, start + mention.stop)
            for mention in mentions
        ]
    quoted = f'"{value[:MAX_QUERY_VALUE_LENGTH]}"'
    query = f"Is the {key} in this image {quoted}?" if key else f"Does this image show {quoted}?"
    is_count = isinstance(leaf.value, int) and 0 <= leaf.value <= MAX_COUNT
    kind = (
        SpanKind.ATTRIBUTE
        if not is_transcribed and (is_count or _LOWER_CASE_WORDS.fullmatch(value))
        else SpanKind.VALUE
    )
    return [Span(kind, query + ANSWER_INSTRUCTION, start, end, uses_query_probe=bool(key))]
