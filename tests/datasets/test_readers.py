"""Malformed files raise UserError, which the command line prints without a traceback."""

import pytest

from calibration_artifacts.errors import UserError
from groundsteer.datasets.coco import read_coco
from groundsteer.datasets.contrast_pairs import read_pairs
from groundsteer.datasets.label_files import read_labels
from groundsteer.datasets.prompt_files import read_prompts


@pytest.mark.parametrize(
    ("read_file", "file_name", "content", "message"),
    [
        (read_prompts, "p.json", "[" * 10**6, "line 1: not JSON"),
        (read_prompts, "p.csv", f'"{"a" * 200_000}"', "line 1: field larger"),
        (read_prompts, "p.csv", f"prompt,max_tokens\nHi,{'9' * 5000}", "line 2: `max_tokens`"),
        (read_labels, "a.json", f'{{"a.jpg": {"[" * 2000}{"]" * 2000}}}', "nested too deeply|not JSON"),
        (read_labels, "a.csv", "image,objects\na\0.jpg,cat", "line 2: .* NUL"),
        (read_pairs, "p.csv", "positive,negative,image\na,b,c\0.jpg", "line 2: .* NUL"),
        (lambda path: read_coco(path.parent), "instances.json", "[" * 10**6, "not JSON"),
    ],
    ids=[
        "deep JSON",
        "long cell",
        "long number",
        "deep labels",
        "NUL in labels",
        "NUL in pairs",
        "deep COCO",
    ],
)
def test_malformed_file_raises_user_error(tmp_path, read_file, file_name, content, message):
    (path := tmp_path / file_name).write_text(content)
    with pytest.raises(UserError, match=message):
        read_file(path)
