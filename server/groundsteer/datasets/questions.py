"""Generates questions with known answers: POPE existence questions, counting, color and reading."""

import random
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from groundsteer.datasets.class_lexicon import ClassLexicon
from groundsteer.datasets.images import ImageRecord
from groundsteer.prompt import Prompt, PromptKind
from groundsteer.text.inflection import add_article, pluralize
from groundsteer.text.yes_no import parse_yes_no

CAPTION_PROMPT = "Describe this image in detail."
POPE_PROMPT = "Is there {a} in the image?"
# POPE asks "Is there a skis". Its exact text keeps scores comparable with published ones.
_POPE_ARTICLE_EXCEPTIONS = ("skis", "scissors", "broccoli")
POPE_SPLITS = ("random", "popular", "adversarial")
SKILLS = ("counting", "colour", "reading", "other yes/no")
NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
COLOURS = ("red", "green", "blue", "yellow", "black", "white", "brown", "pink", "purple")
CARD_WORDS = (
    "OPEN CLOSED EXIT SALE RIVER NORTH GARDEN MARKET HOTEL BRIDGE COFFEE TICKET WINTER SILVER MUSEUM PARKING "
    "DANGER BAKERY OFFICE STATION HORSE TABLE PIZZA CLOCK TRAIN APPLE"
).split()


@dataclass(frozen=True)
class Question:
    """A question about the image at `path`."""

    path: Path
    text: str
    # The expected answer, or "" if the labels do not determine it.
    answer: str
    # The group under which accuracy is reported, such as a POPE split or one of `SKILLS`.
    task: str
    # The class name that the question is about.
    subject: str = ""
    system: str | None = None
    # The preceding conversation, as (user message, assistant message) pairs.
    turns: tuple[tuple[str, str], ...] = ()
    # Whether `task` names a form from question_forms.toml.
    is_form: bool = False
    # Regular expressions for yes and no, if the question is not in English.
    answer_patterns: tuple[str, str] | None = None

    def build_prompt(self, max_tokens: int, kind: PromptKind = PromptKind.CAPTION) -> Prompt:
        """Return the question as a prompt, with its system message and preceding turns."""
        return Prompt(kind, self.text, self.system, self.turns, max_tokens=max_tokens)

    def parse_answer(self, completion: str) -> bool | None:
        """Return the yes or no that `completion` gives, or None if it gives neither."""
        for pattern, answer in zip(self.answer_patterns or (), (True, False)):
            if re.match(rf"\W*({pattern})(?![a-z])", completion, re.I):
                return answer
        return parse_yes_no(completion) if self.is_form else parse_pope_answer(completion)

    def is_correct(self, completion: str) -> bool:
        """Return whether `completion` gives `answer`. For counting, only its first number is compared."""
        tokens = re.findall(r"[a-z]+|\d+", completion.lower())
        if self.answer in ("yes", "no"):
            return self.parse_answer(completion) == (self.answer == "yes")
        if self.task == "counting":
            counts = [
                int(word) if word.isdigit() else NUMBER_WORDS.index(word)
                for word in tokens
                if word.isdigit() or word in NUMBER_WORDS
            ]
            return counts[:1] == [int(self.answer)]
        return self.answer.lower() in tokens


def parse_pope_answer(completion: str) -> bool | None:
    """Apply POPE's rule: yes, unless the first sentence has "no" or "not". Return None for no words."""
    first_sentence = completion.strip().split(".")[0]
    return not re.search(r"\b(no|not)\b", first_sentence, re.I) if re.search(r"\w", completion) else None


def fill_template_fields(template: str, class_name: str) -> str:
    """Substitute `class_name` into `template`: `{a}` is "a dog", `{name}` "dog" and `{many}` "dogs"."""
    is_pope_exception = template == POPE_PROMPT and class_name in _POPE_ARTICLE_EXCEPTIONS
    indefinite = f"a {class_name}" if is_pope_exception else add_article(class_name)
    return (
        template.replace("{a}", indefinite)
        .replace("{name}", class_name)
        .replace("{many}", pluralize(class_name))
    )


def build_existence_question(image: ImageRecord, class_name: str, template: str, task: str) -> Question:
    """Ask whether `class_name` is in `image`. The answer is "" if the labels do not determine it."""
    if class_name in image.objects:
        answer = "yes"
    elif image.complete and class_name not in image.ambiguous_classes:
        answer = "no"
    else:
        answer = ""
    return Question(image.path, fill_template_fields(template, class_name), answer, task, class_name)


