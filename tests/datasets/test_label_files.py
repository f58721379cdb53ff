"""Parsing of hand-written and tool-exported label files."""

import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calibration_artifacts.errors import UserError
from groundsteer.datasets.images import ImageRecord
from groundsteer.datasets.label_files import read_labels


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'image,objects\na.jpg,"cat, hot dog"\nb.jpg,\n'),
        ("a.csv", "image,objects,\na.jpg,cat, hot dog\nb.jpg\n"),
        ("a.CSV", "\ufeffMy photos\r\n\r\nFile Name;Labels\r\na.jpg; Cat, HOT_DOG \r\n;\r\nb.jpg;\r\n"),
        ("a.tsv", "label\tnote\tphoto\ncat\tx\ta.jpg\nhot dog\t\ta.jpg\n\t\tb.jpg\n"),
        ("a.csv", "image,object 1,object 2\nb.jpg,,\nimage,object 1,object 2\na.jpg,hot dog,cat"),
        ("a.csv", ",image,objects\n0,a.jpg,\"['cat', 'hot dog']\"\n1,b.jpg,[]\n"),
        (
            "a.jsonl",
            '{"Image": "a.jpg", "objects": ["cat", "Hot dog"]}\n\n{"image": "b.jpg", "objects": []}\n',
        ),
        ("a.json", '[{"file": "a.jpg", "labels": "cat; hot dog"},\n{"file": "b.jpg", "labels": null}]'),
        ("a.json", '{\n  "a.jpg": ["cat", "hot dog"],\n  "b.jpg": []\n}'),
        ("a.json", '{"a.jpg": {"tags": "cat, hot dog"}, "b.jpg": {"tags": null}}'),
        ("a.json", '{\n "image": "a.jpg",\n "objects": [{"name": "cat"}, "hot dog"]\n}\n{"b.jpg": []}'),
        ("a.csv", 'image,label\na.jpg,"[{""x"": 3, ""polygonlabels"": [""cat"", ""hot dog""]}]"\nb.jpg,\n'),
        ("a.csv", 'image,label\na.jpg,"{""choices"": [""cat"", ""hot dog""]}"\nb.jpg,None\n'),
    ],
)
def test_label_file_variants_parse_to_the_same_records(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_labels(tmp_path / name) == [
        ImageRecord(tmp_path / "a.jpg", frozenset({"cat", "hot dog"})),
        ImageRecord(tmp_path / "b.jpg", frozenset()),
    ]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b"a.jpg,cat\n", "no header row"),
        ("a.csv", b"objects,image\ncat,dog,a.jpg\n", "line 2: more cells"),
        ("a.csv", b"image,objects\n,cat\n", "line 2: expected one image"),
        ("a.csv", b'image,objects\na.jpg,"cat\nb.jpg,dog\n', "line 3"),
        ("a.csv", "image,objects\na.jpg,café".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", b'{"image": "a.jpg"}', "no `objects`"),
        ("a.jsonl", b'{"image": "a.jpg", "objects": [3]}', "not a name"),
        ("a.jsonl", b'\n{"image": ', "line 2: not JSON"),
        ("a.csv", b"file,class\na.jpg,7\n", "line 2: '7' is not a name"),
        ("a.csv", b"file,class\na.jpg,crate and drum\n", "line 2: .* one object or several.*crate_and_drum"),
        ("a.csv", b"file,class\na.jpg,cat or dog\n", "line 2: .* one object or several"),
        ("a.csv", b"file,class\na.jpg,cat?\n", "line 2: 'cat.' is uncertain"),
        ("a.csv", b"file,class\na.jpg,**cat**\n", "markup"),
        ("a.csv", b"file,tags\na.jpg,cat sofa\n", "spaces between.*cat_sofa"),
        ("a.csv", b"file,tags\na.jpg,crate\nb.jpg,drum\nc.jpg,drum crate\n", "line 4.*spaces between"),
        ("a.csv", b'file,label\na.jpg,"[{""x"": 3}]"\n', "no name among the keys x"),
        ("a.csv", b"file,label\na.jpg,{cat\n", "neither JSON nor names"),
        ("a.jsonl", b'{"image": "a.jpg", "objects": true}', "not a name"),
        ("a.jsonl", b'{"image": 3, "objects": ["cat"]}', "must be text"),
        ("a.json", b'{\n"images": [], "annotations": [], "categories": []}', "--coco"),
    ],
)
def test_invalid_label_file_raises_user_error(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=message):
        read_labels(tmp_path / name)


