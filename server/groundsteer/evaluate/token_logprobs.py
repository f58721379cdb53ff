"""Aligns a response's token logprobs with character spans of its text."""

from difflib import SequenceMatcher
from itertools import accumulate, pairwise
from statistics import fmean

from groundsteer.evaluate.response_types import ChoiceJson


def _align_characters(text: str, decoded_text: str) -> dict[int, int]:
    """Map offsets in `text` to offsets in `decoded_text`. Characters without a match are omitted."""
    # The tokens may also include reasoning before `text`, and an end-of-turn token after it.
    if (offset := decoded_text.rfind(text)) >= 0:
        return {index: offset + index for index in range(len(text))}
    # Decoding tokens individually can lose spaces and multi-byte characters.
    blocks = SequenceMatcher(None, text, decoded_text, autojunk=False).get_matching_blocks()
    return {block.a + index: block.b + index for block in blocks for index in range(block.size)}


class TokenLogprobs:
    """The logprobs of the tokens of `choice`, whose message content is `text`."""

    def __init__(self, text: str, choice: ChoiceJson) -> None:
        self._entries = (choice.get("logprobs") or {}).get("content") or []
        token_texts = [entry["token"] for entry in self._entries]
        self._token_spans = list(pairwise(accumulate(map(len, token_texts), initial=0)))
        self._decoded_offsets = _align_characters(text, "".join(token_texts))

    def compute_mean(self, start: int, end: int) -> float | None:
        """Return the mean logprob of the tokens that overlap `text[start:end]`, or None if none does."""
        offsets = [
            self._decoded_offsets[index] for index in range(start, end) if index in self._decoded_offsets
        ]
        if not offsets:
            return None
        # A token with empty text is an incomplete UTF-8 sequence, which belongs to the next character.
        return fmean(
            entry["logprob"]
            for entry, (token_start, token_end) in zip(self._entries, self._token_spans)
            if token_start <= offsets[-1] and max(token_end - 1, token_start) >= offsets[0]
        )
