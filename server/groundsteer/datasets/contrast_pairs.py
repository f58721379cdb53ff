"""Reads the contrastive text pairs from which a control vector is trained."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from calibration_artifacts.errors import UserError
from groundsteer.datasets.readers import JSON_SUFFIXES, read_csv_rows, read_json_lines, resolve_image_path

FIELDS = ("positive", "negative", "prompt", "image")
# These are not accepted. They only select the field that an error message suggests.
FIELD_SYNONYMS = {
    "prompt": ("question", "instruction", "input", "user"),
    "image": ("photo", "picture", "img", "file", "filename", "path", "url"),
}


class ContrastPair(NamedTuple):
    """Two prompts or, if `prompt` is set, two completions of it."""

    positive: str
    negative: str
    prompt: str | None
    image: Path | None


def _read_records(path: Path) -> Iterator[tuple[int, Mapping[str, object]]]:
    if path.suffix.lower() in JSON_SUFFIXES:
        yield from read_json_lines(path)
        return
    for row in read_csv_rows(path, lambda column_name: column_name.strip().lower(), ("positive", "negative")):
        # A row with several cells is data even if its first text starts with a hashtag.
        if row.has_comment_prefix and not any(row.cells[1:]):
            continue
        if row.has_extra_cells:
            raise UserError(f"{path}, line {row.line_number}: more cells than columns; quote each text")
        yield row.line_number, {field: cell for field, cell in zip(row.fields, row.cells) if field}


def _get_text(record: Mapping[str, object], field: str, location: str) -> str:
    value = record.get(field)
    if not isinstance(value, str | None):
        raise UserError(f"{location}: every field must be text, but `{field}` is not")
    return (value or "").replace("\xa0", " ").strip()


def _parse_pair(record: Mapping[str, object], image_directory: Path, location: str) -> ContrastPair:
    # An unknown field is ignored, unless it resembles a missing one.
    for unknown_field in sorted(record.keys() - set(FIELDS)):
        for field in (field for field in FIELDS if field not in record):
            if get_close_matches(unknown_field.lower(), [field, *FIELD_SYNONYMS.get(field, ())]):
                raise UserError(f"{location}: unknown field {unknown_field!r}; did you mean {field!r}?")
    positive, negative, prompt, file_name = (_get_text(record, field, location) for field in FIELDS)
    if not (positive and negative) or positive == negative:
        raise UserError(f"{location}: `positive` and `negative` must be two different texts")
    image_path = resolve_image_path(image_directory, file_name, location) if file_name else None
    return ContrastPair(positive, negative, prompt or None, image_path)


def read_pairs(path: Path, image_directory: Path | None = None) -> list[ContrastPair]:
    """Read CSV, JSON Lines or a JSON array. `image_directory` defaults to the parent of `path`."""
    pairs = [
        _parse_pair(record, image_directory or path.parent, f"{path}, line {line_number}")
        for line_number, record in _read_records(path)
    ]
    if not pairs:
        raise UserError(f"{path} contains no pairs")
    return pairs
