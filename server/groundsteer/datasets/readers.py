"""Readers for user-supplied text, JSON Lines and CSV files.

A CSV file may use any of `DELIMITERS`, and may contain title lines, empty rows and repeated headers.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pydantic import JsonValue

from calibration_artifacts.errors import UserError

if TYPE_CHECKING:
    from _csv import Reader

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
DELIMITERS = ",;\t|"
# The delimiter of a single-column table, whose cells may contain unquoted commas. It does not occur in text.
NO_DELIMITER = "\x1f"
_NON_WHITESPACE = re.compile(r"\S")


class CsvRow(NamedTuple):
    line_number: int
    # The field name of each column, or "" for an unrecognized column. `cells` may be longer or shorter.
    fields: list[str]
    cells: list[str]

    @property
    def has_comment_prefix(self) -> bool:
        return self.cells[0].startswith(("#", "```"))

    @property
    def has_extra_cells(self) -> bool:
        return any(map(str.strip, self.cells[len(self.fields) :]))


class CsvHeader(NamedTuple):
    line_number: int
    delimiter: str
    cells: list[str]


def read_text(path: Path) -> str:
    """Read a UTF-8 file, without its byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def resolve_image_path(image_directory: Path, file_name: str, location: str) -> Path:
    """Join a `file_name` from a user's file, which may have Windows separators, to `image_directory`."""
    if "\0" in file_name:
        raise UserError(f"{location}: the image path {file_name!r} contains a NUL character")
    return image_directory / file_name.replace("\\", "/")


def read_json_objects(path: Path) -> Iterator[tuple[int, dict[str, JsonValue]]]:
    """Yield `(line_number, object)` for concatenated JSON objects or arrays of objects.

    The items of an array are numbered consecutively from the array's first line.
    """
    text, decoder, end, line_number = read_text(path), json.JSONDecoder(), 0, 1
    while match := _NON_WHITESPACE.search(text, end):
        start = match.start()
        line_number += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {line_number}: not JSON ({error})") from None
        for entry_line_number, entry in enumerate(value if isinstance(value, list) else [value], line_number):
            if not isinstance(entry, dict):
                raise UserError(f"{path}, line {entry_line_number}: expected a JSON object")
            yield entry_line_number, entry
        line_number += text.count("\n", start, end)


def read_json_lines(path: Path) -> Iterator[tuple[int, dict[str, JsonValue]]]:
    """Like `read_json_objects`, with each object's keys stripped and in lower case."""
    for line_number, entry in read_json_objects(path):
        yield line_number, {key.strip().lower(): value for key, value in entry.items()}


def _create_csv_reader(text: str, delimiter: str) -> "Reader":
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)


def find_csv_header(text: str, is_header: Callable[[list[str]], bool]) -> CsvHeader | None:
    """Return the first row that satisfies `is_header`, trying each delimiter in turn."""
    for delimiter in DELIMITERS:
        reader = _create_csv_reader(text, delimiter)
        with suppress(csv.Error):
            if cells := next(filter(is_header, reader), None):
                return CsvHeader(reader.line_num, delimiter if len(cells) > 1 else NO_DELIMITER, cells)
    return None


def parse_csv_rows(
    path: Path, text: str, header: CsvHeader, get_field: Callable[[str], str]
) -> Iterator[CsvRow]:
    """Yield the rows of `text` below `header`, except empty rows and repeats of the header.

    `get_field` maps a header cell to its field name. `path` is used only in error messages.
    """
    column_count = max(index for index, cell in enumerate(header.cells, 1) if cell.strip())
    fields = list(map(get_field, header.cells[:column_count]))
    reader = _create_csv_reader("\n".join(text.split("\n")[header.line_number :]), header.delimiter)
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and list(map(get_field, cells[:column_count])) != fields:
                yield CsvRow(header.line_number + reader.line_num, fields, cells)
    except csv.Error as error:
        raise UserError(f"{path}, line {header.line_number + reader.line_num}: {error}") from None


def read_csv_rows(
    path: Path, get_field: Callable[[str], str], required_fields: tuple[str, str]
) -> Iterator[CsvRow]:
    """Return the rows below the first row that has a column for each of `required_fields`."""
    text = read_text(path)
    header = find_csv_header(text, lambda cells: set(required_fields) <= set(map(get_field, cells)))
    if header is None:
        raise UserError(
            f"{path} has no header row with the columns `{required_fields[0]}` and `{required_fields[1]}`"
        )
    return parse_csv_rows(path, text, header, get_field)
