"""Detects defects that are visible in a completion's text alone, and compares them across settings."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise
from string import ascii_uppercase
from typing import Self

import jsonschema_rs

from groundsteer.prompt import Prompt, PromptKind
from groundsteer.text import language_id
from groundsteer.text.degeneration import has_repetition_loop, is_bare_yes_no, is_collapsed

_AUXILIARY_VERB = (
    r"(is|are|was|were|am|do|does|did|has|have|had|can|could|will|would|should|may|might)(n['’]t)?\b"
    # "Can you describe it?" is an instruction, while "Can you see a dog?" is a yes/no question.
    r"(?! you (please )?(tell|say|describe|write|give|list|name|explain|caption|make|suggest|summari))"
)
_YES_NO_QUESTION = re.compile(
    rf"\byes\W+(or\W+)?no\b|(^|[.?!:,\n]\s*){_AUXILIARY_VERB}|\b(whether|if there)\b", re.I
)
_LIST_MARKER = re.compile(r"^\W*(\d+[.)])?\s*(and )?")


class Defect(StrEnum):
    """The values are stored in result files."""

    COLLAPSE = "collapses"
    COUNTING_SEQUENCE = "counts up"
    REPETITION = "repeats"
    WRONG_LANGUAGE = "wrong language"
    INVALID_FORMAT = "not valid"


def is_yes_no_question(prompt: Prompt) -> bool:
    """Return whether `prompt` is an English yes/no question. The prompt suite contains none."""
    text = f"{prompt.system or ''}\n{prompt.text}"
    return prompt.kind in (PromptKind.CUSTOM, PromptKind.CAPTION) and bool(_YES_NO_QUESTION.search(text))


def _has_counting_sequence(text: str) -> bool:
    """Return whether `text` has five consecutive integers with no words between them."""
    for sequence in re.findall(r"\d+(?:\W+\d+){4,}", text):
        numbers = map(float, re.findall(r"\d+", sequence))
        increments = "".join(
            "+" if current == previous + 1 else " " for previous, current in pairwise(numbers)
        )
        if "++++" in increments:
            return True
    return False


def _find_json_lists(value: object) -> Iterator[list[str]]:
    """Yield the string elements of each array in the parsed JSON `value`, recursively."""
    if isinstance(value, list):
        yield [item for item in value if isinstance(item, str)]
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _find_json_lists(item)


def _parse_lists(text: str, finished: bool) -> list[list[str]]:
    try:
        return list(_find_json_lists(json.loads(text)))
    except ValueError:
        # The last item of a truncated completion may be incomplete.
        items = re.split(r"[,;\n#]", text)[: None if finished else -1]
    items = [_LIST_MARKER.sub("", item).strip(" .[]{}\"'") for item in items]
    # Prose also has commas, so treat the text as a list only if most items are short.
    return [items] if sum(len(item.split()) <= 4 for item in items) >= 0.75 * len(items) else []


def _has_duplicate_item(text: str, finished: bool) -> bool:
    for items in _parse_lists(text, finished):
        normalized_items = [item.strip().lower() for item in items if re.search(r"[^\W\d_]", item)]
        if len(set(normalized_items)) < len(normalized_items):
            return True
    return False


def _has_valid_format(prompt: Prompt, text: str) -> bool:
    if prompt.schema:
        try:
            return jsonschema_rs.validator_for(prompt.grammar or {}, offline=True).is_valid(json.loads(text))
        except ValueError:
            return False
    if prompt.choices:
        letters = ascii_uppercase[: len(prompt.choices)]
        # The lookahead excludes the article in "A dog".
        return bool(re.search(rf"\b[{letters}]\b(?! \w)", text)) or any(
            re.search(rf"\b{re.escape(choice.removesuffix('s'))}", text, re.I) for choice in prompt.choices
        )
    return True


def find_defects(prompt: Prompt, text: str, finished: bool) -> set[Defect]:
    """Return the defects of `text`, which is a completion or a tool call's arguments.

    `finished` is False if `max_tokens` truncated the text.
    """
    checks = {
        Defect.COLLAPSE: is_collapsed(text) and not (is_bare_yes_no(text) and is_yes_no_question(prompt)),
        Defect.COUNTING_SEQUENCE: _has_counting_sequence(text),
        Defect.REPETITION: has_repetition_loop(text) or _has_duplicate_item(text, finished),
        Defect.WRONG_LANGUAGE: bool(prompt.language)
        and language_id.detect_language(text) not in (None, prompt.language),
        Defect.INVALID_FORMAT: not _has_valid_format(prompt, text),
    }
    return {defect for defect, is_present in checks.items() if is_present}


@dataclass(frozen=True)
class DefectChange:
    """The defects that steering introduced into a completion and removed from it. Both can be non-empty."""

    introduced: frozenset[Defect]
    removed: frozenset[Defect]

    @classmethod
    def between(cls, unsteered: set[Defect], steered: set[Defect]) -> Self:
        """Compare the defects of an unsteered and a steered completion of the same prompt."""
        introduced, removed = steered - unsteered, unsteered - steered
        if Defect.COLLAPSE in steered:
            # A collapsed completion is too short to show other defects, so their absence is not a fix.
            removed = set()
        elif introduced:
            # Degenerate text such as "1, 2, 3, 4, 5" has no detectable language, which is not a fix either.
            removed -= {Defect.WRONG_LANGUAGE}
        return cls(frozenset(introduced), frozenset(removed))

    @property
    def regressed(self) -> bool:
        """Whether steering introduced a defect."""
        return bool(self.introduced)

    @property
    def fixed(self) -> bool:
        """Whether steering removed a defect."""
        return bool(self.removed)
