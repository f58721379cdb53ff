"""Sets JSON values to null or removes them, and keeps the rest of the text exactly as it was."""

from collections.abc import Mapping
from enum import Enum, auto

from pydantic import JsonValue

from groundsteer.text.json_spans import JsonNode, is_cut_short


class Edit(Enum):
    SET_NULL = auto()
    REMOVE = auto()


type Edits = Mapping[JsonNode, Edit]


def build_instance(node: JsonNode, edits: Edits) -> JsonValue:
    """Return the value of `node` after `edits`."""
    if node in edits:
        return None
    if node.children is None:
        return node.value
    children = [child for child in node.children if edits.get(child) is not Edit.REMOVE]
    if node.is_array:
        return [build_instance(child, edits) for child in children]
    return {str(child.key): build_instance(child, edits) for child in children}


def _render_node(text: str, node: JsonNode, edits: Edits) -> str:
    if node in edits:
        return "null"
    if not node.children:
        return text[node.start : node.end]
    children = node.children
    parts = [text[node.start : children[0].member_start]]
    separator = ""
    for child, following in zip(children, [*children[1:], None]):
        if edits.get(child) is not Edit.REMOVE:
            parts += separator, text[child.member_start : child.start], _render_node(text, child, edits)
            separator = text[child.end : following.member_start] if following else ""
    suffix = text[children[-1].end : node.end]
    return "".join(parts) + suffix if len(parts) > 1 else text[node.start] + suffix.strip()


def apply_edits(text: str, root: JsonNode, edits: Edits) -> str:
    """Return `text` with `edits` applied to the tree `root`.

    JSON that is cut short loses the text after its last complete value, which could not be scored.
    """
    if not edits:
        return text
    return (
        text[: root.start]
        + _render_node(text, root, edits)
        + ("" if is_cut_short(text, root) else text[root.end :])
    )
