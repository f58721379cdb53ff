"""Field labels of document images: the file reader, the extraction prompt and the comparison of values."""

import json
import math
import os
import random
import re
import unicodedata
from dataclasses import dataclass, field
from decimal import Decimal
from enum import StrEnum
from pathlib import Path

from pydantic import JsonValue

from calibration_artifacts.errors import UserError
from groundsteer.datasets.readers import read_json_lines, resolve_image_path
from groundsteer.prompt import Prompt, PromptKind

LABEL_FILE_NAME = "labels.jsonl"
MAX_TOKENS_PER_KEY = 24
EXTRACTION_TEMPLATES = (
    "Extract these fields from the document as JSON: {keys}. Use null for a field that is not there.",
    "Read the image and return a JSON object with the keys {keys}. If a value is absent, return null.",
    "What are the {keys} in this document? Answer in JSON, with null for any that it does not show.",
)
_EXAMPLE_LINE = '{"image": "1.jpg", "fields": {"total": "9.00", "date": null}}'
_CURRENCY = r"(?:rm|rs|rp|kr|myr|usd|eur|gbp|jpy|cny|inr|chf|cad|aud|sgd|[a-z]{0,2}[$€£¥₹₩])"
# An integer with a leading zero is an identifier. A comma before three digits is a thousands separator.
_AMOUNT = re.compile(
    rf"(?P<sign>-?)(?:{_CURRENCY}[.:]?)?(?P<inner_sign>-?)(?!0\d+$)"
    r"(?P<integer>\d{1,3}(?:,\d{3})+|\d*)(?:(?:\.|,(?=\d\d?(?!\d)))(?P<fraction>\d+))?"
    rf"{_CURRENCY}?"
)


@dataclass(frozen=True)
class FieldRecord:
    """An image, and the expected value of each key. None means that the image has no such value."""

    path: Path
    fields: dict[str, str | None] = field(hash=False)


class ValueOutcome(StrEnum):
    CORRECT = "correct"
    # The image has a value for the key, and the extracted value differs from it.
    MISREAD = "misread"
    # The image has no value for the key.
    INVENTED = "invented"


def _parse_expected_value(value: JsonValue, key: str, location: str) -> str | None:
    if isinstance(value, bool | list | dict) or (isinstance(value, float) and not math.isfinite(value)):
        raise UserError(
            f"{location}: the value of {key!r} must be a string, a number or null, "
            f"not {json.dumps(value)[:40]}"
        )
    return None if value is None else " ".join(str(value).split()) or None


def _parse_fields(labels: JsonValue, location: str) -> dict[str, str | None]:
    if not (isinstance(labels, dict) and labels):
        raise UserError(f"{location}: `fields` must be an object with at least one key: {_EXAMPLE_LINE}")
    fields = {
        " ".join(key.split()): _parse_expected_value(value, key, location) for key, value in labels.items()
    }
    if "" in fields or len(fields) < len(labels):
        raise UserError(f"{location}: `fields` has an empty or duplicate key among {list(labels)}")
    return fields


def _find_image(file_name: JsonValue, directories: list[Path], location: str) -> Path:
    if not (isinstance(file_name, str) and file_name.strip()):
        raise UserError(f"{location}: `image` must be a file name: {_EXAMPLE_LINE}")
    candidates = [resolve_image_path(directory, file_name.strip(), location) for directory in directories]
    if image_path := next(filter(os.path.isfile, candidates), None):
        return image_path
    raise UserError(f"{location}: the image {file_name!r} is not in {' or '.join(map(str, directories))}")


def read_field_labels(path: Path, image_directory: Path | None = None) -> list[FieldRecord]:
    """Read JSON Lines with `image` and `fields`, from `path` or from `labels.jsonl` in that directory.

    Images are in `image_directory`, which defaults to the file's directory, or in its `images/`.
    """
    label_path = path / LABEL_FILE_NAME if path.is_dir() else path
    if not label_path.is_file():
        raise UserError(f"{label_path} is missing; field labels are JSON Lines such as {_EXAMPLE_LINE}")
    base_directory = image_directory or label_path.parent
    records: dict[Path, FieldRecord] = {}
    for line_number, entry in read_json_lines(label_path):
        location = f"{label_path}, line {line_number}"
        fields = _parse_fields(entry.get("fields"), location)
        image_path = _find_image(entry.get("image"), [base_directory, base_directory / "images"], location)
        if records.setdefault(image_path, FieldRecord(image_path, fields)).fields != fields:
            raise UserError(f"{location}: {image_path.name} is already listed with different `fields`")
    if not records:
        raise UserError(f"{label_path} contains no labels; add lines such as {_EXAMPLE_LINE}")
    return list(records.values())


def build_extraction_prompt(record: FieldRecord) -> Prompt:
    """Ask for the keys of `record` as a JSON object of nullable strings. The file name seeds the template."""
    keys = list(record.fields)
    schema = {
        "type": "object",
        "properties": {key: {"type": ["string", "null"]} for key in keys},
        "required": keys,
        "additionalProperties": False,
    }
    template = random.Random(f"fields {record.path.name}").choice(EXTRACTION_TEMPLATES)
    return Prompt(
        PromptKind.JSON_SCHEMA,
        template.format(keys=", ".join(keys)),
        schema=json.dumps(schema),
        max_tokens=MAX_TOKENS_PER_KEY * len(keys),
    )


def _normalize_value(value: object) -> str:
    """Return `value` as case-folded NFKC text without whitespace. None becomes the empty string."""
    return "" if value is None else "".join(unicodedata.normalize("NFKC", str(value)).casefold().split())


def _parse_amount(text: str) -> Decimal | None:
    """Parse normalized `text` as a number with an optional currency. Return None if it is not one."""
    match = _AMOUNT.fullmatch(text.strip(",;:\"'").rstrip("."))
    if not (match and (match["integer"] or match["fraction"])):
        return None
    sign = match["sign"] or match["inner_sign"]
    return Decimal(f"{sign}0{match['integer'].replace(',', '')}.{match['fraction'] or 0}")


def _remove_punctuation(text: str) -> str:
    # Combining marks (category M) are the vowels of Indic scripts.
    return "".join(character for character in text if unicodedata.category(character)[0] in "LMN") or text


def classify_value(expected: str | None, value: object) -> ValueOutcome:
    """Compare the extracted `value` with its label, ignoring case, punctuation and whitespace.

    Two amounts are compared as numbers, without their currency. A blank `value` is equivalent to None.
    """
    text = _normalize_value(value)
    if expected is None:
        return ValueOutcome.INVENTED if text else ValueOutcome.CORRECT
    expected_text = _normalize_value(expected)
    amount, expected_amount = _parse_amount(text), _parse_amount(expected_text)
    if amount is not None and expected_amount is not None:
        is_equal = amount == expected_amount
    else:
        is_equal = _remove_punctuation(text) == _remove_punctuation(expected_text)
    return ValueOutcome.CORRECT if is_equal else ValueOutcome.MISREAD
