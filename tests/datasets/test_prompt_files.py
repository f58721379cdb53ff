"""Parsing of hand-written and spreadsheet-exported prompt files."""

import pytest

from calibration_artifacts.errors import UserError
from groundsteer.datasets.prompt_files import read_prompts
from groundsteer.prompt import Prompt, PromptKind


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "\ufeffName\xa0it, briefly.\r\n\r\n  [Shop] Title: \r\nName it, briefly."),
        ("p.txt", '{"prompt": "Name it, briefly."}\n{"Prompt": "[Shop] Title:", "system": null}'),
        ("p.json", '[{"prompt": "Name it, briefly.", "max_tokens": "128"},\n {"prompt": "[Shop] Title:"}]'),
        ("p.txt", "Prompts:\n```text\nName it, briefly.\n[Shop] Title:\n```"),
        ("p.csv", "Name it, briefly.\n[Shop] Title:"),
        ("p.csv", '"Name it, briefly.",\n,\n[Shop] Title:,'),
        ("p.csv", 'prompt\nName it, briefly.\n\n"[Shop] Title:"'),
        ("p.csv", 'Shop list,\nQuestion,\n"Name it, briefly.",\n[Shop] Title:,'),
        ("p.csv", 'Prompts\n,prompt,reviewer\n0,"Name it, briefly.",Al\n1,[Shop] Title:,'),
    ],
)
def test_prompts_are_read_from_lines_csv_or_json(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content.encode())
    assert read_prompts(path) == [
        Prompt(PromptKind.CUSTOM, "Name it, briefly."),
        Prompt(PromptKind.CUSTOM, "[Shop] Title:"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "contains no prompts"),
        ('{"text": "Hi"}', "line 1: unknown key 'text'"),
        ('{"prompt": 3}', "`prompt` must be text"),
        ('{"prompt": "Hi", "max_tokens": 0}', "whole number above 0"),
    ],
)
def test_invalid_json_prompt_file_raises_user_error(tmp_path, content, message):
    (path := tmp_path / "p.jsonl").write_text(content)
    with pytest.raises(UserError, match=message):
        read_prompts(path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", 'prompt,max_tokens,system\n"Name it, briefly.",64,\n#1 item?,,Be terse.\n'),
        ("p.txt", 'prompt,max_tokens,system\n"Name it, briefly.",64\n#1 item?,,Be terse.\n'),
        (
            "p.CSV",
            "Prompts\r\n\r\nPROMPT;Max Tokens;System\r\nName it, briefly.;64\r\n;;\r\n#1 item?;;Be terse.",
        ),
        ("p.tsv", "id\tsystem\tquestion\tmax_tokens\n1\t\tName it, briefly.\t64.0\n2\tBe terse.\t#1 item?\t"),
    ],
)
def test_header_row_defines_the_columns_and_is_not_a_prompt(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content.encode())
    assert read_prompts(path) == [
        Prompt(PromptKind.CUSTOM, "Name it, briefly.", max_tokens=64),
        Prompt(PromptKind.CUSTOM, "#1 item?", "Be terse."),
    ]


@pytest.mark.parametrize("name", ["p.txt", "p.csv"])
def test_prompts_that_resemble_csv_are_read_verbatim(tmp_path, name):
    lines = ["Question, what is this?", '"Dog" or "cat"?', "# Rate it from 1 to 10"]
    (path := tmp_path / name).write_text("\n".join(lines))
    assert [prompt.text for prompt in read_prompts(path)] == lines


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt,max_tokens\n", "contains no prompts"),
        ('"Name it, briefly.",64', "line 1: several columns but no header row"),
        ("Name it;64", "line 1: several columns but no header row"),
        ('"Name it,\nbriefly."', "line 1: the quote is not closed"),
        ("prompt,max_tokens\nName it, briefly.,64", "line 2: more cells than columns"),
        ("prompt,max_tokens\nName it, briefly.", "line 2: `max_tokens` must be .* not 'briefly.'"),
        ("prompt,max_tokns\nHi,64", "line 1: unknown column 'max_tokns'"),
        ("image,prompt\na.jpg,Hi", "line 1: unknown column 'image'"),
        ("prompt,question,system\nHi,Ho,", "line 1: duplicate column 'prompt'"),
        ("H\0i\0", "not UTF-8"),
    ],
)
def test_ambiguous_csv_file_raises_user_error(tmp_path, content, message):
    (path := tmp_path / "p.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        read_prompts(path)
