"""The text of each token in a model's vocabulary, and the groups within which tokens are re-ranked."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Protocol

from groundsteer.steering.claims import SENTENCE_END
from steering_kernels import layout

# Lowercase words only: capitals, digits, punctuation and the end-of-turn token determine the output format.
_WORD = re.compile(" [a-z]+")


class _TokenCodec(Protocol):
    """The members of vLLM's `TokenizerLike` that convert between text and token ids."""

    @property
    def max_token_id(self) -> int: ...

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool) -> str: ...


def get_token_group(token_text: str) -> int:
    """Return `layout.ANSWERS`, `layout.WORDS` or `layout.UNGROUPED`."""
    if token_text.strip().lower() in ("yes", "no"):
        return layout.ANSWERS
    return layout.WORDS if _WORD.fullmatch(token_text) else layout.UNGROUPED


class Vocabulary:
    """Each token's text and group, indexed by token id."""

    def __init__(self, token_texts: list[str]) -> None:
        self.token_texts = token_texts
        self.groups = [get_token_group(token_text) for token_text in token_texts]
        self.sentence_end_ids = frozenset(
            token_id
            for token_id, token_text in enumerate(token_texts)
            if SENTENCE_END.search(token_text) and not token_text[-1].isalpha()
        )
        # Use the last match, because the first may be a byte-fallback token.
        self.period_token_id = len(token_texts) - 1 - token_texts[::-1].index(".")


@cache
def decode_vocabulary(tokenizer: _TokenCodec, vocab_size: int) -> list[str]:
    """Return the text of each token id. It is empty for a special token and for the LM head's padding."""
    # Decode after an anchor token, because some decoders drop a leading space.
    anchor = tokenizer.encode("a", add_special_tokens=False)
    anchor_length = len(tokenizer.decode(anchor, skip_special_tokens=True))
    texts = [
        tokenizer.decode([*anchor, token_id], skip_special_tokens=True)[anchor_length:]
        for token_id in range(min(vocab_size, tokenizer.max_token_id + 1))
    ]
    return texts + [""] * (vocab_size - len(texts))
