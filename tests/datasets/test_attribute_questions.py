from pathlib import Path

from groundsteer.datasets.attribute_questions import build_attributes
from groundsteer.datasets.class_lexicon import ClassLexicon
from groundsteer.datasets.images import ImageRecord

LEXICON = ClassLexicon.load()


def test_exactly_one_option_is_in_the_captions():
    captions = ("A man in a red shirt is cooking in a kitchen.", "Someone eating from a white bowl.")
    for index in range(20):
        image = ImageRecord(Path(f"{index}.jpg"), captions=captions)
        activity, scene, setting, colour = build_attributes(image, LEXICON)
        assert (scene.expected, setting.expected, colour.key, colour.expected) == (
            "kitchen",
            "indoor",
            "shirt_color",
            "red",
        )
        for _, options, expected in (activity, scene, colour):
            assert [option for option in options if option in " ".join(captions)] == [expected]
    assert build_attributes(ImageRecord(Path("0.jpg")), LEXICON) == []
