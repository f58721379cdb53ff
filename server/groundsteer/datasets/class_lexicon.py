"""Maps phrases in a text to object classes, following the CHAIR metric. Not used while serving."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, Self

from calibration_artifacts.errors import UserError
from groundsteer.datasets.readers import read_text
from groundsteer.text.inflection import pluralize, singularize

DEFAULT_WORD_LIST_PATH = Path(__file__).with_name("class_lexicon.txt")
_QUOTES = "\"'“”‘’„«»"
_ANIMALS = "bird cat dog horse sheep cow elephant bear zebra giraffe animal cub".split()
# CHAIR maps each compound to one word, so that "baby elephant" is not a mention of a person.
_COMPOUNDS = {f"{age} {animal}": animal for age in ("baby", "adult") for animal in _ANIMALS} | {
    "passenger jet": "jet",
    "passenger train": "train",
    "toilet seat": "toilet",
    "train track": "track",
}


class ClassMention(NamedTuple):
    """A class name, and the character span of the phrase that mentions it."""

    name: str
    start: int
    stop: int


def normalize_text(text: str) -> str:
    """Convert to lower case, remove NULs, and collapse underscores and whitespace to single spaces."""
    return " ".join(text.lower().replace("_", " ").replace("\0", "").split())


def strip_punctuation(name: str) -> str:
    """Remove surrounding quotes, a leading bullet or hash, and trailing sentence punctuation."""
    return name.lstrip(f"{_QUOTES}#•·–—- ").rstrip(f"{_QUOTES}.!:…。 ")


def normalize_class_name(raw_name: str, location: str) -> str:
    """Return the canonical form of a class name. `location` prefixes the error message.

    Raise UserError for a name that cannot match a completion, as it would silently count as unmentioned.
    """
    name = strip_punctuation(normalize_text(raw_name))
    if not any(map(str.isalpha, name)):
        raise UserError(f"{location}: {raw_name!r} is not a name; write classes as words, not numbers")
    if re.search(r"[<>*`\x00-\x1f]", name):
        raise UserError(f"{location}: {raw_name!r} contains markup or control characters; remove them")
    return name


def read_word_list(path: Path) -> dict[str, str]:
    """Return a map from phrase to class name. Each line lists a class name and then its synonyms."""
    synonyms: dict[str, str] = {}
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.lstrip().startswith(("#", "```")):
            parts = [part.strip(' "') for part in re.split(r"[,;\t|]", line)]
            phrases = [
                normalize_class_name(part, f"{path}, line {line_number}")
                for part in parts
                if normalize_text(part)
            ]
            synonyms |= {phrase: phrases[0] for phrase in phrases}
    if not synonyms:
        raise UserError(f"{path} contains no words")
    return synonyms


class ClassLexicon:
    """The phrases, singular and plural, that mention each object class.

    `classes` maps each phrase to its class name, and `covered` is the set of those class names.
    """

    def __init__(self, synonyms: dict[str, str], superclasses: dict[str, str] | None = None) -> None:
        """`synonyms` maps each phrase to its class name, or to "" if it only masks a shorter phrase.

        `superclasses` maps a class to the first entry of its line in the word list: "man" to "person".
        """
        self.superclasses = superclasses or {}
        phrases = {phrase: synonyms.get(head, "") for phrase, head in _COMPOUNDS.items()} | synonyms
        # Appending "s" also matches "persons" and "mouses".
        plurals = {
            form: name for phrase, name in phrases.items() for form in (f"{phrase}s", pluralize(phrase))
        }
        self.classes = plurals | phrases
        self.covered = frozenset(self.classes.values()) - {""}
        longest_first = sorted(self.classes, key=len, reverse=True)
        alternation = "|".join(r"[^\S\n]+".join(map(re.escape, phrase.split())) for phrase in longest_first)
        self._pattern = re.compile(rf"(?<!\w)(?:{alternation})(?!\w)", re.I)

    @classmethod
    def load(cls, path: Path | None = None, classes: Iterable[str] | None = None) -> Self:
        """Load the word list at `path`, or the built-in list of COCO classes.

        If `classes` is given, match only those, and keep their names even if they are listed as synonyms.
        """
        word_list = read_word_list(path or DEFAULT_WORD_LIST_PATH)
        if classes is None:
            return cls(word_list)
        heads = set(word_list.values())
        class_names = {name if name in heads else singularize(name) for name in classes}
        superclasses = {name: word_list[name] for name in class_names if name in word_list}
        # A synonym inherits its line only in a user's list. Built-in lines are too broad: "table" does not
        # mention the label "desk".
        class_by_head = {head: head for head in class_names & heads}
        if path:
            subclass_counts = Counter(superclasses.values())
            class_by_head |= {head: name for name, head in superclasses.items() if subclass_counts[head] == 1}
        synonyms = {
            phrase: class_by_head[head] for phrase, head in word_list.items() if head in class_by_head
        }
        # "hot dog" must not match "dog", even if "hot dog" is not one of `classes`.
        masked_phrases = {
            phrase: ""
            for phrase, head in word_list.items()
            if " " in phrase and head not in superclasses.values()
        }
        return cls(masked_phrases | synonyms | {name: name for name in class_names}, superclasses)

    def find_overlapping_classes(self, names: frozenset[str]) -> frozenset[str]:
        """Return the covered classes that equal, include or are included in one of `names`."""
        subclasses = {name for name, superclass in self.superclasses.items() if superclass in names}
        return self.covered & subclasses.union(self.superclasses.get(name, name) for name in names)

    def find_mentions(self, text: str) -> list[ClassMention]:
        """Return the class mentions in `text`, in order. The longest matching phrase takes precedence."""
        # As in CHAIR, "seat" does not mention a chair if the text also mentions a toilet.
        ignored_phrases = ("seat", "seats") if re.search(r"\btoilets?\b", text, re.I) else ()
        mentions = (
            ClassMention(self.classes.get(normalize_text(match[0]), ""), *match.span())
            for match in self._pattern.finditer(text)
            if match[0].lower() not in ignored_phrases or "seat" in self.covered
        )
        return [mention for mention in mentions if mention.name]

    def find_classes(self, text: str) -> set[str]:
        """Return the names of the classes that `text` mentions."""
        return {mention.name for mention in self.find_mentions(text)}

    def find_mention_tokens(self, token_texts: list[str]) -> list[tuple[int, str]]:
        """Return `(index of the first token, class name)` for each mention in the joined `token_texts`."""
        token_ends = list(accumulate(map(len, token_texts)))
        return [
            (bisect_right(token_ends, mention.start), mention.name)
            for mention in self.find_mentions("".join(token_texts))
        ]
