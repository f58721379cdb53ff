"""Reads the requests of a batch, one at a time."""

import base64
import codecs
import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jsonschema_rs
import msgspec
from pydantic import JsonValue

from calibration_artifacts.errors import UserError
from groundsteer.api.resolver import STEERED_ROUTES, VERIFY_ROUTE
from groundsteer.datasets.readers import read_text

CHAT_ROUTE = "/v1/chat/completions"
BATCH_ROUTES = STEERED_ROUTES | {VERIFY_ROUTE}


class BatchRow(NamedTuple):
    """A request, or an input line that is not one and has an `error_message`."""

    location: str
    # Bytes that differ if the request differs.
    identity: bytes
    custom_id: str | None
    url: str = CHAT_ROUTE
    # Deferred, so that counting the rows reads no image.
    read_body: Callable[[], bytes] = bytes
    error_message: str | None = None


class _LineId(msgspec.Struct):
    custom_id: str


class _RequestLine(_LineId):
    method: str
    url: str
    # Unparsed, because the server applies its limits before it parses a body.
    body: msgspec.Raw
    steering: object = None


class _StreamOption(msgspec.Struct):
    stream: object = None


def _check_request(request: _RequestLine) -> None:
    """Raise ValueError for what the server would not reject, but a batch cannot run."""
    if request.method != "POST":
        raise ValueError(f"`method` is {request.method[:80]!r}; use 'POST'")
    if request.url not in BATCH_ROUTES:
        raise ValueError(f"`url` is {request.url[:80]!r}; use one of {', '.join(sorted(BATCH_ROUTES))}")
    if request.steering is not None:
        raise ValueError("`steering` goes inside `body`")
    if memoryview(request.body)[:1] != b"{":
        raise ValueError("`body` must be a JSON object")
    if msgspec.json.decode(request.body, type=_StreamOption).stream:
        raise ValueError("a batch cannot stream; remove `stream` from `body`")


def _parse_line(line: bytes, location: str) -> BatchRow:
    custom_id = None
    try:
        line.decode()
        custom_id = msgspec.json.decode(line, type=_LineId).custom_id
        request = msgspec.json.decode(line, type=_RequestLine)
        _check_request(request)
    except UnicodeDecodeError:
        return BatchRow(location, line, custom_id, error_message="not UTF-8 text; save the file as UTF-8")
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        return BatchRow(location, line, custom_id, error_message=str(error))
    return BatchRow(location, line, custom_id, request.url, partial(bytes, request.body))


def read_request_rows(path: Path) -> Iterator[BatchRow]:
    """Yield a row for each line, other than a blank one, of a file in OpenAI's batch format."""
    if not path.is_file():
        raise UserError(f"--input-file {path} is not a file")
    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            if line := line.removeprefix(codecs.BOM_UTF8).strip():
                yield _parse_line(line, f"line {line_number}")


def read_response_format(path: Path) -> dict[str, JsonValue]:
    """Return the `response_format` that constrains a reply to the JSON Schema in `path`."""
    text = read_text(path)
    try:
        schema = json.loads(text)
        if not isinstance(schema, dict):
            raise ValueError("expected a JSON object")
        jsonschema_rs.meta.validate(schema)
    except ValueError as error:
        raise UserError(f"--schema {path} is not a JSON Schema: {str(error).splitlines()[0]}") from None
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def _build_image_body(path: Path, prompt: str, fields: Mapping[str, JsonValue]) -> bytes:
    # The server detects the format from the data.
    url = f"data:image/{path.suffix[1:].lower()};base64,{base64.b64encode(path.read_bytes()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": prompt}]
    return json.dumps({"messages": [{"role": "user", "content": content}], **fields}).encode()


def build_image_rows(
    directory: Path, sizes_by_name: Mapping[str, int], prompt: str, fields: Mapping[str, JsonValue]
) -> Iterator[BatchRow]:
    """Yield a chat request with `fields` for each file. Names are relative to `directory`."""
    for name, size in sizes_by_name.items():
        path = directory / name
        identity = json.dumps([name, size, prompt, fields]).encode()
        yield BatchRow(name, identity, name, read_body=partial(_build_image_body, path, prompt, fields))
