"""Reads the file given to --labels: a CSV or JSON list of the objects in each image."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from calibration_artifacts.errors import UserError
from groundsteer.datasets.class_lexicon import (
    ClassLexicon,
    normalize_class_name,
    normalize_text,
    strip_punctuation,
)
from groundsteer.datasets.images import IMAGE_SUFFIXES, ImageRecord
from groundsteer.datasets.readers import (
    JSON_SUFFIXES,
    CsvRow,
    read_csv_rows,
    read_json_objects,
    resolve_image_path,
)

_COLUMN_PATTERNS = {
    "image": r"(image|photo|picture|file|path|img)s?( ?(file|path))?( ?name)?",
    "objects": r"(object|label|class|tag)(s|es)?( ?\d+)?|categor(y|ies)",
    "caption": r"captions?|description",
}
_NAME_KEY_PATTERN = r"\w*labels?|choices|name|class|category"
_NULL_LABELS = {"", "-", "none", "null", "nan", "na", "n/a", "#n/a"}
_LIST_SEPARATOR = re.compile(r"[,;|\t\n，、；]")
_CONJUNCTION = re.compile(r"(?:^|\s)(?:and|&|\+)\s", re.I)
_ALTERNATIVE = re.compile(r"\sor\s", re.I)
# These also occur inside names, such as "st. bernard", so they separate only known classes.
_WEAK_SEPARATOR = re.compile(r"[/&+•·]|\.\s|\s[-–—#]")
_ARTICLE = re.compile(r"^(?:an?|the)\s+", re.I)
_COUNT = re.compile(
    r"^(?:\d+[.)x×]?|one|two|three|four|five|some)\s+|\s*(?:\(\d+\)|\s[x×]\s?\d+|:\s*\d+)$", re.I
)
# A line number, and the values of each field of `_COLUMN_PATTERNS`.
type LabelRecord = tuple[int, dict[str, list[object]]]


def _get_field(column_name: str) -> str:
    name = strip_punctuation(normalize_text(column_name))
    return next((field for field, pattern in _COLUMN_PATTERNS.items() if re.fullmatch(pattern, name)), "")


def _group_by_field(cells: Iterable[tuple[str, object]]) -> dict[str, list[object]]:
    fields: dict[str, list[object]] = defaultdict(list)
    for field, value in cells:
        fields[field] += value if isinstance(value, list) else [value]
    return fields


def _is_comment(row: CsvRow, image_directory: Path) -> bool:
    """Distinguish a comment from a row whose first cell starts with `#`, such as the file name `#1.jpg`."""
    if not row.has_comment_prefix:
        return False
    image = dict(zip(row.fields, row.cells)).get("image", "").strip().replace("\\", "/")
    if image.startswith("#") and os.path.isfile(image_directory / image):
        return False
    is_commented_out = image.startswith("#") and os.path.isfile(image_directory / image.lstrip("#"))
    return (
        is_commented_out or row.cells[0].startswith("# ") or Path(image).suffix.lower() not in IMAGE_SUFFIXES
    )


def _read_csv_records(path: Path, image_directory: Path) -> Iterator[LabelRecord]:
    for row in read_csv_rows(path, _get_field, ("image", "objects")):
        if _is_comment(row, image_directory):
            continue
        if row.has_extra_cells and row.fields[-1] != "objects":
            raise UserError(
                f"{path}, line {row.line_number}: more cells than columns; quote the list of objects"
            )
        yield row.line_number, _group_by_field(zip(row.fields + ["objects"] * len(row.cells), row.cells))


def _read_json_records(path: Path) -> Iterator[LabelRecord]:
    for line_number, entry in read_json_objects(path):
        if {"annotations", "images"} <= entry.keys():
            raise UserError(
                f"{path} is in COCO's format; give --coco the directory with instances.json and images/"
            )
        if entry and all(Path(key).suffix.lower() in IMAGE_SUFFIXES for key in entry):
            for image, objects in entry.items():
                cells = objects.items() if isinstance(objects, dict) else [("objects", objects)]
                yield line_number, _parse_json_fields([("image", image), *cells], f"{path}, {image}")
        else:
            yield line_number, _parse_json_fields(entry.items(), f"{path}, line {line_number}")


def _parse_json_fields(cells: Iterable[tuple[str, object]], location: str) -> dict[str, list[object]]:
    fields = _group_by_field((_get_field(key), value) for key, value in cells)
    if "objects" not in fields:
        raise UserError(f"{location}: no `objects` key; use [] for an image with no objects")
    return fields


def _parse_labels(cell: object, location: str) -> list[str]:
    """Return the labels in a cell: text, or the boxes and choices that labelling tools export as JSON."""
    if isinstance(cell, str) and "{" in cell:
        try:
            cell = json.loads(cell)
        except ValueError:
            raise UserError(
                f"{location}: {cell[:40]!r} is neither JSON nor names separated by commas"
            ) from None
    if isinstance(cell, dict):
        name_values = [value for key, value in cell.items() if re.fullmatch(_NAME_KEY_PATTERN, key, re.I)]
        if not name_values:
            raise UserError(
                f"{location}: found no name among the keys {', '.join(cell)}; list objects by name"
            )
        cell = name_values
    if isinstance(cell, bool):
        raise UserError(f"{location}: true or false is not a name; list the objects that are present")
    if isinstance(cell, list):
        return [name for item in cell for name in _parse_labels(item, location)]
    names = [part.strip(" \r[]'\"") for part in _LIST_SEPARATOR.split("" if cell is None else str(cell))]
    return [name for name in names if normalize_text(name).rstrip(".") not in _NULL_LABELS]


def _parse_texts(values: list[object], location: str) -> list[str]:
    """Return the non-empty strings of an `image` or `caption` field, stripped."""
    if not all(isinstance(value, str | None) for value in values):
        raise UserError(f"{location}: the image and its caption must be text")
    return [value.strip() for value in values if isinstance(value, str) and value.strip()]


def _split_label(label: str, known_names: set[str], may_be_list: bool, location: str) -> list[str]:
    """Return the names in a label written as prose, such as "a dog and 2 benches".

    `known_names` are unambiguous class names. If `may_be_list`, a conjunction between other words
    is ambiguous: "forklift and pallet" is two objects, and "mac and cheese" is one.
    """

    def is_known(name: str) -> bool:
        return strip_punctuation(normalize_text(name)) in known_names

    def strip_quantity(name: str) -> str:
        name = _ARTICLE.sub("", strip_punctuation(name.strip()))
        return uncounted if is_known(uncounted := _COUNT.sub("", name)) else name

    if label.endswith("?"):
        raise UserError(f"{location}: {label!r} is uncertain; write the name alone, or remove it")
    conjuncts = [part for part in _CONJUNCTION.split(label) if part.strip()]
    names = [strip_quantity(name) for part in conjuncts for name in _WEAK_SEPARATOR.split(part)]
    if names and all(map(is_known, names)):
        return names
    if may_be_list and (len(conjuncts) > 1 or _ALTERNATIVE.search(label)):
        raise UserError(
            f"{location}: {label!r} may be one object or several. "
            f"Separate them with commas, or write {'_'.join(label.split())} if it is one object"
        )
    return [strip_quantity(conjuncts[0] if len(conjuncts) == 1 else label) or label]


def _find_known_names(labels: Iterable[str]) -> set[str]:
    """Return the built-in class names, and the `labels` that contain no separator."""
    single_names = {
        _ARTICLE.sub("", strip_punctuation(normalize_text(label)))
        for label in labels
        if not any(pattern.search(label) for pattern in (_CONJUNCTION, _ALTERNATIVE, _WEAK_SEPARATOR))
    }
    return single_names | ClassLexicon.load().classes.keys()


def _reject_space_separated_labels(path: Path, line_number_by_label: dict[str, int]) -> None:
    """Reject a label such as "dog laptop", which may be two objects if no image has several labels."""
    phrases = ClassLexicon.load().classes.keys()
    known_names = phrases | set(map(normalize_text, line_number_by_label))
    for label, line_number in line_number_by_label.items():
        known_word_count = sum(normalize_text(word) in known_names for word in label.split())
        if known_word_count >= 2 and normalize_text(label) not in phrases and " of " not in label:
            raise UserError(
                f"{path}, line {line_number}: {label!r} looks like several objects with spaces between them. "
                f"Separate them with commas, or write {'_'.join(label.split())} if it is one object"
            )


def read_labels(path: Path, image_directory: Path | None = None) -> list[ImageRecord]:
    """Return a record for each image in a label file, sorted by path.

    An image may have several rows, and a cell may list objects separated by `,`, `;` or `|`.
    `image_directory` defaults to the parent of `path`.
    """
    if path.is_dir():
        raise UserError(f"{path} is a directory; --labels takes a file, and --images or --coco a directory")
    is_json = path.suffix.lower() in JSON_SUFFIXES
    image_directory = image_directory or path.parent
    objects: dict[Path, set[str]] = defaultdict(set)
    captions: dict[Path, list[str]] = defaultdict(list)
    line_number_by_label: dict[str, int] = {}
    records = list(_read_json_records(path) if is_json else _read_csv_records(path, image_directory))
    try:
        row_labels = [
            _parse_labels(fields["objects"], f"{path}, line {line_number}") for line_number, fields in records
        ]
        image_count = len({str(fields["image"]) for _, fields in records})
    except RecursionError:
        raise UserError(f"{path} contains JSON that is nested too deeply") from None
    known_names = _find_known_names(label for labels in row_labels for label in labels)
    has_row_per_object = image_count < len(records) and all(len(labels) <= 1 for labels in row_labels)
    for (line_number, fields), labels in zip(records, row_labels):
        location = f"{path}, line {line_number}"
        file_names = set(_parse_texts(fields["image"], location))
        row_captions = _parse_texts(fields["caption"], location)
        if len(file_names) != 1:
            raise UserError(f"{location}: expected one image, found {len(file_names)}")
        image = resolve_image_path(image_directory, file_names.pop(), location)
        is_delimited = is_json or has_row_per_object or any("[" in str(cell) for cell in fields["objects"])
        # Prose joins only a list's last two items with "and".
        names = [
            name
            for index, label in enumerate(labels, 1)
            for name in _split_label(label, known_names, not is_delimited and index == len(labels), location)
        ]
        line_number_by_label |= dict.fromkeys(names, line_number)
        objects[image] |= {normalize_class_name(name, location) for name in names}
        captions[image] += [caption for caption in row_captions if caption not in captions[image]]
    if not line_number_by_label:
        raise UserError(f"{path} lists no objects")
    if not is_json and max(map(len, objects.values())) == 1:
        _reject_space_separated_labels(path, line_number_by_label)
    return [
        ImageRecord(image, frozenset(objects[image]), tuple(captions[image])) for image in sorted(objects)
    ]
