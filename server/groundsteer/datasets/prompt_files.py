"""Reads the file given to --prompts: one prompt a line, CSV, JSON Lines or a JSON array."""

import csv
import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path

from calibration_artifacts.errors import UserError
from groundsteer.datasets.class_lexicon import normalize_text
from groundsteer.datasets.readers import (
    JSON_SUFFIXES,
    CsvHeader,
    find_csv_header,
    parse_csv_rows,
    read_json_lines,
    read_text,
)
from groundsteer.prompt import DEFAULT_MAX_TOKENS, Prompt, PromptKind

FIELDS = ("prompt", "system", "max_tokens")
TABLE_SUFFIXES = (".csv", ".tsv")
_COLUMN_PATTERNS = {
    "prompt": r"(user ?)?(prompt|question|instruction)s?( ?text)?|text",
    "system": r"system( ?(prompt|message))?",
    "max_tokens": r"max[ .-]*(new ?)?tokens",
    "ignored": r"id|index|no\.?|number|#|name|notes?|comments?|unnamed: \d+",
}
_REQUEST_COLUMNS = (*FIELDS, "max length", "image", "photo", "file", "filename", "temperature", "top p")
# A line number, and the value of each field.
type PromptRecord = tuple[int, Mapping[str, object]]


def _get_field(column_name: str) -> str:
    name = normalize_text(column_name).removesuffix(":")
    return next((field for field, pattern in _COLUMN_PATTERNS.items() if re.fullmatch(pattern, name)), "")


def _clean_text(text: str) -> str:
    """Replace no-break spaces, which are common in pasted text and tokenize differently from spaces."""
    return text.replace("\xa0", " ").strip()


def _parse_prompt(entry: Mapping[str, object], location: str) -> Prompt:
    text, system, max_tokens = entry.get("prompt"), entry.get("system"), entry.get("max_tokens")
    if unknown_keys := entry.keys() - FIELDS:
        raise UserError(
            f"{location}: unknown key {min(unknown_keys)!r}; use `prompt`, `system` and `max_tokens`"
        )
    if not (isinstance(text, str) and text.strip() and isinstance(system, str | None)):
        raise UserError(f"{location}: `prompt` must be text, as must `system` if it is given")
    digits = str(DEFAULT_MAX_TOKENS if max_tokens in (None, "") else max_tokens).strip().removesuffix(".0")
    # The length is checked first because `int` raises ValueError for thousands of digits.
    if not digits.isdecimal() or len(digits) > 100 or int(digits) < 1:
        raise UserError(f"{location}: `max_tokens` must be a whole number above 0, not {max_tokens!r}")
    return Prompt(
        PromptKind.CUSTOM, _clean_text(text), _clean_text(system or "") or None, max_tokens=int(digits)
    )


def _find_prompt_header(text: str, is_table: bool) -> CsvHeader | None:
    """Prefer a header of several columns, since a title line such as "Prompts" looks like one column."""

    def has_several_columns(cells: list[str]) -> bool:
        names = [cell.strip() for cell in cells if cell.strip()]
        fields = set(map(_get_field, names))
        # "Question, what is this?" is a prompt.
        has_unknown_column = (
            is_table and "" in fields and all(re.fullmatch(r"\w+( \w+)?", name) for name in names)
        )
        return "prompt" in fields and (len(fields - {""}) > 1 or has_unknown_column)

    def has_one_column(cells: list[str]) -> bool:
        return is_table and [_get_field(cell) for cell in cells if cell.strip()] == ["prompt"]

    return find_csv_header(text, has_several_columns) or find_csv_header(text, has_one_column)


def _read_table(path: Path, text: str, header: CsvHeader) -> Iterator[PromptRecord]:
    fields = list(map(_get_field, header.cells))
    for name, field in zip(header.cells, fields):
        # An unknown column is ignored, unless it resembles a request parameter that would be dropped.
        is_unsupported = not field and get_close_matches(normalize_text(name), _REQUEST_COLUMNS, cutoff=0.75)
        if is_unsupported or (field in FIELDS and fields.count(field) > 1):
            raise UserError(
                f"{path}, line {header.line_number}: {'duplicate' if field else 'unknown'} column "
                f"{name.strip()!r}; use `prompt`, `system` and `max_tokens`"
            )
    for row in parse_csv_rows(path, text, header, _get_field):
        if row.cells[0].startswith("```") and not any(row.cells[1:]):
            continue
        if row.has_extra_cells:
            raise UserError(f"{path}, line {row.line_number}: more cells than columns; quote the prompt")
        yield (
            row.line_number,
            {field: cell.strip() for field, cell in zip(row.fields, row.cells) if field in FIELDS},
        )


def _parse_headerless_row(line: str, location: str) -> str:
    """Return the prompt in a CSV row that has no header. An unquoted row is one prompt, commas included."""
    message = f"{location}: several columns but no header row; add one, such as `prompt,max_tokens`"
    if re.search(r"\t\S|[,;|]\d+$|^\d+[,;|]\D", line):
        raise UserError(message)
    quoted = re.match(r'"(?:[^"]|"")*+"(?=([,;|\t])|$)', line)
    if not quoted:
        if line.startswith('"') and line.count('"') % 2:
            raise UserError(
                f"{location}: the quote is not closed; add the header row `prompt` if a prompt spans lines"
            )
        return line.rstrip(",;|")
    try:
        prompt, *other_cells = next(csv.reader([line], delimiter=quoted[1] or ","))
    except csv.Error as error:
        raise UserError(f"{location}: {error}") from None
    if any(map(str.strip, other_cells)):
        raise UserError(message)
    return prompt


def _read_lines(path: Path, text: str, is_table: bool) -> Iterator[PromptRecord]:
    lines = [
        (line_number, line.strip()) for line_number, line in enumerate(text.split("\n"), 1) if line.strip()
    ]
    has_header = bool(lines) and re.fullmatch(r"(prompts?|questions):?", lines[0][1], re.I) is not None
    for line_number, line in lines[has_header:]:
        prompt = _parse_headerless_row(line, f"{path}, line {line_number}") if is_table else line
        if prompt.strip() and not re.fullmatch(r"```\w*", prompt):
            yield line_number, {"prompt": prompt}


def read_prompts(path: Path) -> list[Prompt]:
    """Return the distinct prompts in `path`. Raise UserError, naming the line, if the file is ambiguous."""
    text, suffix = read_text(path), path.suffix.lower()
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8")
    records: Iterator[PromptRecord]
    if suffix in JSON_SUFFIXES or "".join(text.split()).startswith(('{"', '[{"')):
        records = read_json_lines(path)
    elif header := _find_prompt_header(text, suffix in TABLE_SUFFIXES):
        records = _read_table(path, text, header)
    else:
        records = _read_lines(path, text, suffix in TABLE_SUFFIXES)
    prompts = [_parse_prompt(entry, f"{path}, line {line_number}") for line_number, entry in records]
    if not prompts:
        raise UserError(f"{path} contains no prompts; write one on each line")
    return list(dict.fromkeys(prompts))
