"""Dataset directories in COCO format."""

import json

import pytest

from calibration_artifacts.errors import UserError
from groundsteer.datasets.coco import read_categories, read_coco


def write_coco_dataset(directory, unused_category="Hot_dog", **annotation_fields):
    instances = {
        "images": [{"id": 7, "file_name": "a.jpg", "width": 100}],
        "categories": [{"id": 1, "name": "Cat"}, {"id": 2, "name": unused_category}],
        "annotations": [{"image_id": 7, "category_id": 1, "bbox": [10, 0, 20, 5]} | annotation_fields],
    }
    (directory / "instances.json").write_text(json.dumps(instances), encoding="utf-8-sig")
    (directory / "captions.json").write_text('{"annotations": [{"image_id": "7", "caption": "A cat. "}]}')
    return directory


@pytest.mark.parametrize(
    "annotation_fields", [{}, {"image_id": "7", "bbox": ["10", "0", "20", "5"], "iscrowd": "0"}]
)
def test_numbers_may_be_strings(tmp_path, annotation_fields):
    (image,) = read_coco(write_coco_dataset(tmp_path, **annotation_fields))
    assert (image.objects, image.captions, image.x_centers) == ({"cat"}, ("A cat.",), {"cat": [0.2]})


@pytest.mark.parametrize(
    "annotation_fields", [{"image_id": 8}, {"category_id": None}, {"bbox": [float("nan")] * 4}]
)
def test_invalid_annotation_is_reported_by_index(tmp_path, annotation_fields):
    with pytest.raises(UserError, match=r"annotations\.0"):
        read_coco(write_coco_dataset(tmp_path, **annotation_fields))


def test_categories_include_those_without_annotations(tmp_path):
    assert read_categories(write_coco_dataset(tmp_path)) == {"cat", "hot dog"}


def test_numeric_category_name_is_rejected(tmp_path):
    with pytest.raises(UserError, match="category 2: '17' is not a name"):
        read_coco(write_coco_dataset(tmp_path, unused_category=17))


def test_missing_instances_file_reports_the_expected_layout(tmp_path):
    with pytest.raises(UserError, match="--coco takes the directory"):
        read_coco(tmp_path)
