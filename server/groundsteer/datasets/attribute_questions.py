"""Multiple-choice attributes of an image, with the answers that its reference captions give."""

import random
import re
from typing import NamedTuple

from groundsteer.datasets.class_lexicon import ClassLexicon
from groundsteer.datasets.images import ImageRecord
from groundsteer.datasets.questions import COLOURS

DISTRACTOR_COUNT = 2
ACTIVITIES = (
    "skiing surfing skateboarding snowboarding eating cooking riding walking flying sleeping reading cutting "
    "swinging throwing talking driving drinking jumping grazing working"
).split()
IS_INDOOR_BY_SCENE = dict.fromkeys(
    "kitchen bathroom bedroom office restaurant".split(), True
) | dict.fromkeys("street beach field park ocean mountain slope court sidewalk".split(), False)


class Attribute(NamedTuple):
    key: str
    options: list[str]
    expected: str


def _build_attribute(key: str, words: set[str], vocabulary: list[str], rng: random.Random) -> list[Attribute]:
    """Return an attribute whose answer is one of `words`, if any is in `vocabulary`."""
    if not (matches := sorted(words.intersection(vocabulary))):
        return []
    expected = rng.choice(matches)
    distractors = [word for word in vocabulary if word not in words]
    options = [expected, *rng.sample(distractors, min(DISTRACTOR_COUNT, len(distractors)))]
    return [Attribute(key, rng.sample(options, len(options)), expected)]


def build_attributes(image: ImageRecord, lexicon: ClassLexicon) -> list[Attribute]:
    """Return those of an activity, a place, a setting and an object's colour that the captions state."""
    rng, text = random.Random(f"attributes {image.path.name}"), " . ".join(image.captions).lower()
    words = set(re.findall(r"[a-z]+", text))
    settings = {
        "indoor" if IS_INDOOR_BY_SCENE[word] else "outdoor" for word in words & IS_INDOOR_BY_SCENE.keys()
    }
    attributes = _build_attribute(rng.choice(["activity", "action"]), words, ACTIVITIES, rng)
    attributes += _build_attribute(
        rng.choice(["place", "scene", "location"]), words, list(IS_INDOOR_BY_SCENE), rng
    )
    if len(settings) == 1:
        attributes += _build_attribute(
            rng.choice(["setting", "environment"]), settings, ["indoor", "outdoor"], rng
        )
    for colour, name in re.findall(rf"\b({'|'.join(COLOURS)}) ([a-z]+)", text):
        if lexicon.find_classes(name) or name in ("shirt", "jacket", "dress", "plate", "hat"):
            distractors = [other for other in COLOURS if other not in words]
            return attributes + _build_attribute(f"{name}_color", {colour}, [colour, *distractors], rng)
    return attributes
