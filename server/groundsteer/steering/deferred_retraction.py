"""Runs a `RetractionController` only on the sentences that have a flagged word.

Most sentences have none. Their tokens are collected, and committed together when the sentence ends. The
rollbacks are the same as if the controller had read every token.
"""

import math
import time
from functools import cached_property

import numpy as np
from scipy.special import logit

from calibration_artifacts.profile import RISK_SCALE
from groundsteer.steering.claims import ABSENT_COLUMN, CLAIM_COLUMN
from groundsteer.steering.retraction import MAX_UNCOMMITTED_TOKENS, RetractionController, Rollback

# Covers the rounding between a risk and its `p_absent`.
RISK_MARGIN = 1e-6


class StepValues:
    """The gate values of one engine step, [num_logits, NUM_GATE_VALUES]."""

    def __init__(self, gate_values: np.ndarray) -> None:
        self.gate_values, self.time = gate_values, time.monotonic()

    @cached_property
    def claim_risks(self) -> list[float]:
        """By row: the absence risk of the previous token, or -inf if that names no object."""
        is_object = self.gate_values[:, CLAIM_COLUMN] > 0
        return np.where(is_object, self.gate_values[:, ABSENT_COLUMN], -np.inf).tolist()


class DeferredRetraction:
    def __init__(self, controller: RetractionController, max_delay_seconds: float = math.inf) -> None:
        """The controller reads a token once it has been deferred for `max_delay_seconds`."""
        self.controller, self.max_delay_seconds = controller, max_delay_seconds
        policy, delimiters = controller.policy, controller.delimiters
        self.max_risk = (
            RISK_SCALE * float(logit(policy.threshold)) - RISK_MARGIN if policy.retries else math.inf
        )
        self.delimiter_ids = delimiters.start_token_ids | delimiters.end_token_ids
        self.sentence_end_ids = controller.vocabulary.sentence_end_ids
        self.deferred_ids: list[int] = []
        self.deferred_values: list[np.ndarray] = []
        # True from a flagged word or a reasoning delimiter to the end of its sentence.
        self.reads_every_token = controller.is_reasoning
        # The deferred tokens are read at this time or count. None is deferred before the first commit.
        self.deadline, self.max_deferred_tokens = math.inf, 0

    def add_token(self, token_id: int, step: StepValues, row: int, is_last: bool) -> Rollback | None:
        """See `RetractionController.add_token`. `row` is the token's index in `step`."""
        token_ids, values = self.deferred_ids, step.gate_values[row]
        if self.reads_every_token or step.claim_risks[row] > self.max_risk or token_id in self.delimiter_ids:
            self.read_deferred_tokens()
            rollback = self.controller.add_token(token_id, values, is_last)
            is_sentence_end = not rollback and token_id in self.sentence_end_ids
            self.reads_every_token = not (is_sentence_end and self.controller.is_idle)
            return rollback
        if is_last:
            if token_ids:
                self._skip_deferred_tokens()
            return self.controller.add_token(token_id, values, is_last)
        token_ids.append(token_id)
        self.deferred_values.append(values)
        if token_id in self.sentence_end_ids:
            self._skip_deferred_tokens()
        elif step.time > self.deadline or len(token_ids) >= self.max_deferred_tokens:
            self.read_deferred_tokens()
        return None

    def _skip_deferred_tokens(self) -> None:
        self.controller.skip_tokens(self.deferred_ids, self.deferred_values)
        self._clear_deferred_tokens()

    def read_deferred_tokens(self) -> None:
        """Pass the deferred tokens to the controller. None is flagged, so none causes a rollback."""
        for token_id, values in zip(self.deferred_ids, self.deferred_values):
            self.controller.add_token(token_id, values, is_last=False)
        self._clear_deferred_tokens()

    def _clear_deferred_tokens(self) -> None:
        self.deferred_ids.clear()
        self.deferred_values.clear()
        self.deadline = time.monotonic() + self.max_delay_seconds
        if num_committed_tokens := self.controller.num_committed_tokens:
            num_uncommitted_tokens = len(self.controller.token_ids) - num_committed_tokens
            self.max_deferred_tokens = MAX_UNCOMMITTED_TOKENS - num_uncommitted_tokens
