"""Reads a dataset directory in COCO format."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from calibration_artifacts.errors import UserError
from groundsteer.datasets.class_lexicon import normalize_class_name
from groundsteer.datasets.images import ImageRecord


class _CocoModel(BaseModel):
    # Labelling tools write ids as numbers or as strings.
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False, str_strip_whitespace=True)


class _CocoImage(_CocoModel):
    id: str
    file_name: str
    width: float | None = None


class CocoImageEntry(_CocoModel):
    """An image as COCO's own annotations list it. Other datasets may omit these fields."""

    file_name: str
    width: int
    height: int
    license: int


class _CocoImagesFile(_CocoModel):
    images: list[CocoImageEntry]


class _CocoCategory(_CocoModel):
    id: str
    name: Annotated[str, Field(min_length=1)]


class _CocoInstance(_CocoModel):
    image_id: str
    category_id: str
    bbox: list[float] | None = None
    iscrowd: bool | None = None


class _CocoCategoriesFile(_CocoModel):
    categories: list[_CocoCategory]


class _CocoInstancesFile(_CocoCategoriesFile):
    images: Annotated[list[_CocoImage], Field(min_length=1)]
    annotations: list[_CocoInstance]


class _CocoCaption(_CocoModel):
    image_id: str
    caption: str


class _CocoCaptionsFile(_CocoModel):
    annotations: list[_CocoCaption]


def _read_annotation_file[Model: _CocoModel](path: Path, model_type: type[Model]) -> Model:
    if not path.is_file():
        raise UserError(
            f"{path} is missing; --coco takes the directory that contains instances.json and images/"
        )
    try:
        return model_type.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        first_error = error.errors()[0]
        reason = f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}"
    except (ValueError, RecursionError) as error:
        reason = f"not JSON ({error})"
    raise UserError(f"{path} is not in COCO's format: {reason}")


def _get_category_names(instances: _CocoCategoriesFile, path: Path) -> dict[str, str]:
    return {
        category.id: normalize_class_name(category.name, f"{path}, category {category.id}")
        for category in instances.categories
    }


def read_categories(directory: Path) -> set[str]:
    """Return the class names in `instances.json`, including those with no annotation."""
    path = directory / "instances.json"
    return set(_get_category_names(_read_annotation_file(path, _CocoCategoriesFile), path).values())


def read_image_entries(directory: Path) -> list[CocoImageEntry]:
    """Return the images that `instances.json` lists, with their sizes and licences."""
    return _read_annotation_file(directory / "instances.json", _CocoImagesFile).images


def read_coco(directory: Path) -> list[ImageRecord]:
    """Return records sorted by path, from `images/`, `instances.json` and an optional `captions.json`."""
    instances = _read_annotation_file(path := directory / "instances.json", _CocoInstancesFile)
    category_names = _get_category_names(instances, path)
    images = {image.id: image for image in instances.images}
    # By image id and class name. None is a crowd annotation or an instance without a bounding box.
    x_centers: dict[str, dict[str, list[float | None]]] = defaultdict(lambda: defaultdict(list))
    for index, annotation in enumerate(instances.annotations):
        if annotation.image_id not in images or annotation.category_id not in category_names:
            raise UserError(f"{path}: annotations.{index} has an image_id or category_id that is not listed")
        width, box = images[annotation.image_id].width, annotation.bbox or []
        x_center = (
            (box[0] + box[2] / 2) / width if len(box) == 4 and width and not annotation.iscrowd else None
        )
        x_centers[annotation.image_id][category_names[annotation.category_id]].append(x_center)
    captions = defaultdict(list)
    if (path := directory / "captions.json").exists():
        for entry in _read_annotation_file(path, _CocoCaptionsFile).annotations:
            captions[entry.image_id].append(entry.caption)
    if any("\0" in image.file_name for image in images.values()):
        raise UserError(f"{directory / 'instances.json'}: a file_name contains a NUL character")
    records = [
        ImageRecord(
            directory / "images" / image.file_name,
            frozenset(x_centers[image_id]),
            tuple(captions[image_id]),
            {
                name: [center for center in centers if center is not None]
                for name, centers in x_centers[image_id].items()
                if None not in centers
            },
        )
        for image_id, image in images.items()
    ]
    return sorted(records, key=lambda image: image.path)
