"""Detects degenerate text: no content, or a repetition loop."""

import re
from collections import Counter

_BARE_YES_NO = re.compile(
    r"\W*(answer\W+)?(yes|no|sí|si|sì|oui|non|ja|nein|sim|não|да|нет|是的?|不是|否)\W*", re.I
)


def is_bare_yes_no(text: str) -> bool:
    """Return whether `text` is only a yes or a no, in one of several languages."""
    return bool(_BARE_YES_NO.fullmatch(text))


def is_collapsed(text: str) -> bool:
    """Return whether `text` has no letter or digit, or is only a yes or a no."""
    return not any(map(str.isalnum, text)) or is_bare_yes_no(text)


def has_repeated_ngram(text: str) -> bool:
    """Return whether any 8-gram of words occurs at least three times."""
    words = re.findall(r"\w+", text.lower())
    return max(Counter(zip(*(words[start:] for start in range(8)))).values(), default=0) >= 3


def has_repetition_loop(text: str) -> bool:
    """Return whether `text` has a repeated 8-gram, or four consecutive copies of 2 to 60 characters.

    The second test covers completions that are too short for the first.
    """
    repeats = re.finditer(r"(.{2,60}?)\1{3}", text.lower(), re.S)
    return has_repeated_ngram(text) or any(re.search(r"[^\W\d_]", repeat[1]) for repeat in repeats)
