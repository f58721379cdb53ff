"""Separates a model's reasoning from its answer, by the tokens that delimit the reasoning."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

# The delimiters that are recognized without --reasoning-parser, if the vocabulary has them.
KNOWN_DELIMITERS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>": "<channel|>"}
# Chat templates differ in the name of the variable, and ignore variables that they do not use.
REASONING_OFF = {"enable_thinking": False, "thinking": False}


class _TokenTable(Protocol):
    """The members of vLLM's `TokenizerLike` that list tokens."""

    @property
    def all_special_ids(self) -> list[int]: ...

    def get_vocab(self) -> dict[str, int]: ...


class _ReasoningParserLike(Protocol):
    @property
    def reasoning_start_str(self) -> str | None: ...

    @property
    def reasoning_end_str(self) -> str | None: ...

    @property
    def reasoning_end_token_ids(self) -> frozenset[int]: ...


@dataclass(frozen=True)
class ReasoningDelimiters:
    start_token_ids: frozenset[int] = frozenset()
    # Empty for a model that does not reason, or whose reasoning does not end with a single token.
    end_token_ids: frozenset[int] = frozenset()
    # The tokenizer's special tokens, one of which precedes each turn of a chat.
    special_token_ids: frozenset[int] = frozenset()
    end_text: str = ""

    @classmethod
    def from_tokenizer(cls, tokenizer: _TokenTable, parser: _ReasoningParserLike | None = None) -> Self:
        """Look up the delimiters. `parser` is vLLM's `ReasoningParser`, if --reasoning-parser is set."""
        vocab = tokenizer.get_vocab()
        candidates = (
            [(parser.reasoning_start_str, parser.reasoning_end_str)] if parser else KNOWN_DELIMITERS.items()
        )
        delimiters = {start: end for start, end in candidates if end in vocab}
        return cls(
            frozenset(vocab[start] for start in delimiters if start in vocab),
            frozenset(vocab[end] for end in delimiters.values()).union(
                parser.reasoning_end_token_ids if parser else ()
            ),
            frozenset(tokenizer.all_special_ids),
            next(iter(delimiters.values()), ""),
        )

    def advance(self, is_reasoning: bool, token_id: int) -> bool:
        """Return whether the model is reasoning after it generates `token_id`."""
        return token_id in self.start_token_ids or (is_reasoning and token_id not in self.end_token_ids)

    def is_open(self, prompt_token_ids: Sequence[int]) -> bool:
        """Return whether the prompt's last turn opens reasoning and does not close it."""
        for token_id in reversed(prompt_token_ids if self.start_token_ids else ()):
            if token_id in self.start_token_ids:
                return True
            if token_id in self.end_token_ids or token_id in self.special_token_ids:
                break
        return False
