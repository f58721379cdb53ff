"""Parses the JSON in a completion into a tree with character offsets, including JSON that is cut short."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal

import ijson
import regex

type Scalar = str | int | float | bool | None

# Deeper JSON is treated as cut short there.
MAX_DEPTH = 64
# Matches once for each of ijson's events, which carry no offsets.
_LEXEME = re.compile(r'"(?:[^"\\]|\\.)*+"|[{}\[\]]|[^\s,:{}\[\]"]+', re.S)
# An object may start anywhere. An array starts a line, or follows a code fence or a colon.
_DOCUMENT_START = regex.compile(r"""(?:^|\G|```\w*|:)[ \t]*+(?=\{\s*+["}]|\[)|(?=\{\s*+")""", regex.M)
# "[1] Smith" and "[a link](url)" are prose.
_DOCUMENT_END = re.compile(r"[ \t]*(?:\r?\n|```|[.,]?\s*\Z)")
_CLOSING_BRACKET = re.compile(r"[}\]]")
# Unlike "[00:05]" or "[2 people]".
_JSON_START = re.compile(r"""\{|\[\s*(?:["{\[]|\Z|(?:-?[\d.]+|true|false|null)\s*(?:,|\Z))""")


@dataclass(eq=False)
class JsonNode:
    """A JSON value at `text[start:end]`. A container that is cut short ends with its last complete member."""

    start: int
    end: int
    value: Scalar = None
    # None for a scalar.
    children: "list[JsonNode] | None" = None
    is_array: bool = False
    is_closed: bool = True
    parent: "JsonNode | None" = field(default=None, repr=False)
    # The key or index in `parent`.
    key: str | int = ""
    # The offset of the key, or `start` if there is none.
    member_start: int = 0

    @property
    def path(self) -> tuple[str | int, ...]:
        return (*self.parent.path, self.key) if self.parent else ()

    @property
    def pointer(self) -> str:
        """The RFC 6901 pointer."""
        return "".join(f"/{str(key).replace('~', '~0').replace('/', '~1')}" for key in self.path)

    def iterate_scalars(self) -> Iterator["JsonNode"]:
        if self.children is None:
            yield self
        for child in self.children or ():
            yield from child.iterate_scalars()


@dataclass(frozen=True)
class JsonDocument:
    root: JsonNode

    @property
    def is_complete(self) -> bool:
        return self.root.is_closed

    def get_leaves(self) -> list[JsonNode]:
        """Return the complete scalars other than null, in the order of the text."""
        return [node for node in self.root.iterate_scalars() if node.value is not None]


def _iterate_events(
    text: str, start: int, end_of_input: bytes
) -> Iterator[tuple[str, object, re.Match[str]]]:
    """Yield each event of the value at `start` with its lexeme, until a syntax error or the end of `text`."""
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events)
    pending_lexemes: list[re.Match[str]] = []
    position = start
    # Errors: invalid syntax, a lone surrogate in `text`, and an integer with too many digits to convert.
    with suppress(ijson.JSONError, ValueError, ArithmeticError):
        try:
            for lexeme in _LEXEME.finditer(text, start):
                # A number at the end of the text may be cut short, so no space terminates it.
                terminator = end_of_input if lexeme.end() == len(text) else b" "
                parser.send(text[position : lexeme.end()].encode() + terminator)
                position = lexeme.end()
                pending_lexemes.append(lexeme)
                for (event, value), match in zip(events, pending_lexemes):
                    yield event, value, match
                del pending_lexemes[: len(events)], events[:]
        finally:
            with suppress(ijson.JSONError):
                parser.close()


def _convert_scalar(value: object, literal: str) -> Scalar:
    if isinstance(value, Decimal):
        # A response cannot encode infinity.
        return number if math.isfinite(number := float(value)) else literal
    assert value is None or isinstance(value, str | int)
    return value


def parse_json_value(text: str, start: int = 0, is_finished: bool = False) -> JsonDocument | None:
    """Parse the value at `start`. `is_finished` means that a number at the end of `text` is complete."""
    root: JsonNode | None = None
    open_containers: list[JsonNode] = []
    key, key_start = "", 0
    for event, value, lexeme in _iterate_events(text, start, b" " * is_finished):
        if event == "map_key":
            key, key_start = str(value), lexeme.start()
            continue
        if event in ("end_map", "end_array"):
            node = open_containers.pop()
            node.end, node.is_closed = lexeme.end(), True
        else:
            node = JsonNode(*lexeme.span(), member_start=lexeme.start())
            if parent := open_containers[-1] if open_containers else None:
                assert parent.children is not None
                node.parent, node.key = parent, len(parent.children)
                if not parent.is_array:
                    node.key, node.member_start = key, key_start
                parent.children.append(node)
            if event in ("start_map", "start_array"):
                node.children, node.is_array, node.is_closed = [], event == "start_array", False
                open_containers.append(node)
            else:
                node.value = _convert_scalar(value, lexeme[0])
            root = root or node
        if not 0 < len(open_containers) <= MAX_DEPTH:
            break
    for container in reversed(open_containers):
        container.end = container.children[-1].end if container.children else container.end
    return JsonDocument(root) if root else None


def is_cut_short(text: str, root: JsonNode) -> bool:
    """Return whether `text` ends inside `root`. Any other unclosed `root` has a syntax error."""
    return not root.is_closed and not _CLOSING_BRACKET.search(text, root.end)


def parse_json_documents(text: str, start: int = 0) -> list[JsonDocument]:
    """Return the objects and arrays in `text[start:]`: bare, in code fences or between paragraphs."""
    documents: list[JsonDocument] = []
    position = start
    while match := _DOCUMENT_START.search(text, position):
        document = parse_json_value(text, match.end())
        assert document
        root, position = document.root, document.root.end
        if not root.is_closed and _JSON_START.match(text, root.start):
            # The members after a syntax error are not documents of their own.
            return [*documents, document]
        if root.is_closed and (not root.is_array or _DOCUMENT_END.match(text, root.end)):
            documents.append(document)
    return documents
