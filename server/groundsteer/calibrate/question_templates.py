"""Paraphrased question templates, so that a probe learns the type of a question and not its phrasing."""

import random

# `{place}` is replaced by one of LOCATION_PHRASES, and `{picture}` by a phrase with one of IMAGE_NOUNS.
EXISTENCE_TEMPLATES = (
    "Is there {a}{place}?",
    "Is there any {name}{place}?",
    "Are there any {many}{place}?",
    "Are there {many}{place}?",
    "Is {a} visible{place}?",
    "Is {a} present{place}?",
    "Is {a} shown{place}?",
    "Does {a} appear{place}?",
    "Can {a} be seen{place}?",
    "Could there be {a}{place}?",
    "Do you see {a}{place}?",
    "Do you notice any {many}{place}?",
    "Did you find {a}{place}?",
    "Can you see {a}{place}?",
    "Can you find {a}{place}?",
    "Could you identify {a}{place}?",
    "Are you able to detect {a}{place}?",
    "Would I see {a}{place}?",
    "Would you say that there is {a}{place}?",
    "Can you tell me if there is {a}{place}?",
    "Tell me whether there is {a}{place}.",
    "Check if there is {a}{place}.",
    "I am looking for {a}. Is there one{place}?",
    "Look closely. Is there {a}{place}?",
    "Any {many}{place}?",
    "Does {picture} contain {a}?",
    "Does {picture} show {a}?",
    "Does {picture} include any {many}?",
    "Does {picture} have {a} in it?",
    "Is {a} part of {picture}?",
    "In {picture}, is there {a}?",
    "Looking at {picture}, do you see {a}?",
)
# Negatives for the yes/no rules: these are not existence questions, and have no ground truth.
OTHER_TEMPLATES = (
    "Is the {name}{place} {colour}?",
    "Is the {name}{place} large?",
    "Is the {name} moving?",
    "Is the {name} on the left side of {picture}?",
    "Is there more than one {name}{place}?",
    "Is the {name} to the right of the middle?",
    "Would you say that this is a good photo?",
    "Is the {name} in the center of {picture}?",
    "Is the {name} close to the camera?",
    "Does the {name}{place} look old?",
    "Are there exactly two {many}{place}?",
    "Is {picture} taken indoors?",
    "Is it daytime{place}?",
    "Is this a black and white photo?",
    "Is it raining{place}?",
    "Is anyone smiling{place}?",
    "Is {picture} blurry?",
    "Could this be a professional shot?",
    "Can you tell me if the {name} is {colour}?",
    "Can you describe the {name}{place}?",
    "Can you count the {many}{place}?",
    "Do you think that the {name} is clean?",
    "Do you like {picture}?",
    "Tell me whether the {name} is in focus.",
    "Could you use {picture} in an advertisement?",
    "In {picture}, is the {name} upside down?",
    "What color is the {name}?",
    "Where is the {name}{place}?",
    "What is next to the {name}?",
    "Where was this taken?",
    "What does the text{place} say?",
    "What is the weather like?",
)
IMAGE_NOUNS = ("image", "picture", "photo", "scene", "shot", "frame")
LOCATION_PHRASES = (" in {picture}",) * 5 + (" somewhere in {picture}", " in {picture} at all", " here", "")
INSTRUCTION_SUFFIXES = ("",) * 5 + (
    " Answer yes or no.",
    "\nAnswer the question using a single word or phrase.",
    " Please answer with one word.",
)


def sample_template(templates: tuple[str, ...], rng: random.Random) -> str:
    """Return a random template in which only the object's fields and `{colour}` remain to be filled."""
    image_phrase = f"{rng.choice(('the', 'this'))} {rng.choice(IMAGE_NOUNS)}"
    template = rng.choice(templates).replace("{place}", rng.choice(LOCATION_PHRASES))
    return template.replace("{picture}", image_phrase) + rng.choice(INSTRUCTION_SUFFIXES)
