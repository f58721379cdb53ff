"""Scores spans by combining whichever signals are available: probes, logprobs and verification queries."""

from collections.abc import Awaitable, Callable, Sequence

from calibration_artifacts.combiners import (
    QUERY_SIGNALS,
    Combiner,
    Combiners,
    Signal,
    SpanKind,
    select_combiner,
)
from groundsteer.verification.signals import QueryAnswer, Signals, read_query_signals
from groundsteer.verification.spans import Span

# Returns the answer to each query, or None for one that was not run.
type RunQueries = Callable[[list[str]], Awaitable[list[QueryAnswer | None]]]


def _build_combiner(bias: float, **weights: float) -> Combiner:
    return Combiner(bias=bias, weights={Signal(name): weight for name, weight in weights.items()})


# A claim's probe is calibrated when it is fitted.
_PROBE_ONLY = _build_combiner(0, absence_probe=1)
_OBJECT_COMBINERS = [
    _build_combiner(-0.2, absence_probe=0.9, query=0.15),
    _build_combiner(-1.5, query=0.35, surprisal=1.0),
    _PROBE_ONLY,
    _build_combiner(-1.7, query=0.35),
    _build_combiner(-1.7, surprisal=1.2),
]
# For a model without fitted combiners. They are rounded from fits on SmolVLM.
DEFAULT_COMBINERS: Combiners = {
    SpanKind.CLAIM: _OBJECT_COMBINERS,
    SpanKind.TAG: _OBJECT_COMBINERS,
    SpanKind.BOOLEAN: [_build_combiner(-1.0, query=0.6), _build_combiner(0.0, surprisal=0.7)],
    SpanKind.ATTRIBUTE: [_build_combiner(-0.7, query=0.45), _build_combiner(0.0, surprisal=0.7)],
    SpanKind.VALUE: [
        _build_combiner(1.5, surprisal=1.0, query=0.15),
        _build_combiner(1.5, surprisal=1.0),
        _build_combiner(0.0, query=0.35),
    ],
    SpanKind.PREMISE: [_build_combiner(-2.8, query=0.7)],
    # A small model often denies that a legible document has text, so its answer has little weight.
    SpanKind.TEXT_PREMISE: [
        _build_combiner(-3.0, blank_image=6.0, query=0.35),
        _build_combiner(-3.0, blank_image=6.0),
    ],
}


class SpanScorer:
    """Scores the spans of one answer. `verify` is the request's setting; None leaves it to `combiners`."""

    def __init__(self, combiners: Combiners, verify: bool | None, run_queries: RunQueries) -> None:
        self.combiners, self.verify, self.run_queries = combiners, verify, run_queries
        # Becomes False once a default combiner gives a score.
        self.is_calibrated = True

    def _select_fitted(self, kind: SpanKind, signals: Signals) -> Combiner | None:
        if kind is SpanKind.CLAIM and Signal.ABSENCE_PROBE in signals and not QUERY_SIGNALS & signals.keys():
            return _PROBE_ONLY
        return select_combiner(self.combiners.get(kind, ()), signals)

    def _needs_query(self, span: Span, signals: Signals) -> bool:
        if self.verify is None or span.kind in (SpanKind.PREMISE, SpanKind.TEXT_PREMISE):
            return self._select_fitted(span.kind, signals) is None
        return self.verify

    def _combine_signals(self, kind: SpanKind, signals: Signals) -> float | None:
        if (combiner := self._select_fitted(kind, signals)) is None:
            if (combiner := select_combiner(DEFAULT_COMBINERS[kind], signals)) is None:
                return None
            self.is_calibrated = False
        return combiner.compute_probability(signals)

    async def score_spans(self, spans: Sequence[tuple[Span, Signals]]) -> list[float | None]:
        """Return the probability that the image does not support each span, or None without any signal.

        Each span comes with the signals of its tokens. Queries go out in order, up to the request's limit.
        """
        queries = list(
            dict.fromkeys(span.query for span, signals in spans if self._needs_query(span, signals))
        )
        answers = dict(zip(queries, await self.run_queries(queries))) if queries else {}
        return [
            self._combine_signals(span.kind, signals | read_query_signals(span, answers.get(span.query)))
            for span, signals in spans
        ]