@pytest.mark.parametrize(
    ("rows", "name"),
    [
        ("a.jpg,teddy bear", "teddy bear"),
        ("a.jpg,train track", "train track"),
        ("a.jpg,dog_bed", "dog bed"),
        ("a.jpg,mac_and_cheese", "mac and cheese"),
        ("a.jpg,mac and cheese\nb.jpg,cat\nb.jpg,dog", "mac and cheese"),
        ("a.jpg,['mac and cheese']", "mac and cheese"),
        ("a.jpg,St. Bernard", "st. bernard"),
        ("a.jpg,2 way radio", "2 way radio"),
        ('a.jpg,dog bed\nb.jpg,"cat, dog"', "dog bed"),
    ],
)
def test_class_name_may_contain_spaces(tmp_path, rows, name):
    (tmp_path / "a.csv").write_text(f"image,objects\n{rows}")
    assert read_labels(tmp_path / "a.csv")[0].objects == {name}


@pytest.mark.parametrize(
    "cell",
    [
        "pallet, hot dog.",
        "pallet and hot dog",
        "Pallet & Hot Dog!",
        "a pallet, and a hot dog.",
        "pallet/hot dog",
        "Pallet. Hot dog.",
        "“pallet”，“hot dog”。",
        "#pallet #hot_dog",
        "- pallet\n- hot dog",
        "pallet (2), 1 hot dog",
    ],
)
def test_prose_labels_are_normalized_to_class_names(tmp_path, cell):
    (path := tmp_path / "a.csv").write_bytes(
        f'image,labels\na.jpg,"{cell}"\nb.jpg,pallet\nc.jpg,None.'.encode()
    )
    assert [image.objects for image in read_labels(path)] == [{"pallet", "hot dog"}, {"pallet"}, set()]


def test_file_name_may_start_with_a_hash_and_comments_are_skipped(tmp_path):
    for name in ("# 2.jpg", "excluded.jpg"):
        (tmp_path / name).touch()
    rows = "# image,labels", "#1.jpg,cat", "# 2.jpg,dog", "#excluded.jpg,cow", "# old.jpg,cow", "#todo, more"
    (path := tmp_path / "a.csv").write_text("\n".join(rows))
    assert {image.path.name: image.objects for image in read_labels(path)} == {
        "#1.jpg": {"cat"},
        "# 2.jpg": {"dog"},
    }
    path.write_text("id,image,labels\n#1,a.jpg,cat")
    assert [image.path.name for image in read_labels(path)] == ["a.jpg"]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.lists(st.frozensets(st.sampled_from(["cat", "hot dog", "café", "pallet"])), min_size=1).filter(any),
    st.sampled_from(",;\t"),
)
def test_csv_json_and_json_lines_parse_to_the_same_records(tmp_path_factory, labels, separator):
    directory = tmp_path_factory.mktemp("labels")
    labels_by_image = {f"{index:03}.jpg": sorted(names) for index, names in enumerate(labels)}
    with open(directory / "a.csv", "w", encoding="utf-8", newline="") as file:
        rows = [(image, ", ".join(names)) for image, names in labels_by_image.items()]
        csv.writer(file, delimiter=separator).writerows([("image", "objects"), *rows])
    (directory / "a.json").write_text(json.dumps(labels_by_image, indent=1))
    (directory / "a.jsonl").write_text(
        "\n".join(json.dumps({"file": image, "tags": names}) for image, names in labels_by_image.items())
    )
    expected = [ImageRecord(directory / image, frozenset(names)) for image, names in labels_by_image.items()]
    assert [read_labels(directory / name) for name in ("a.csv", "a.json", "a.jsonl")] == [expected] * 3
