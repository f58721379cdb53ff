"""Builds the `claims` of one choice's report, and determines whether they cover the whole answer."""

import re
from collections import deque
from collections.abc import Sequence
from typing import Literal

from typing_extensions import TypedDict

from groundsteer.api.alignment import ContentAlignment
from groundsteer.steering.claims import ABSENT_COLUMN, SENTENCE_END, Claim, ClaimFinder
from groundsteer.text.pos_tagging import is_english
from steering_kernels.layout import UNSET

SkipReason = Literal["no_image", "no_answer", "language", "incomplete", "abstained"]
# Language identification is unreliable on sentences with fewer letters.
MIN_SENTENCE_LETTERS = 24
_LETTER = re.compile(r"[^\W\d_]")
_AFFIRMATION = re.compile(r"\W*yes\b", re.I)


class ClaimReport(TypedDict):
    """A mention that asserts an object is in the image. `content[start:end]` equals `text`."""

    text: str
    start: int
    end: int
    p_absent: float


class ClaimReporter:
    """Finds the claims in one choice's tokens, and reports each once its text is in the content."""

    def __init__(self, has_image: bool, has_probes: bool = True) -> None:
        """Without probes it finds no claims, and only checks whether the answer can be read."""
        self.has_image, self.has_probes = has_image, has_probes
        self.finder, self.alignment = ClaimFinder(), ContentAlignment()
        # Claims whose text has not reached the content.
        self.pending_claims: deque[Claim] = deque()
        self.reported_claims: list[ClaimReport] = []
        self.answer_texts: list[str] = []
        self.has_unscored_word = False

    def add_token(self, token_text: str, gate_values: Sequence[float], is_reasoning: bool) -> None:
        """Process the next generated token. `gate_values` has NUM_GATE_VALUES entries."""
        if not self.has_image:
            return
        if not is_reasoning:
            self.answer_texts.append(token_text)
        if not self.has_probes:
            return
        self.pending_claims += self.finder.add_scored_token(token_text, gate_values)
        if not is_reasoning:
            # Also true for NaN, which results from an overflow in the request's hidden states.
            self.has_unscored_word |= token_text[-1:].isalpha() and not gate_values[ABSENT_COLUMN] > UNSET

    def take_claims(self, generated: str, added_content: str, finished: bool) -> list[ClaimReport]:
        """Return the new claims of a chunk with `added_content`. `generated` is the full text so far."""
        self.alignment.add_chunk(generated, added_content)
        if finished:
            self.pending_claims += self.finder.finish()
        claims = []
        while self.pending_claims and self.pending_claims[0].end <= self.alignment.generated_end:
            claim = self.pending_claims.popleft()
            text = generated[claim.start : claim.end]
            if (start := self.alignment.find_in_content(claim.start, text)) is not None:
                claims.append(
                    ClaimReport(text=text, start=start, end=start + len(text), p_absent=claim.p_absent)
                )
        self.reported_claims += claims
        return claims

    def get_skip_reason(self, has_claims: bool) -> SkipReason | None:
        """Return why the finished answer's claims may be incomplete, or None if they are complete."""
        if not self.has_image:
            return "no_image"
        # The content may also contain an echoed prompt, or reasoning that no parser removed.
        answer = min(self.alignment.content, "".join(self.answer_texts), key=len)
        if not answer.strip():
            return "no_answer"
        sentences = SENTENCE_END.split(answer)
        long_sentences = [
            sentence for sentence in sentences if len(_LETTER.findall(sentence)) >= MIN_SENTENCE_LETTERS
        ]
        if not all(map(is_english, (answer, *long_sentences))):
            return "language"
        # "Yes." confirms an object that only the question names.
        is_bare_affirmation = _AFFIRMATION.match(answer) and not has_claims
        return "incomplete" if self.has_unscored_word or is_bare_affirmation else None
