"""Reads a span's signals from the tokens of its answer, and from the answer to its verification query."""

import json
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

from calibration_artifacts.combiners import Signal, SpanKind
from calibration_artifacts.profile import RISK_SCALE
from groundsteer.steering.claims import ABSENT_COLUMN
from groundsteer.verification.spans import FIELD_PROBE_KINDS, Span
from steering_kernels import layout
from steering_kernels.methods import FIELD, QUERY

FIELD_COLUMN, QUERY_COLUMN = layout.get_risk_column(FIELD), layout.get_risk_column(QUERY)
# Added to the mean negative logprob, so that its log is finite.
SURPRISAL_FLOOR = 0.02
# The number of top tokens among which yes and no are looked for.
NUM_ANSWER_CANDIDATES = 12
# If P(yes) + P(no) is lower, the first token is not an answer and their ratio is meaningless.
MIN_ANSWER_PROBABILITY = 0.01
# The maximum number of characters between a value and the previous one, in a tool call that is not JSON.
MAX_SEARCH_DISTANCE = 2000

type Signals = dict[Signal, float]


class QueryAnswer(NamedTuple):
    # None if the model answered neither yes nor no.
    yes_log_odds: float | None
    # The gate values at the hidden state that produced the answer.
    gate_values: Sequence[float] | None = None


def compute_yes_log_odds(candidates: Iterable[tuple[str, float]]) -> float | None:
    """Return log P(yes) - log P(no) from the top `(token text, logprob)` pairs, or None for no answer."""
    answer_probs, min_probability = {"yes": 0.0, "no": 0.0}, 1.0
    for token_text, logprob in candidates:
        min_probability = min(min_probability, math.exp(logprob))
        if (word := token_text.strip().lower()) in answer_probs:
            answer_probs[word] += math.exp(logprob)
    if not sum(answer_probs.values()) >= MIN_ANSWER_PROBABILITY:
        return None
    # An answer that is not among the candidates is at most as likely as the last candidate.
    upper_bound = max(min_probability, 1e-12)
    return math.log((answer_probs["yes"] or upper_bound) / (answer_probs["no"] or upper_bound))


def _read_probe(rows: Iterable[Sequence[float]], column: int) -> float:
    """Return the mean log-odds of a probe, or NaN if it did not run at one of `rows`."""
    return fmean(row[column] / RISK_SCALE if row[column] != layout.UNSET else math.nan for row in rows)


def _keep_finite(signals: Signals) -> Signals:
    return {signal: value for signal, value in signals.items() if math.isfinite(value)}


def read_query_signals(span: Span, answer: QueryAnswer | None) -> Signals:
    """Return the signals in the `answer` to the query of `span`."""
    if answer is None or answer.yes_log_odds is None:
        return {}
    sign = 1 if span.expects_yes else -1
    signals = {Signal.QUERY: -sign * answer.yes_log_odds}
    if span.uses_query_probe and answer.gate_values:
        signals[Signal.QUERY_PROBE] = sign * _read_probe([answer.gate_values], QUERY_COLUMN)
    return _keep_finite(signals)


class TokenTable:
    """An answer's tokens, with a row of gate values for each. `logprobs` is empty if it is unavailable."""

    def __init__(
        self, token_texts: Sequence[str], logprobs: Sequence[float], gate_values: Sequence[Sequence[float]]
    ) -> None:
        self.logprobs, self.gate_values = logprobs, gate_values
        self.text = "".join(token_texts)
        self.end_offsets = list(accumulate(map(len, token_texts)))
        # The offset from which the next tool call is searched for.
        self.cursor = 0

    def find_tokens(self, start: int, end: int) -> slice:
        """Return the tokens that overlap `text[start:end]`, and those that begin its first character."""
        first = bisect_right(self.end_offsets, start)
        if first and self.end_offsets[first - 1] == start:
            first = bisect_left(self.end_offsets, start) + bool(start)
        return slice(first, bisect_left(self.end_offsets, end) + 1)

    def locate_spans(self, text: str, spans: Sequence[Span], is_tool_call: bool) -> list[slice | None]:
        """Return the tokens of each span of `text`, which vLLM's parsers extracted from the answer."""
        # Reasoning without delimiter tokens may contain a draft of the content.
        offset = self.text.find(text, self.cursor) if is_tool_call else self.text.rfind(text)
        if offset >= 0:
            self.cursor = offset + len(text) if is_tool_call else 0
            return [self.find_tokens(offset + span.start, offset + span.end) for span in spans]
        locations = [self._search_literal(text[span.start : span.end]) for span in spans]
        self.cursor *= is_tool_call
        return locations

    def _search_literal(self, literal: str) -> slice | None:
        """Find the next occurrence of a JSON literal, which a tool parser may have serialized again."""
        spellings = [literal]
        with suppress(ValueError):
            decoded = json.loads(f'"{literal}"')
            spellings += decoded, json.dumps(decoded)[1:-1], json.dumps(decoded, ensure_ascii=False)[1:-1]
        alternatives = "|".join(map(re.escape, dict.fromkeys(spellings)))
        # The lookahead excludes a key or a function's name.
        pattern = re.compile(rf"""(?<!\w)(?:{alternatives})(?![\w(=>]|["']\s*:)""", re.I)
        match = pattern.search(self.text, self.cursor, self.cursor + MAX_SEARCH_DISTANCE + 6 * len(literal))
        if not match:
            return None
        self.cursor = match.end()
        return self.find_tokens(*match.span())

    def read_signals(self, span: Span, tokens: slice | None) -> Signals:
        """Return the signals of `span` at its `tokens`."""
        if tokens is None:
            return {}
        signals: Signals = {}
        if self.logprobs:
            signals[Signal.SURPRISAL] = math.log(SURPRISAL_FLOOR - min(0, fmean(self.logprobs[tokens])))
        if span.kind in FIELD_PROBE_KINDS:
            # A row is from the hidden state before its token, so the next row is the last token's own.
            rows = self.gate_values[tokens.start : tokens.stop + 1]
            signals[Signal.FIELD_PROBE] = _read_probe(rows, FIELD_COLUMN)
        elif span.kind is not SpanKind.BOOLEAN:
            signals[Signal.ABSENCE_PROBE] = _read_probe([self.gate_values[tokens.stop - 1]], ABSENT_COLUMN)
        return _keep_finite(signals)
