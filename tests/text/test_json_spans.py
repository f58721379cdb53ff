"""JSON with offsets: complete, cut short, inside other text, and edited."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from groundsteer.text.json_edits import Edit, apply_edits, build_instance
from groundsteer.text.json_spans import MAX_DEPTH, parse_json_documents, parse_json_value

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(max_size=6)


def build_containers(children):
    return st.lists(children, max_size=4) | st.dictionaries(st.text(max_size=4), children, max_size=4)


JSON_TEXTS = st.builds(
    json.dumps,
    build_containers(st.recursive(SCALARS, build_containers, max_leaves=10)),
    indent=st.sampled_from([None, 2]),
    ensure_ascii=st.booleans(),
)
seeded = settings(max_examples=150, derandomize=True, deadline=None)


def resolve_pointer(value, pointer):
    for part in pointer.split("/")[1:]:
        value = value[int(part) if isinstance(value, list) else part.replace("~1", "/").replace("~0", "~")]
    return value


def list_leaves(text):
    return [
        (leaf.pointer, leaf.value)
        for document in parse_json_documents(text)
        for leaf in document.get_leaves()
    ]


@seeded
@given(JSON_TEXTS)
def test_pointers_offsets_and_values_match_the_standard_parser(text):
    (document,) = parse_json_documents(text)
    assert document.is_complete and build_instance(document.root, {}) == json.loads(text)
    for leaf in document.get_leaves():
        assert resolve_pointer(json.loads(text), leaf.pointer) == leaf.value
        assert json.loads(text[leaf.start : leaf.end]) == leaf.value


@seeded
@given(JSON_TEXTS, st.floats(0, 1))
def test_a_prefix_has_exactly_the_values_that_are_complete(text, fraction):
    length = max(1, int(fraction * (len(text) - 1)))
    leaves = parse_json_value(text).get_leaves()
    document = parse_json_value(text[:length])
    # A number at the very end may have more digits.
    expected = [leaf for leaf in leaves if leaf.end + (type(leaf.value) in (int, float)) <= length]
    assert not document.is_complete
    assert [(leaf.pointer, leaf.value) for leaf in document.get_leaves()] == [
        (leaf.pointer, leaf.value) for leaf in expected
    ]


@seeded
@given(JSON_TEXTS, st.integers())
def test_edited_text_parses_to_the_edited_instance(text, seed):
    rng, root = random.Random(seed), parse_json_value(text).root
    nodes = [node for leaf in root.iterate_scalars() for node in (leaf, leaf.parent) if node is not root]
    edits = {node: rng.choice(list(Edit)) for node in nodes if rng.random() < 0.3}
    assert json.loads(apply_edits(text, root, edits)) == build_instance(root, edits)


def test_an_edit_keeps_the_formatting_of_other_values():
    text = 'Here:\n```json\n{\n  "a": [1.50, "x",  "y"],\n  "b": "\\u00e9"\n}\n```'
    (document,) = parse_json_documents(text)
    edits = {document.get_leaves()[2]: Edit.REMOVE}
    assert apply_edits(text, document.root, edits) == text.replace(',  "y"', "")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('Sure:\n```json\n{"a/b": {"~": true}}\n```\nDone.', [("/a~1b/~0", True)]),
        ('```\n["a"]\n```\nand\n```\n["b"]\n```', [("/0", "a"), ("/0", "b")]),
        (' The result is: {"n": 2}', [("/n", 2)]),
        ('{"a": 1, "b": oops, "c": {"d": 2}}', [("/a", 1)]),
        ('{"a": 1e999}', [("/a", "1e999")]),
        ("[1] Smith et al.\n[a link](url)\nA set {x}.", []),
        ('[00:05] A dog.\nCaption: [2 people]\n<answer>{"a": "cat"}</answer>', [("/a", "cat")]),
        ("A dog on a bench.", []),
    ],
)
def test_documents_are_found_in_other_text(text, expected):
    assert list_leaves(text) == expected


def test_nesting_past_the_limit_is_incomplete():
    (document,) = parse_json_documents("[1," * 5000 + "2" + "]" * 5000)
    assert not document.is_complete and len(document.get_leaves()) == MAX_DEPTH
