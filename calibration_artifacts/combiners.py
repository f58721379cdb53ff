"""Logistic models that combine a span's signals into the probability that the image does not support it."""

import math
from collections.abc import Mapping, Sequence
from enum import StrEnum

from pydantic import ConfigDict

from calibration_artifacts.settings import StrictModel


class SpanKind(StrEnum):
    CLAIM = "claim"  # an object that prose asserts
    TAG = "tag"  # a JSON string that names an object
    BOOLEAN = "boolean"  # a JSON true or false
    ATTRIBUTE = "attribute"  # a count, or other words in lower case, such as a colour or an activity
    VALUE = "value"  # any other JSON string or number
    PREMISE = "premise"  # an object that a question takes for granted
    TEXT_PREMISE = "text_premise"  # the text that a question takes for granted


class Signal(StrEnum):
    """A higher value means that an error is more probable. A probe's value is its log-odds."""

    ABSENCE_PROBE = "absence_probe"  # at the span's last token
    FIELD_PROBE = "field_probe"  # the mean over the span's tokens
    SURPRISAL = "surprisal"  # the log of the tokens' mean negative logprob
    QUERY = "query"  # the log-odds that the answer to the verification query contradicts the span
    QUERY_PROBE = "query_probe"  # at the hidden state that answers the query
    BLANK_IMAGE = "blank_image"  # 1 if every image is blank, and else 0


QUERY_SIGNALS = frozenset({Signal.QUERY, Signal.QUERY_PROBE})


class Combiner(StrictModel):
    # Enum keys are strings in a profile's JSON.
    model_config = ConfigDict(strict=False)

    bias: float
    weights: dict[Signal, float]

    def compute_probability(self, signals: Mapping[Signal, float]) -> float:
        log_odds = self.bias + sum(weight * signals[signal] for signal, weight in self.weights.items())
        return (1 + math.tanh(log_odds / 2)) / 2


type Combiners = Mapping[SpanKind, Sequence[Combiner]]


def select_combiner(combiners: Sequence[Combiner], signals: Mapping[Signal, float]) -> Combiner | None:
    """Return the combiner that uses the most of `signals` and needs no other. The earlier wins a tie."""
    usable = (combiner for combiner in combiners if combiner.weights.keys() <= signals.keys())
    return max(usable, key=lambda combiner: len(combiner.weights), default=None)
