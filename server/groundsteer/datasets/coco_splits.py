"""The fixed split of COCO val2017 between calibration and evaluation."""

from enum import Enum, auto

from groundsteer.datasets import coco
from groundsteer.datasets.coco_download import CocoDownloader
from groundsteer.datasets.images import ImageRecord, compute_shuffle_key

# COCO's id of CC BY-NC-ND, the licence of 1,414 of the 5,000 images. The shipped profiles were fitted on
# images with other licences, so a split by licence holds the evaluation images out from them too.
EVALUATION_LICENSE_ID = 3
NONCOMMERCIAL_LICENSE_IDS = frozenset({1, 2, 3})


class DatasetSplit(Enum):
    CALIBRATION = auto()
    EVALUATION = auto()


def select_entries(
    entries: list[coco.CocoImageEntry], split: DatasetSplit, count: int
) -> list[coco.CocoImageEntry]:
    """Return the first `count` images of `split`, in a fixed order with noncommercial licences last."""
    is_evaluation = split is DatasetSplit.EVALUATION
    return sorted(
        (entry for entry in entries if (entry.license == EVALUATION_LICENSE_ID) == is_evaluation),
        key=lambda entry: (entry.license in NONCOMMERCIAL_LICENSE_IDS, compute_shuffle_key(entry.file_name)),
    )[:count]


def load_split(split: DatasetSplit, count: int, mirror_url: str | None) -> tuple[list[ImageRecord], set[str]]:
    """Return the first `count` images of `split` and COCO's class names, downloading what is not cached."""
    downloader = CocoDownloader(mirror_url)
    downloader.download_annotations()
    entries = select_entries(coco.read_image_entries(downloader.directory), split, count)
    downloader.download_images(entries)
    record_by_name = {record.path.name: record for record in coco.read_coco(downloader.directory)}
    return [record_by_name[entry.file_name] for entry in entries], coco.read_categories(downloader.directory)
