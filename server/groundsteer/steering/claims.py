"""Finds the objects that a completion claims are in the image, from each token's linear probe values."""

import math
import re
from collections import deque
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import regex

from calibration_artifacts.profile import RISK_SCALE
from groundsteer.text.assertions import CONTEXT_LENGTH, is_asserted, needs_more_text
from groundsteer.text.pos_tagging import is_english
from steering_kernels import layout
from steering_kernels.methods import ABSENT, CLAIM

CLAIM_COLUMN, ABSENT_COLUMN = layout.get_risk_column(CLAIM), layout.get_risk_column(ABSENT)
# The metrics count a claim as flagged if its `p_absent` exceeds this.
FLAG_THRESHOLD = 0.5
# The maximum number of characters after a mention to wait for before accepting or rejecting it.
MAX_LOOKAHEAD = 60
SENTENCE_END = re.compile(r"[.!?\n。！？]")
_LETTERS_AT_END = re.compile(r"(?P<before>.*?)(?P<letters>[^\W\d_]*)", re.S)
# These scripts put no space between words, so each of their tokens counts as a word.
_UNSPACED_SCRIPT = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")
# The start of a clitic, as in "pitcher's", which is not a separate word.
_CLITIC = re.compile(r"['’][^\W\d_]*")
_POSSESSIVES = ("'s ", "’s ")
# The separators allowed between the words of one claim, and their prefixes.
_JOINERS = frozenset(joiner[:end] for joiner in (" ", "-", *_POSSESSIVES) for end in range(4))


class Claim(NamedTuple):
    """An asserted object mention. `start` and `end` are character offsets in the completion."""

    start: int
    end: int
    # The index of the first token of the object's name, after any possessor.
    first_token: int
    p_absent: float = 0.0


@lru_cache(1 << 16)
def continues_word(token_text: str) -> bool:
    """Return whether `token_text` extends the preceding word instead of starting a new one."""
    return token_text[:1].isalpha() and not _UNSPACED_SCRIPT.match(token_text)


@lru_cache(1 << 16)
def _split_trailing_letters(token_text: str) -> tuple[str, str, bool]:
    """Return the text before the final letters, those letters, and whether they are of an unspaced script."""
    parts = _LETTERS_AT_END.fullmatch(token_text)
    assert parts
    return parts["before"], parts["letters"], bool(_UNSPACED_SCRIPT.match(parts["letters"]))


class ClaimFinder:
    """Consumes a completion token by token, and returns each claim once the following text confirms it.

    A candidate is a sequence of words with a positive scope probe score. A word is scored by the hidden
    state of its last token, and a candidate by its last word. It is a claim if the text is English and
    asserts it.
    """

    def __init__(self, first_token: int = 0, context: str = "") -> None:
        """`context` is the text before token `first_token`. Offsets count from that token."""
        self.num_tokens, self.text_length = first_token, 0
        # A suffix of the text, long enough for every pending candidate and its context.
        self.window = context
        # The current word: its start in the text, and its first token. None between words.
        self.word_start = 0
        self.word_token: int | None = None
        self.is_unspaced_word = False
        self.candidate: Claim | None = None  # may still be extended by a word
        self.pending: deque[Claim] = deque()
        self.gap = "\n"  # the text since the last word
        self.scope_score = self.risk = layout.UNSET

    @property
    def first_pending_token(self) -> int:
        """The index of the first token that may belong to a claim not yet returned."""
        if claim := self.pending[0] if self.pending else self.candidate:
            return claim.first_token
        return self.num_tokens if self.word_token is None else self.word_token

    def set_probe_values(self, gate_values: Sequence[float]) -> None:
        """Store the probe values computed from the hidden state at the last added token."""
        self.scope_score, self.risk = gate_values[CLAIM_COLUMN], gate_values[ABSENT_COLUMN]

    def add_token(self, token_text: str) -> list[Claim]:
        """Append a token, and return the claims that it confirms."""
        prefix, letters, is_unspaced = _split_trailing_letters(token_text)
        if prefix or (letters and (is_unspaced or self.is_unspaced_word)):
            self._end_word(prefix)
        self.text_length += len(token_text)
        self.window += token_text
        if letters and self.word_token is None:
            if _CLITIC.fullmatch(self.gap):
                self._end_word(letters)
            else:
                self.word_start, self.word_token = self.text_length - len(letters), self.num_tokens
                self.is_unspaced_word = is_unspaced
        self.num_tokens += 1
        if len(self.window) > 4 * CONTEXT_LENGTH:
            self.window = self.window[-2 * CONTEXT_LENGTH :]
        return self._confirm_pending(is_final=False) if self.pending else []

    def add_scored_token(self, token_text: str, gate_values: Sequence[float]) -> list[Claim]:
        """Call `add_token`, then `set_probe_values` with the values at this token's position."""
        claims = self.add_token(token_text)
        if token_text:
            self.set_probe_values(gate_values)
        return claims

    def finish(self) -> list[Claim]:
        """End the text, and return the remaining claims."""
        self._end_word("\n")
        return self._confirm_pending(is_final=True)

    def _end_word(self, separator: str) -> None:
        word_token, self.word_token = self.word_token, None
        is_object = self.scope_score > 0
        if word_token is not None and is_object:
            first = self.candidate or Claim(self.word_start, self.text_length, word_token)
            first_token = word_token if self.gap in _POSSESSIVES else first.first_token
            p_absent = 1 / (1 + math.exp(-self.risk / RISK_SCALE))
            self.candidate = Claim(first.start, self.text_length, first_token, p_absent)
        # Only a short gap can join words or be a clitic.
        self.gap = separator if word_token is not None else (self.gap + separator)[:MAX_LOOKAHEAD]
        if self.candidate and not (self.gap in _JOINERS and (is_object or word_token is None)):
            self.pending.append(self.candidate)
            self.candidate = None

    def _confirm_pending(self, is_final: bool) -> list[Claim]:
        claims, window, offset = [], self.window, self.text_length - len(self.window)
        while self.pending:
            start, end = max(0, self.pending[0].start - offset), max(0, self.pending[0].end - offset)
            context_start = max(0, end - CONTEXT_LENGTH)
            is_english_text = is_english(window[context_start:end]) or is_english(window[context_start:])
            can_wait = not is_final and len(window) - end < MAX_LOOKAHEAD
            # A rare first word, such as "Sushi", does not identify the completion's language.
            if can_wait and (
                needs_more_text(window, start, end)
                if is_english_text
                else not SENTENCE_END.search(window, end)
            ):
                break
            claim = self.pending.popleft()
            if is_english_text and is_asserted(window, start, end):
                claims.append(claim)
        return claims


def find_claims(token_texts: Iterable[str], gate_values: Iterable[Sequence[float]]) -> list[Claim]:
    """Return a completion's claims. `gate_values[i]` is computed from the hidden state at token `i`."""
    finder = ClaimFinder()
    return [
        claim
        for text, values in zip(token_texts, gate_values)
        for claim in finder.add_scored_token(text, values)
    ] + finder.finish()


def compute_p_any_absent(claims: Iterable[tuple[str, float]]) -> float:
    """Return the probability that any object is absent, from each claim's `(text, p_absent)`.

    An object that is mentioned twice counts once, with its higher `p_absent`.
    """
    max_p_absent: dict[str, float] = {}
    for text, p_absent in claims:
        max_p_absent[text.lower()] = max(p_absent, max_p_absent.get(text.lower(), 0))
    return 1 - math.prod(1 - p_absent for p_absent in max_p_absent.values())
