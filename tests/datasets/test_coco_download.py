"""`--dataset coco`, against a mirror on loopback."""

import argparse
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from calibration_artifacts.errors import UserError
from groundsteer.cli import options
from groundsteer.datasets import coco_download
from groundsteer.datasets.questions import build_pope_questions
from tests.coco_mirror import ARCHIVE_PATH, CLASS_NAMES, IMAGE_SIZE, IMAGES_PER_LICENSE, encode_jpeg

pytestmark = pytest.mark.usefixtures("coco_mirror")


def read_dataset(*flags, is_evaluation=False):
    options.add_image_options(parser := argparse.ArgumentParser())
    return options.read_images(parser.parse_args(["--dataset", "coco", *map(str, flags)]), is_evaluation)


def read_ids(*flags, is_evaluation=False):
    return [int(image.path.stem) for image in read_dataset(*flags, is_evaluation=is_evaluation)[0]]


def test_only_the_needed_images_are_downloaded_and_only_once(coco_mirror):
    images, lexicon = read_dataset("--limit", 5)
    assert sorted(coco_mirror.requests) == sorted(
        [(ARCHIVE_PATH, 0), *((f"/val2017/{image.path.name}", 0) for image in images)]
    )
    for image in images:
        name = CLASS_NAMES[int(image.path.stem) % 3]
        assert (image.objects, image.captions, image.complete) == ({name}, (f"A {name}.",), True)
    assert lexicon.find_classes("A woman with a puppy") == {"person", "dog"}
    assert read_dataset("--limit", 8)[0][:5] == images and len(coco_mirror.requests) == 1 + 8
    coco_mirror.files.clear()
    assert read_dataset("--limit", 5)[0] == images


def test_the_splits_are_fixed_disjoint_and_divided_by_license():
    calibration_ids, evaluation_ids = read_ids(), read_ids(is_evaluation=True)
    assert sorted(calibration_ids + evaluation_ids) == list(range(7 * IMAGES_PER_LICENSE))
    assert {1 + id_ % 7 for id_ in evaluation_ids} == {3}
    assert {1 + id_ % 7 for id_ in calibration_ids[: 4 * IMAGES_PER_LICENSE]} == {4, 5, 6, 7}
    # A change of order would invalidate saved work, and make results incomparable between releases.
    assert (calibration_ids[:4], evaluation_ids[:4]) == ([34, 11, 55, 31], [65, 37, 72, 51])


@pytest.mark.parametrize(("on_cpu", "expected_count"), [(True, 3), (False, 6)])
def test_the_default_count_depends_on_the_device(monkeypatch, on_cpu, expected_count):
    monkeypatch.setattr(options, "CPU_CALIBRATION_IMAGE_COUNT", 3)
    monkeypatch.setattr(options, "GPU_CALIBRATION_IMAGE_COUNT", 6)
    monkeypatch.setattr(options.cpu, "activate_if_needed", lambda: on_cpu)
    assert len(read_ids()) == expected_count


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_an_interrupted_archive_resumes_or_restarts(coco_mirror, monkeypatch, supports_ranges):
    coco_mirror.supports_ranges, coco_mirror.interrupted_paths = supports_ranges, {ARCHIVE_PATH}
    with pytest.raises(UserError, match="run the command again"):
        read_dataset("--limit", 1)
    coco_mirror.interrupted_paths = set()
    monkeypatch.setattr(coco_download, "RETRY_COUNT", 1)
    assert len(read_ids("--limit", 1)) == 1
    offsets = [offset for path, offset in coco_mirror.requests if path == ARCHIVE_PATH]
    assert offsets[1] >= 4 * coco_download.CHUNK_SIZE_BYTES
    assert offsets[2:] == ([] if supports_ranges else [0])


def test_concurrent_commands_download_the_archive_once(coco_mirror):
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: read_ids("--limit", 4), range(2))
    assert first == second and coco_mirror.requests.count((ARCHIVE_PATH, 0)) == 1


def test_an_archive_with_another_checksum_is_not_kept(coco_mirror):
    archive = coco_mirror.files[ARCHIVE_PATH]
    coco_mirror.files[ARCHIVE_PATH] = archive.replace(b"A cat", b"A dog")
    with pytest.raises(UserError, match=r"SHA256 hash .* does not match"):
        read_dataset()
    coco_mirror.files[ARCHIVE_PATH] = archive
    assert len(read_ids("--limit", 1)) == 1


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[:-300], "truncated"),
        (lambda data: b"<html>Sign in</html>", "Failed to load image"),
        (lambda data: encode_jpeg(Image.new("RGB", (8, 8))), "8x8 pixels, but the annotations say 96x64"),
        (lambda data: None, "404"),
    ],
    ids=["truncated", "web page", "other size", "missing"],
)
def test_a_bad_image_is_reported_and_not_cached(coco_mirror, corrupt, message):
    (image,), _ = read_dataset("--limit", 1)
    image.path.unlink()
    data = coco_mirror.files.pop(url_path := f"/val2017/{image.path.name}")
    if corrupt_data := corrupt(data):
        coco_mirror.files[url_path] = corrupt_data
    with pytest.raises(UserError, match=f"{url_path}.*{message}"):
        read_dataset("--limit", 1)
    assert not any(image.path.parent.iterdir())


def test_an_unreachable_host_gives_an_error_with_the_alternatives(coco_mirror):
    coco_mirror.shutdown()
    coco_mirror.server_close()
    with pytest.raises(
        UserError, match=rf"(?s)Cannot download {coco_mirror.url}.*--dataset-mirror.*--images"
    ):
        read_dataset()


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--dataset-mirror", "/data/coco"], "not an HTTP or HTTPS URL"), (["--partial"], "your own labels")],
)
def test_invalid_flags_are_rejected_before_any_download(coco_mirror, flags, message):
    with pytest.raises(UserError, match=message):
        read_dataset(*flags)
    assert not coco_mirror.requests


@pytest.fixture
def user_directory(tmp_path):
    (directory := tmp_path / "user").mkdir()
    for name in "abcdef":
        Image.new("RGB", IMAGE_SIZE).save(directory / f"{name}.png")
    (directory / "labels.csv").write_text("image,objects\na.png,forklifts\nb.png,dog\n")
    return directory


def test_unlabelled_images_are_shuffled_into_the_dataset(user_directory):
    images, _ = read_dataset("--limit", 6, "--images", user_directory)
    is_user_image = [image.path.parent == user_directory for image in images]
    assert is_user_image == [not image.labelled for image in images]
    assert (len(images), sum(is_user_image)) == (12, 6) and 0 < sum(is_user_image[:6]) < 6


def test_each_source_rules_out_only_the_classes_that_it_covers(user_directory):
    images, lexicon = read_dataset("--limit", 6, "--labels", user_directory / "labels.csv")
    (user_image,) = (image for image in images if image.path.name == "a.png")
    downloaded = next(image for image in images if image.captions)
    names = "forklift", "dog", "person"
    assert [user_image.has_class(name, lexicon) for name in names] == [True, False, None]
    assert [downloaded.has_class(name, lexicon) for name in names[:2]] == [None, False]
    subjects = {
        question.subject for question in build_pope_questions(images) if question.path == user_image.path
    }
    assert subjects == {"forklift", "dog"}
