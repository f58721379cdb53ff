"""Limits the contents of a JSON body, because vLLM parses and validates it on the event loop."""

import json
from collections import Counter
from contextlib import suppress
from typing import cast

from pydantic import JsonValue, TypeAdapter, ValidationError
from vllm import envs
from vllm.renderers.chat_utils import ChatCompletionMessageParam

from groundsteer.steering.plan import SettingsError

MAX_VALUES = 131_072
MAX_TOKEN_IDS = 1_048_576
# pydantic validates an invalid message, part or tool against every member of a union, and reports each.
MAX_ENTRIES = 8192
MAX_TOOLS = 1024
MAX_DIGITS = 500
MAX_KEY_LENGTH = 1024
MAX_TEXT_LENGTH = 16 << 20
DEFAULT_TEXT_LIMIT = 256 << 10
TEXT_LIMITS = {
    **dict.fromkeys(("messages", "input", "prompt", "suffix", "system", "instructions"), MAX_TEXT_LENGTH),
    **dict.fromkeys(("documents", "prediction"), MAX_TEXT_LENGTH),
    **dict.fromkeys(("tools", "response_format", "structured_outputs", "text", "output_config"), 2 << 20),
    **dict.fromkeys(("stop", "stop_sequences", "bad_words"), 16 << 10),
}
TOKEN_FIELDS = frozenset({"prompt", "tokens", "token_ids"})
MEDIA_KEYS = frozenset({"url", "image_url", "video_url", "audio_url", "data", "file_data", "kwargs_data"})
MEDIA_FIELDS = frozenset({"messages", "input", "prompt_embeds", "content_parts", "features"})
# These contain free-form JSON, which is not validated entry by entry.
FREE_FORM_KEYS = frozenset({"parameters", "input_schema", "schema", "json", "choice", "input", "arguments"})
CHAT_ROUTES = ("/v1/chat/completions", "/tokenize", "/invocations", "/v1/steering/verify")
# Up to this many entries, vLLM reports every validation error quickly.
MAX_UNCHECKED_ENTRIES = 256
_INTEGER_ADAPTER = TypeAdapter(int)
_MESSAGE_ADAPTER = TypeAdapter[ChatCompletionMessageParam](ChatCompletionMessageParam)


def _check_limit(count: int, limit: int, unit: str, field: str = "body") -> None:
    if count > limit:
        raise SettingsError(field[:60], f"over the limit of {limit:,} {unit}; send less in one request")


