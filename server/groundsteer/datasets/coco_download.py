"""Downloads COCO val2017's annotations and selected images into a cache, and verifies them."""

import logging
import os
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pooch
from filelock import FileLock
from tqdm import tqdm

from calibration_artifacts.errors import UserError
from groundsteer.datasets.coco import CocoImageEntry
from groundsteer.image_codecs import load_pixels, open_single_image, translate_decode_errors

# This host has no valid certificate for HTTPS.
COCO_URL = "http://images.cocodataset.org"
ARCHIVE_NAME = "annotations_trainval2017.zip"
ARCHIVE_SHA256 = "113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268"
ARCHIVE_SIZE_BYTES = 252_907_541
# The keys are the file names that `read_coco` expects.
ARCHIVE_MEMBERS = {
    "instances.json": "annotations/instances_val2017.json",
    "captions.json": "annotations/captions_val2017.json",
}
RETRY_COUNT = 3
DOWNLOAD_THREAD_COUNT = 8
CHUNK_SIZE_BYTES = 1 << 16


class CocoDownloader:
    """Fills `directory` in the layout of `read_coco`, from COCO's host or a mirror with the same paths."""

    def __init__(self, mirror_url: str | None = None) -> None:
        self.base_url = (mirror_url or COCO_URL).rstrip("/")
        if not self.base_url.lower().startswith(("http://", "https://")):
            raise UserError(f"--dataset-mirror {mirror_url!r} is not an HTTP or HTTPS URL")
        cache_directory = os.environ.get("GROUNDSTEER_CACHE_DIR") or pooch.os_cache("groundsteer")
        self.directory = Path(cache_directory, "coco-val2017").expanduser()
        # Otherwise it logs a line for each image.
        pooch.get_logger().setLevel(logging.WARNING)

    @contextmanager
    def _translate_errors(self, url: str) -> Iterator[None]:
        try:
            yield
        # The errors of `requests` are OSErrors, and a failed verification is a ValueError.
        except (OSError, ValueError) as error:
            raise UserError(
                f"Cannot download {url} to {self.directory}: {error}\n"
                "Check the network connection and run the command again, which resumes the download. For "
                "another host, pass --dataset-mirror URL. Without a network, copy that directory from "
                "another machine, or pass local images with --coco, --labels or --images."
            ) from None

    def _download_archive(self, url: str, output_path: str, _: pooch.Pooch) -> None:
        """A downloader for pooch, which by itself would restart an interrupted file."""
        partial_path = self.directory / f"{ARCHIVE_NAME}.partial"
        with partial_path.open("ab") as file:
            if (offset := file.tell()) < ARCHIVE_SIZE_BYTES:
                remaining_bytes = ARCHIVE_SIZE_BYTES - offset
                with tqdm(
                    desc="COCO annotations", total=remaining_bytes, unit="B", unit_scale=True
                ) as progress:
                    # A server that ignores the range fails the checksum, and the retry starts at offset 0.
                    headers = {"Range": f"bytes={offset}-"} if offset else {}
                    pooch.HTTPDownloader(progress, CHUNK_SIZE_BYTES, headers=headers)(url, file, None)
        partial_path.replace(output_path)

    def download_annotations(self) -> None:
        """Unless they are cached, extract val2017's annotations from the archive, which is then deleted."""

        def is_cached() -> bool:
            return all((self.directory / name).exists() for name in ARCHIVE_MEMBERS)

        # Before the lock, so that a complete cache may be read-only.
        if is_cached():
            return
        self.directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self.directory / ".lock"):
            if is_cached():
                return
            fetcher = pooch.Pooch(
                self.directory,
                f"{self.base_url}/annotations/",
                {ARCHIVE_NAME: f"sha256:{ARCHIVE_SHA256}"},
                retry_if_failed=RETRY_COUNT,
            )
            with self._translate_errors(fetcher.get_url(ARCHIVE_NAME)):
                archive_path = Path(fetcher.fetch(ARCHIVE_NAME, downloader=self._download_archive))
            with zipfile.ZipFile(archive_path) as archive:
                for name, member in ARCHIVE_MEMBERS.items():
                    (partial_path := self.directory / f"{name}.partial").write_bytes(archive.read(member))
                    partial_path.replace(self.directory / name)
            archive_path.unlink()

    def _download_image(self, entry: CocoImageEntry) -> None:
        def download_and_verify(url: str, output_path: str, _: pooch.Pooch) -> None:
            pooch.HTTPDownloader(chunk_size=CHUNK_SIZE_BYTES)(url, output_path, None)
            _verify_image(Path(output_path).read_bytes(), entry)

        fetcher = pooch.Pooch(
            self.directory / "images",
            f"{self.base_url}/val2017/",
            {entry.file_name: None},
            retry_if_failed=RETRY_COUNT,
        )
        with self._translate_errors(fetcher.get_url(entry.file_name)):
            fetcher.fetch(entry.file_name, downloader=download_and_verify)

    def download_images(self, entries: list[CocoImageEntry]) -> None:
        """Download those of `entries` that are not cached. Only verified files enter the cache."""
        (image_directory := self.directory / "images").mkdir(exist_ok=True)
        missing = [entry for entry in entries if not (image_directory / entry.file_name).exists()]
        with ThreadPoolExecutor(DOWNLOAD_THREAD_COUNT) as pool:
            results = pool.map(self._download_image, missing)
            list(tqdm(results, "COCO images", len(missing), unit="image", disable=not missing))


def _verify_image(data: bytes, entry: CocoImageEntry) -> None:
    """Raise ValueError unless `data` decodes to the annotated size. COCO has no checksums of its images."""
    with translate_decode_errors(data):
        load_pixels(image := open_single_image(data))
    # In either order, because an EXIF orientation swaps the two.
    if sorted(image.size) != sorted((entry.width, entry.height)):
        raise ValueError(
            f"the image is {image.width}x{image.height} pixels, but the annotations say "
            f"{entry.width}x{entry.height}"
        )
