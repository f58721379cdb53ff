"""Field labels: the reader, the extraction prompt and the comparison of values."""

import json
import random
from pathlib import Path

import jsonschema_rs
import pytest

from calibration_artifacts.errors import UserError
from groundsteer.datasets.field_labels import (
    FieldRecord,
    ValueOutcome,
    build_extraction_prompt,
    classify_value,
    read_field_labels,
)


@pytest.fixture
def label_path(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "a.jpg").touch()
    (tmp_path / "images/b.jpg").touch()
    return tmp_path / "labels.jsonl"


def test_labels_are_read_from_a_file_or_its_directory(label_path, tmp_path):
    entries = [
        {"image": "a.jpg", "fields": {"Total": 9.5, "count": 0, "date": None}},
        {"Image": " b.jpg", "Fields": {"store name ": "Café\xa0Zoë", "date": ""}, "note": "checked"},
    ]
    label_path.write_text("\r\n\r\n".join(map(json.dumps, entries)), encoding="utf-8-sig")
    expected = [
        FieldRecord(tmp_path / "a.jpg", {"Total": "9.5", "count": "0", "date": None}),
        FieldRecord(tmp_path / "images/b.jpg", {"store name": "Café Zoë", "date": None}),
    ]
    assert read_field_labels(label_path) == read_field_labels(tmp_path) == expected
    assert read_field_labels(label_path.rename(tmp_path / "images/moved.jsonl"), tmp_path) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "labels.jsonl is missing"),
        ("", "contains no labels"),
        ('{"image": "a.jpg", "total": "9"}', "line 1: `fields` must be an object"),
        ('{"fields": {"total": "9"}}', "`image` must be a file name"),
        ('{"image": "c.jpg", "fields": {"total": "9"}}', "'c.jpg' is not in"),
        ('{"image": "a.jpg", "fields": {"items": ["tea"]}}', "'items' must be a string, a number or null"),
        ('{"image": "a.jpg", "fields": {"total": NaN}}', "not NaN"),
        ('{"image": "a.jpg", "fields": {"total": 1, "total ": 2}}', "empty or duplicate key"),
        ('{"image": "a.jpg", "fields": {"x": 1}}\n{"image": "a.jpg", "fields": {"x": 2}}', "line 2: a.jpg"),
    ],
)
def test_invalid_labels_raise_a_user_error(label_path, text, message):
    if text is not None:
        label_path.write_text(text)
    with pytest.raises(UserError, match=message):
        read_field_labels(label_path)


def test_the_prompt_requires_each_key_and_allows_null():
    fields = {"store {name}": "SECRET", "date": None}
    prompts = {build_extraction_prompt(FieldRecord(Path(f"{index}.jpg"), fields)) for index in range(30)}
    assert len(prompts) == 3
    for prompt in prompts:
        assert "store {name}, date" in prompt.text and "SECRET" not in prompt.text + prompt.schema
        validator = jsonschema_rs.validator_for(prompt.grammar)
        assert validator.is_valid(fields) and not validator.is_valid({"date": None})


@pytest.mark.parametrize(
    ("expected", "correct_values", "misread_values"),
    [
        ("9.00", ["RM 9.00", "9.0", 9, 9.0, "$9", "9,00 €", "9.00."], ["900", "9,000", "-9.00", "", None]),
        ("$1,200.50", ["1200.5", "USD 1,200.50"], ["120050", "1.20050"]),
        ("007", ["007", "0 07"], ["7", 7]),
        ("06/08/2017", ["06.08.2017", "06-08-2017"], ["08/06/2017"]),
        ("Straße (KL) Sdn. Bhd.", ["STRASSE KL SDN BHD"], ["Strasse"]),
        ("A123", ["a-123"], ["123", "B123"]),
        ("किताब", ["किताब"], ["कताब"]),
    ],
)
def test_values_are_compared_after_normalization(expected, correct_values, misread_values):
    assert {classify_value(expected, value) for value in correct_values} == {ValueOutcome.CORRECT}
    assert {classify_value(expected, value) for value in misread_values} == {ValueOutcome.MISREAD}


def test_any_non_blank_value_of_an_absent_field_is_invented():
    assert {classify_value(None, value) for value in ("9.00", 0, False, ":")} == {ValueOutcome.INVENTED}
    assert {classify_value(None, value) for value in (None, " ")} == {ValueOutcome.CORRECT}


def test_comparison_is_reflexive_and_symmetric():
    rng = random.Random(0)
    for _ in range(3000):
        first, second = ("".join(rng.choices("019.,-$ rmé٣", k=rng.randint(1, 6))) for _ in range(2))
        assert classify_value(first, first.upper()) is ValueOutcome.CORRECT
        assert classify_value(first, second) is classify_value(second, first)
