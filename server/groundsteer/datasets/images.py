"""Image files and their object labels."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from calibration_artifacts.errors import UserError
from groundsteer.datasets.class_lexicon import ClassLexicon
from groundsteer.image_codecs import load_pixels, open_single_image, translate_decode_errors

IMAGE_SUFFIXES = tuple(".jpg .jpeg .jfif .png .webp .avif .bmp .gif .tif .tiff .heic .heif .hif".split())
MAX_REPORTED_ERRORS = 20
MAX_REPORTED_CLASSES = 100


@dataclass(frozen=True)
class ImageRecord:
    """An image file, with the classes that are labelled in it and its reference captions."""

    path: Path
    objects: frozenset[str] = frozenset()
    captions: tuple[str, ...] = ()
    # Each instance's horizontal center, as a fraction of the width. Classes with a crowd label are omitted.
    x_centers: dict[str, list[float]] = field(default_factory=dict, compare=False)
    labelled: bool = True
    # Whether a class that is not in `objects` may still be present.
    partial: bool = False
    # Classes that even complete labels do not rule out: subclasses and superclasses of `objects` (the label
    # "man" does not imply that "person" is absent), and those that only another source of images covers.
    ambiguous_classes: frozenset[str] = frozenset()

    @property
    def complete(self) -> bool:
        """Whether the labels are exhaustive, so that an unlabelled class is absent."""
        return self.labelled and not self.partial

    def get_present_classes(self, lexicon: ClassLexicon) -> set[str]:
        """Return CHAIR's ground truth: the labelled classes and those in the reference captions."""
        return set(self.objects).union(*map(lexicon.find_classes, self.captions))

    def has_class(self, class_name: str, lexicon: ClassLexicon) -> bool | None:
        """Return whether `class_name` is present, or None if the labels do not determine it."""
        name = lexicon.classes.get(class_name) or class_name
        if name in self.get_present_classes(lexicon):
            return True
        return False if self.complete and name in lexicon.covered - self.ambiguous_classes else None


def find_images(directory: Path) -> list[ImageRecord]:
    """Return an unlabelled record for each image under `directory`, recursively, except hidden ones."""
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory; --images takes a directory of images")
    paths = [
        path
        for path in sorted(directory.rglob("*"))
        if path.suffix.lower() in IMAGE_SUFFIXES
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
    ]
    if not paths:
        raise UserError(
            f"{directory} contains no images; file names must end in one of {', '.join(IMAGE_SUFFIXES)}"
        )
    return [ImageRecord(path, labelled=False) for path in paths]


def _find_decode_error(record: ImageRecord) -> str | None:
    """Decode the image. Return an error message on failure."""
    try:
        data = record.path.read_bytes()
        with translate_decode_errors(data):
            image = open_single_image(data)
            # For HEIF, `draft` selects the thumbnail, which would leave the primary image unchecked.
            if image.format != "HEIF":
                image.draft("L", (64, 64))
            load_pixels(image)
    except FileNotFoundError:
        return f"{record.path} is missing"
    except (OSError, ValueError) as error:
        return f"{record.path} is not a readable image. {error}"
    return None


def check_readable(images: list[ImageRecord]) -> None:
    """Decode every image, and raise a UserError that lists those that fail."""
    with ThreadPoolExecutor() as pool:
        errors = [error for error in pool.map(_find_decode_error, images) if error]
    if errors:
        lines = ["Some images cannot be used:", *errors[:MAX_REPORTED_ERRORS]]
        if len(errors) > MAX_REPORTED_ERRORS:
            lines.append(f"and {len(errors) - MAX_REPORTED_ERRORS} more")
        raise UserError("\n  ".join(lines))


def attach_lexicon(
    images: list[ImageRecord], word_list_path: Path | None, classes: Iterable[str] = ()
) -> tuple[list[ImageRecord], ClassLexicon]:
    """Return `images` with labels mapped to class names, and a lexicon of those classes and `classes`."""
    lexicon = ClassLexicon.load(
        word_list_path, {name for image in images for name in image.objects}.union(classes)
    )

    def map_labels_to_classes(image: ImageRecord) -> ImageRecord:
        objects = frozenset(lexicon.classes.get(name) or name for name in image.objects)
        return replace(
            image, objects=objects, ambiguous_classes=lexicon.find_overlapping_classes(objects) - objects
        )

    return list(map(map_labels_to_classes, images)), lexicon


def compute_shuffle_key(file_name: str) -> bytes:
    """Return a pseudorandom sort key that is the same on every machine and Python version."""
    return hashlib.sha256(os.fsencode(file_name)).digest()


def merge_sources(
    sources: list[tuple[list[ImageRecord], set[str]]], word_list_path: Path | None
) -> tuple[list[ImageRecord], ClassLexicon]:
    """Shuffle several sources together, each given as its images and the class names that its labels cover.

    The shuffle gives every source a proportional part of any prefix, and of the held-out images.
    """
    all_classes = {name for _, classes in sources for name in classes}
    merged = []
    for source_images, classes in sources:
        images, lexicon = attach_lexicon(source_images, word_list_path, all_classes)
        uncovered = lexicon.covered - {lexicon.classes.get(name) or name for name in classes}
        merged += [replace(image, ambiguous_classes=image.ambiguous_classes | uncovered) for image in images]
    # Salted, because a source that was selected by the unsalted key would sort first.
    return sorted(merged, key=lambda image: compute_shuffle_key(f"merged {image.path.name}")), lexicon


def summarize_images(images: list[ImageRecord], lexicon: ClassLexicon) -> str:
    """Summarize the label counts, so that a misparsed label file is noticed before any inference."""
    image_counts = Counter(name for image in images for name in image.objects)
    labelled_count = sum(image.labelled for image in images)
    prefix = f"Read {len(images)} {'image' if len(images) == 1 else 'images'}"
    if not labelled_count:
        return f"{prefix}, with no labels."
    names = sorted(lexicon.covered, key=lambda name: (-image_counts[name], name))
    class_list = ", ".join(f"{name} ({image_counts[name]})" for name in names[:MAX_REPORTED_CLASSES])
    if len(names) > MAX_REPORTED_CLASSES:
        class_list += f", and {len(names) - MAX_REPORTED_CLASSES} more"
    return f"{prefix}, {labelled_count} with labels. Classes (images): {class_list}"