class JsonCounter:
    """Counts a JSON text's values as its chunks arrive, without parsing it."""

    def __init__(self) -> None:
        self.num_objects = self.num_commas = self.num_escapes = self.num_digits = 0
        self._in_string, self._pending_backslash = False, b""

    def add_chunk(self, chunk: bytes) -> None:
        """Count the next chunk. Raise SettingsError once a count is over its limit."""
        chunk = self._pending_backslash + chunk
        if b"\\" in chunk:
            self.num_escapes += chunk.count(b"\\")
            chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
            self._pending_backslash = b"\\" if chunk.endswith(b"\\") else b""
        segments = chunk.split(b'"')
        unquoted = b"".join(segments[self._in_string :: 2])
        self.num_objects += (
            (len(segments) - self._in_string) // 2 + unquoted.count(b"[") + unquoted.count(b"{")
        )
        self._in_string ^= len(segments) % 2 == 0
        self.num_commas += unquoted.count(b",")
        self.num_digits += len(unquoted) - len(unquoted.translate(None, b"0123456789"))
        _check_limit(self.num_objects, MAX_VALUES, "strings, lists and objects")
        _check_limit(self.num_commas, MAX_VALUES + MAX_TOKEN_IDS, "values")
        _check_limit(self.num_digits, MAX_TEXT_LENGTH, "digits")
        _check_limit(self.num_escapes, MAX_TEXT_LENGTH // 2, "backslashes")

    def add_text(self, text: str) -> None:
        """Count another JSON text, even if the previous one ended inside a string."""
        self._in_string, self._pending_backslash = False, b""
        for start in range(0, len(text), 1 << 16):
            self.add_chunk(text[start : start + (1 << 16)].encode(errors="replace"))


def _parse_integer(digits: str) -> int:
    # Parsing and formatting an integer take time quadratic in its number of digits.
    _check_limit(len(digits), MAX_DIGITS, "digits in a number")
    return int(digits)


def parse_body(body: bytearray) -> JsonValue:
    """Return the body as FastAPI will parse it, or None if it is not valid JSON."""
    if not json.detect_encoding(body).startswith("utf-8"):
        raise SettingsError("body", "send JSON in UTF-8")
    try:
        return json.loads(body, parse_int=_parse_integer)
    except RecursionError:
        raise SettingsError("body", "nested too deeply") from None
    except (json.JSONDecodeError, UnicodeDecodeError):
        return None


def serialize_body(body: dict[str, JsonValue]) -> bytes:
    """The inverse of `parse_body`, which accepts lone surrogates."""
    try:
        return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode(errors="surrogatepass")
    except RecursionError:
        raise SettingsError("body", "nested too deeply") from None


def _are_token_ids(values: list[JsonValue]) -> bool:
    return set(map(type, values)) == {int} and min(cast(list[int], values)) >= 0


def _check_field(
    field: str, content: JsonValue, counts: Counter[str], arguments_counter: JsonCounter
) -> None:
    text_length, pending = 0, [(field, content, False)]
    while pending:
        key, value, is_free_form = pending.pop()
        if isinstance(value, str):
            is_media = field in MEDIA_FIELDS and (key in MEDIA_KEYS or key.endswith("_embeds"))
            if not (is_media and value.isascii()):
                text_length += len(value)
                _check_limit(text_length, TEXT_LIMITS.get(field, DEFAULT_TEXT_LIMIT), "characters", field)
            if key == "arguments":
                # A tool call's arguments are JSON in a string, which vLLM parses too.
                arguments_counter.add_text(value)
        elif isinstance(value, list) and key in TOKEN_FIELDS and _are_token_ids(value):
            counts["tokens"] += len(value)
            _check_limit(counts["tokens"], MAX_TOKEN_IDS, "token IDs", field)
        elif isinstance(value, list | dict):
            counts["values"] += len(value)
            _check_limit(counts["values"], MAX_VALUES, "values", field)
            if isinstance(value, dict):
                _check_limit(len(value), MAX_ENTRIES, "keys in an object", field)
                _check_limit(max(map(len, value), default=0), MAX_KEY_LENGTH, "characters in a key", field)
                text_length += sum(map(len, value))
                pending += [
                    (key if key.endswith("_embeds") else name, child, is_free_form or name in FREE_FORM_KEYS)
                    for name, child in value.items()
                ]
                continue
            if not is_free_form:
                counts["entries"] += len(value)
                counts["tools"] += len(value) if key == "tools" else 0
                _check_limit(counts["tools"], MAX_TOOLS, "tools", field)
                _check_limit(counts["entries"], MAX_ENTRIES, "messages, parts and other list entries", field)
            pending += [(key, child, is_free_form) for child in value]
    counts["text"] += text_length
    _check_limit(text_length, TEXT_LIMITS.get(field, DEFAULT_TEXT_LIMIT), "characters", field)
    _check_limit(counts["text"], MAX_TEXT_LENGTH, "characters in all", field)


def _check_messages(messages: JsonValue, path: str) -> None:
    """Stop at the first invalid message, where vLLM would report fifteen errors for each."""
    for index, message in enumerate(messages if isinstance(messages, list) else ()):
        if isinstance(message, list) and message and path == "messages":
            _check_messages(message, f"{path}.{index}")
            continue
        try:
            _MESSAGE_ADAPTER.validate_python(message)
        except ValidationError:
            reason = "not a valid message; send it alone to see why"
            raise SettingsError(f"{path}.{index}", reason) from None


def _count_prompts(body: dict[str, JsonValue]) -> int:
    for field in ("prompt", "prompt_embeds", "messages", "items"):
        if isinstance(value := body.get(field), list) and value and isinstance(value[0], str | list):
            return len(value)
    return 1


def check_body_limits(route: str, body: dict[str, JsonValue], max_queued_sequences: int | None) -> None:
    """Raise SettingsError if `body` is over a limit, or needs more sequences than the queue can hold."""
    _check_limit(len(body), MAX_ENTRIES, "keys in an object")
    counts, arguments_counter = Counter[str](), JsonCounter()
    for field, content in body.items():
        _check_limit(len(field), MAX_KEY_LENGTH, "characters in a key")
        _check_field(field, content, counts, arguments_counter)
    if counts["entries"] > MAX_UNCHECKED_ENTRIES and route.startswith(CHAT_ROUTES):
        _check_messages(body.get("messages"), "messages")
    # vLLM checks its queue first, and would tell the client to retry a request that can never fit.
    n = 1
    with suppress(ValidationError):
        n = _INTEGER_ADAPTER.validate_python(body.get("n"))
    if n > envs.VLLM_MAX_N_SEQUENCES:
        raise SettingsError("n", f"must be at most {envs.VLLM_MAX_N_SEQUENCES}")
    if max_queued_sequences is not None:
        _check_limit(n * _count_prompts(body), max_queued_sequences, "choices (prompts times `n`)", "n")
