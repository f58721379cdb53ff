"""The tokens and gate values of a steered request, as the engine delivers them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from groundsteer.steering.plan import SteeringPlan
from groundsteer.steering.reasoning import ReasoningDelimiters

# Maps the next token ids of a completion to the text that each adds.
type DecodeTokens = Callable[[list[int]], list[str]]


class _LogprobLike(Protocol):
    @property
    def logprob(self) -> float: ...


class _CompletionOutputLike(Protocol):
    """The fields of vLLM's `CompletionOutput` that are used here."""

    index: int
    text: str
    token_ids: Sequence[int]
    finish_reason: str | None
    routed_experts: np.ndarray | None

    @property
    def logprobs(self) -> Sequence[Mapping[int, _LogprobLike] | None] | None: ...


class _RequestOutputLike(Protocol):
    @property
    def outputs(self) -> Sequence[_CompletionOutputLike]: ...


@dataclass
class SteeredChoice:
    """One of a request's `n` completions, as delivered so far."""

    # vLLM's `routed_experts_chunks`: one [num_tokens, NUM_GATE_VALUES] array for each engine step.
    # It can be ahead of `tokens`. With claims or retraction, the first token's row comes with the second.
    gate_value_chunks: list[np.ndarray]
    create_decoder: Callable[[], DecodeTokens]
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    # The logprob of each of `tokens`; empty unless the request `reads_logprobs`.
    logprobs: list[float] = field(default_factory=list)
    _decoder: DecodeTokens | None = None
    _token_texts: list[str] = field(default_factory=list)
    _gate_values: list[list[float]] = field(default_factory=list)
    _num_converted_chunks: int = 0

    def get_gate_values(self) -> list[list[float]]:
        """Return the received rows of gate values, one per token. Rows of later tokens may follow."""
        chunk_count = len(self.gate_value_chunks)
        while len(self._gate_values) < len(self.tokens) and self._num_converted_chunks < chunk_count:
            self._gate_values += self.gate_value_chunks[self._num_converted_chunks].tolist()
            self._num_converted_chunks += 1
        return self._gate_values

    def get_token_texts(self) -> list[str]:
        """Return the text of each delivered token, without truncation at a stop string."""
        self._decoder = self._decoder or self.create_decoder()
        self._token_texts += self._decoder(self.tokens[len(self._token_texts) :])
        return self._token_texts


@dataclass
class SteeredRequest:
    plan: SteeringPlan
    delimiters: ReasoningDelimiters = field(default_factory=ReasoningDelimiters)
    choices: dict[int, SteeredChoice] = field(default_factory=dict)
    # Whether each result holds only the new tokens (vLLM's DELTA output kind).
    incremental: bool = False
    reads_logprobs: bool = False

    def add_output(self, request_output: _RequestOutputLike) -> None:
        """Update `choices` from vLLM's `RequestOutput`, and clear a finished one's `routed_experts`."""
        for output in request_output.outputs:
            choice = self.choices[output.index]
            if self.reads_logprobs:
                start = 0 if self.incremental else len(choice.logprobs)
                entries = zip(output.token_ids[start:], (output.logprobs or [])[start:])
                choice.logprobs += [entry[token_id].logprob for token_id, entry in entries if entry]
            if self.incremental:
                choice.tokens += output.token_ids
                choice.text += output.text
            else:
                choice.tokens, choice.text = list(output.token_ids), output.text
            if output.finish_reason:
                choice.finish_reason, output.routed_experts = output.finish_reason, None
                row_count = sum(map(len, choice.gate_value_chunks))
                if row_count != len(choice.tokens) and output.finish_reason in ("stop", "length"):
                    raise RuntimeError("The engine returned different numbers of tokens and gate value rows")
