"""Singular and plural forms and articles of English nouns, and the word lists in inflection.toml."""

import tomllib
from functools import lru_cache
from pathlib import Path

import inflect

_WORD_LISTS = tomllib.loads(Path(__file__).with_name("inflection.toml").read_text(encoding="utf-8"))
_inflect_engine = inflect.engine()


def get_word_list(key: str) -> frozenset[str]:
    """Return the entries under `key` in inflection.toml."""
    return frozenset(entry.replace("_", " ") for entry in _WORD_LISTS[key].split())


PAIR_NOUNS, MASS_NOUNS, PLURAL_ONLY_NOUNS = (
    get_word_list("pairs"),
    get_word_list("mass"),
    get_word_list("plural_only"),
)
SINGULAR_EXCEPTIONS = get_word_list("singulars")


def _get_head_noun(phrase: str) -> str:
    return phrase.partition(" of ")[0].rpartition(" ")[2]


def _is_inflectable(phrase: str) -> bool:
    return (
        _get_head_noun(phrase)[-1:].isalpha()
        and phrase not in PAIR_NOUNS
        and _get_head_noun(phrase) not in PLURAL_ONLY_NOUNS
    )


@lru_cache(1 << 16)
def singularize(phrase: str) -> str:
    """Return the singular of a lower-case noun phrase, or `phrase` if it is singular or plural-only."""
    if _get_head_noun(phrase) in SINGULAR_EXCEPTIONS:
        return phrase
    if _get_head_noun(phrase.removesuffix("s")) in SINGULAR_EXCEPTIONS:
        return phrase.removesuffix("s")
    # `singular_noun` strips any final "s", so detect singulars such as "bus" by their plural, "buses".
    if not _is_inflectable(phrase) or len(phrase) < 3 or _inflect_engine.plural_noun(phrase) == f"{phrase}es":
        return phrase
    singular = _inflect_engine.singular_noun(phrase)
    return singular if isinstance(singular, str) else phrase


@lru_cache(1 << 16)
def pluralize(phrase: str) -> str:
    """Return the plural of a lower-case noun phrase, or `phrase` if it is already plural."""
    return (
        _inflect_engine.plural_noun(phrase)
        if _is_inflectable(phrase) and singularize(phrase) == phrase
        else phrase
    )


@lru_cache(1 << 16)
def add_article(name: str) -> str:
    """Prepend the indefinite determiner: a cat, an hourglass, a pair of scissors, some grass."""
    head = _get_head_noun(name)
    if head in PAIR_NOUNS or head == "skis":
        return f"a pair of {name}"
    return f"some {name}" if head in MASS_NOUNS or head in PLURAL_ONLY_NOUNS else _inflect_engine.a(name)


def is_plural(phrase: str) -> bool:
    """Return whether a lower-case noun phrase takes a plural verb."""
    return singularize(phrase) != phrase or _get_head_noun(phrase) in PAIR_NOUNS | PLURAL_ONLY_NOUNS
