"""Images read through the command line's options, and what their labels imply."""

import argparse

import pytest
from PIL import Image

from calibration_artifacts.errors import UserError
from groundsteer.cli import options
from groundsteer.datasets.images import ImageRecord, check_readable


def read_images(*arguments):
    parser = argparse.ArgumentParser()
    options.add_image_options(parser)
    parser.add_argument("--pope")
    return options.read_images(parser.parse_args(map(str, arguments)))


@pytest.fixture
def image_directory(tmp_path):
    for name in ("a.jpg", "b.JPG", "deep/er/c.Png", ".hidden.jpg", ".cache/d.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(tmp_path / name)
    (tmp_path / "labels.csv").write_text("image,objects,caption\na.jpg,Men,\nb.JPG,desk;person,A man.\n")
    return tmp_path


def test_image_directory_is_read_without_labels(image_directory, capsys):
    images, lexicon = read_images("--images", image_directory)
    assert [image.path.name for image in images] == ["a.jpg", "b.JPG", "c.Png"]
    assert not any(image.labelled for image in images)
    assert (lexicon.find_classes("A man and a dog"), images[0].has_class("dog", lexicon)) == (set(), None)
    assert capsys.readouterr().out == "Read 3 images, with no labels.\n"


def test_pope_image_directory_is_not_read_as_a_dataset(image_directory):
    assert read_images("--pope", "questions.json", "--images", image_directory)[0] == []


@pytest.mark.parametrize(("name", "message"), [("", "contains no images"), ("missing", "not a directory")])
def test_missing_or_empty_image_directory_is_rejected(tmp_path, name, message):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UserError, match=message):
        read_images("--images", tmp_path / name)


def test_complete_labels_imply_absence_only_for_covered_classes(image_directory, capsys):
    (first, second), lexicon = read_images("--labels", image_directory / "labels.csv")
    class_names = ("man", "men", "desk", "person", "dog", "dining table")
    assert [first.has_class(name, lexicon) for name in class_names] == [True, True, False, None, None, None]
    assert second.get_present_classes(lexicon) == {"desk", "person", "man"}
    assert "Classes (images): desk (1), man (1), person (1)" in capsys.readouterr().out


def test_partial_labels_imply_no_absence_and_include_unlisted_images(image_directory):
    images, lexicon = read_images(
        "--labels", image_directory / "labels.csv", "--images", image_directory, "--partial"
    )
    assert [(image.labelled, image.has_class("desk", lexicon)) for image in images] == [
        (True, None),
        (True, True),
        (False, None),
    ]


def test_limit_keeps_the_classes_of_the_whole_file(image_directory):
    (image,), lexicon = read_images("--labels", image_directory / "labels.csv", "--limit", 1)
    assert image.has_class("desk", lexicon) is False
    with pytest.raises(UserError, match="do not cover dog"):
        options.resolve_class_names(["Desks", "dog"], lexicon)


def test_missing_and_unreadable_images_are_reported(tmp_path):
    (tmp_path / "bad.jpg").write_text("no")
    with pytest.raises(UserError, match=r"(?s)missing\.jpg is missing.*bad\.jpg is not a readable"):
        check_readable([ImageRecord(tmp_path / name, frozenset()) for name in ("missing.jpg", "bad.jpg")])
