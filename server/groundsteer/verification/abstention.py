"""Chooses the edits that remove unsupported values from a JSON document without violating its schema."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import jsonschema_rs
from pydantic import JsonValue

from groundsteer.text.json_edits import Edit, build_instance
from groundsteer.text.json_spans import JsonNode

type _Candidate = tuple[JsonNode, Edit]


def iterate_ancestors(node: JsonNode) -> Iterator[JsonNode]:
    """Yield `node` and its ancestors, other than the root."""
    while node.parent:
        yield node
        node = node.parent


def is_edited(leaf: JsonNode, edits: dict[JsonNode, Edit]) -> bool:
    return leaf in edits or any(node in edits for node in iterate_ancestors(leaf))


def _list_candidates(leaf: JsonNode) -> list[_Candidate]:
    """Return the edits that would remove `leaf`, those that lose the least first."""
    if leaf.parent is None:
        return [(leaf, Edit.SET_NULL)]
    if leaf.parent.is_array:
        return [(leaf, Edit.REMOVE), (leaf, Edit.SET_NULL)]
    items = [node for node in iterate_ancestors(leaf) if isinstance(node.key, int)]
    return [(leaf, Edit.SET_NULL), (leaf, Edit.REMOVE), *((item, Edit.REMOVE) for item in items[:1])]


def _create_error_counter(schema: JsonValue) -> Callable[[JsonValue], int] | None:
    try:
        # The schema is the client's, so its references must not be fetched.
        validator = jsonschema_rs.validator_for(schema, offline=True)  # type: ignore[arg-type]
    except (ValueError, jsonschema_rs.ReferencingError):
        return None
    return lambda instance: sum(1 for _ in validator.iter_errors(instance))


def select_edits(root: JsonNode, leaves: Sequence[JsonNode], schema: JsonValue) -> dict[JsonNode, Edit]:
    """Return the edits that remove as many of `leaves`, which are in order of priority, as `schema` allows.

    A valid document stays valid. One that is cut short, or is invalid already, gains no schema error.
    No edit is made under a schema that cannot be compiled.
    """
    edits: dict[JsonNode, Edit] = {}
    if not leaves or (count_errors := _create_error_counter(schema)) is None:
        return edits
    max_error_count = count_errors(build_instance(root, edits))

    def is_invalid(new_edits: list[_Candidate]) -> bool:
        return count_errors(build_instance(root, edits | dict(new_edits))) > max_error_count

    def apply_groups(groups: list[list[_Candidate]]) -> None:
        """Apply all of `groups` if that is valid, or else split them, down to a prefix of one group."""
        new_edits = [candidate for group in groups for candidate in group]
        if not is_invalid(new_edits):
            edits.update(new_edits)
        elif middle := len(groups) // 2:
            apply_groups(groups[:middle])
            apply_groups(groups[middle:])
        else:
            count = bisect_left(
                range(1, len(new_edits)), True, key=lambda count: is_invalid(new_edits[:count])
            )
            edits.update(new_edits[:count])

    candidates = {leaf: _list_candidates(leaf) for leaf in leaves}
    for rank in range(max(map(len, candidates.values()))):
        # Values with the same subschema are tried together, so that a long array takes few validations.
        groups = defaultdict(list)
        for leaf, options in candidates.items():
            if rank < len(options) and not is_edited(leaf, edits):
                node, edit = options[rank]
                parent_path = node.path[:-1] if edit is Edit.REMOVE and isinstance(node.key, int) else None
                keys = tuple(key for key in node.path if isinstance(key, str))
                groups[parent_path, keys, edit].append((node, edit))
        apply_groups(list(groups.values()))
    return edits
