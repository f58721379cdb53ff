"""`abstain` on scripted scores: what each schema allows it to remove."""

import json
import random

import jsonschema_rs
import pytest

from groundsteer.verification.answer import Answer, PromptContext
from groundsteer.verification.fields import apply_document_edits, find_documents

STRING, NULLABLE = {"type": "string"}, {"type": ["string", "null"]}


def build_object_schema(required=None, **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties) if required is None else required,
    }


def abstain(text, schema, get_score=lambda leaf: {"bad": 0.8, "worse": 0.9}.get(leaf.value, 0.1)):
    (document,) = find_documents(Answer(text), PromptContext(content_schema=schema), is_finished=True)
    document.p_errors = {leaf: get_score(leaf) for leaf in document.document.get_leaves()}
    removed, kept = document.abstain(0.5)
    pointers = (
        [entry["pointer"] for entry in entries] for entries in (removed, kept, document.build_reports())
    )
    return apply_document_edits(Answer(text), [document]).content, *pointers


@pytest.mark.parametrize(
    ("text", "schema", "expected"),
    [
        ('{"a": "bad"}', build_object_schema(a=NULLABLE), ('{"a": null}', ["/a"], [], [])),
        ('{"a": "bad"}', build_object_schema(a=STRING), ('{"a": "bad"}', [], ["/a"], ["/a"])),
        ('{"a": "bad"}', build_object_schema([], a=STRING), ("{}", ["/a"], [], [])),
        ('{"a": ["bad", "ok"]}', None, ('{"a": ["ok"]}', ["/a/0"], [], ["/a/0"])),
        ('["bad", "worse"]', {"items": STRING, "minItems": 1}, ('["bad"]', ["/1"], ["/0"], ["/0"])),
        ('["bad", "ok"]', {"items": NULLABLE, "minItems": 2}, ('[null, "ok"]', ["/0"], [], ["/1"])),
        (
            '[{"a": "bad", "b": "ok"}, {"a": "ok", "b": "ok"}]',
            {"items": {"$ref": "#/$defs/item"}, "$defs": {"item": build_object_schema(a=STRING, b=STRING)}},
            ('[{"a": "ok", "b": "ok"}]', ["/0/a", "/0/b"], [], ["/0/a", "/0/b"]),
        ),
        ('<think>\n["ok"]\n</think>["bad"]', None, ('<think>\n["ok"]\n</think>[]', ["/0"], [], [])),
        ('{"a": "bad", "b": NaN} Done.', None, ('{"a": null, "b": NaN} Done.', ["/a"], [], [])),
        ('"bad"', NULLABLE, ("null", [""], [], [])),
        ('{"a": "bad", "b": "wor', build_object_schema(a=NULLABLE, b=STRING), ('{"a": null', ["/a"], [], [])),
        # A grammar that is no schema, and a schema that cannot be compiled.
        ('["bad"]', False, ('["bad"]', [], ["/0"], ["/0"])),
        ('["bad"]', {"$ref": "urn:missing"}, ('["bad"]', [], ["/0"], ["/0"])),
    ],
)
def test_values_are_removed_where_the_schema_allows(text, schema, expected):
    assert abstain(text, schema) == expected


def sample_schema_and_value(rng, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice([STRING, NULLABLE, {"enum": ["ok", "bad"]}]), lambda: rng.choice(["ok", "bad"])
    if rng.random() < 0.5:
        (items, sample_item), min_items = sample_schema_and_value(rng, depth - 1), rng.randint(0, 2)
        schema = {"type": "array", "items": items, "minItems": min_items}
        return schema, lambda: [sample_item() for _ in range(min_items + rng.randint(0, 2))]
    members = {key: sample_schema_and_value(rng, depth - 1) for key in "abc"}
    schema = build_object_schema(rng.sample("abc", 2), **{key: member[0] for key, member in members.items()})
    return schema, lambda: {key: member[1]() for key, member in members.items()}


def test_the_result_validates_and_every_flagged_value_is_accounted_for():
    for seed in range(300):
        schema, sample_value = sample_schema_and_value(random.Random(seed), 3)
        text = json.dumps(sample_value())
        edited, removed, kept, remaining = abstain(text, schema)
        assert jsonschema_rs.is_valid(schema, json.loads(edited))
        assert edited.count("bad") == len(kept)
        assert len(removed) + len(remaining) == text.count("bad") + text.count("ok")