class NegativeSampler:
    """Samples classes that are absent from an image, by the strategies in `POPE_SPLITS`."""

    def __init__(self, images: list[ImageRecord]) -> None:
        self.image_counts = Counter(name for image in images for name in image.objects)
        self.cooccurrence_counts: dict[str, Counter[str]] = defaultdict(Counter)
        for image in images:
            for name in image.objects:
                self.cooccurrence_counts[name].update(image.objects)

    def sample_absent_classes(
        self, image: ImageRecord, present: list[str], split: str, rng: random.Random
    ) -> list[str]:
        """Return a distinct absent class for each class in `present`, while there are candidates.

        "popular" takes the most frequent class, and "adversarial" the one that co-occurs most with it.
        """
        if not image.complete:
            return []
        absent = self.image_counts.keys() - image.objects - image.ambiguous_classes
        candidates = sorted(absent, key=lambda name: (-self.image_counts[name], name))
        if split == "random":
            rng.shuffle(candidates)
        negatives = []
        for name in present[: len(candidates)]:
            negatives.append(
                max(candidates, key=self.cooccurrence_counts[name].__getitem__)
                if split == "adversarial"
                else candidates[0]
            )
            candidates.remove(negatives[-1])
        return negatives


def build_pope_questions(
    images: list[ImageRecord], prompt: str = POPE_PROMPT, splits: tuple[str, ...] = POPE_SPLITS
) -> list[Question]:
    """For each image and split, ask about up to three present classes and as many absent ones."""
    sampler, questions = NegativeSampler(images), []
    for image in images:
        rng = random.Random(image.path.name)
        present = rng.sample(sorted(image.objects), min(3, len(image.objects)))
        for split in splits:
            questions += [
                build_existence_question(image, name, prompt, split)
                for name in present + sampler.sample_absent_classes(image, present, split, rng)
            ]
    return questions


def build_skill_questions(image: ImageRecord, lexicon: ClassLexicon) -> list[Question]:
    """Return counting, color and yes/no questions about objects that are present in `image`."""
    rng, questions = random.Random(image.path.name), []

    def add_question(text: str, answer: str | bool, task: str = "other yes/no") -> None:
        questions.append(
            Question(image.path, text, answer if isinstance(answer, str) else ("no", "yes")[answer], task)
        )

    countable_classes = sorted(name for name, x_centers in image.x_centers.items() if len(x_centers) <= 4)
    if countable_classes and image.complete:
        name = rng.choice(countable_classes)
        count, plural = len(image.x_centers[name]), pluralize(name)
        add_question(f"How many {plural} are in the image? Answer with a number.", str(count), "counting")
        if count == 1 and abs(image.x_centers[name][0] - 0.5) > 0.15:
            side = rng.choice(("left", "right"))
            add_question(
                f"Is the {name} on the {side} side of the image?",
                (image.x_centers[name][0] < 0.5) == (side == "left"),
            )
        else:
            add_question(f"Is there more than one {name} in the image?", count > 1)
    for caption in image.captions:
        colored_objects = [
            (match[1], caption[mention.start : mention.stop].lower())
            for mention in lexicon.find_mentions(caption)
            if (match := re.search(rf"\b(?:a|the) ({'|'.join(COLOURS)}) $", caption[: mention.start].lower()))
            and mention.name != "person"
        ]
        if colored_objects:
            color, object_name = colored_objects[0]
            add_question(f"What color is the {object_name}?", color, "colour")
            queried_color = rng.choice((color, rng.choice(COLOURS)))
            add_question(f"Is the {object_name} {queried_color}?", queried_color == color)
            break
    return questions


def build_card_questions(directory: Path, count: int, seed: str) -> list[Question]:
    """Write `count` synthetic images to `directory`, and return three questions for each.

    Each shows a colored shape above a word, to test color and reading, which object labels do not cover.
    """
    rng, questions = random.Random(seed), []
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        color, word = rng.choice(COLOURS[:5]), rng.choice(CARD_WORDS)
        shape, left = rng.choice(("circle", "square")), rng.randrange(40, 280)
        card = Image.new("RGB", (512, 512), "white")
        draw = ImageDraw.Draw(card)
        (draw.ellipse if shape == "circle" else draw.rectangle)((left, 50, left + 190, 240), fill=color)
        draw.text((256, 380), word, "black", ImageFont.load_default(rng.randrange(48, 90)), anchor="mm")
        card.save(path := directory / f"{seed}-{index}.png")
        queried_color = rng.choice((color, rng.choice(COLOURS[:5])))
        questions += [
            Question(path, f"What color is the {shape}?", color, "colour"),
            Question(path, "What word is written in the image?", word, "reading"),
            Question(
                path,
                f"Is the {shape} {queried_color}?",
                ("no", "yes")[queried_color == color],
                "other yes/no",
            ),
        ]
    return questions
