"""Parses a client's `steering` object, and defines the resolved parameters that one request runs with."""

import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from pydantic import ValidationError

from calibration_artifacts.combiners import Combiners
from calibration_artifacts.errors import UserError
from calibration_artifacts.settings import Steering
from groundsteer.steering.request_args import RetractionPolicy, SteeringArgs
from steering_kernels import layout
from steering_kernels.methods import (
    ABSENT,
    CLAIM,
    GATES,
    METHODS,
    QUERY,
    READ_ONLY_GATES,
    RERANKING_METHODS,
    Action,
)

# MGAP's gate is continuous; a token counts as active when γ δ is above this.
MGAP_ACTIVE_THRESHOLD = 0.1
# Large enough to saturate tanh, small enough that its product with an entropy is finite in float32.
MAX_LAMBDA = 1e30
# A gate is evaluated if its threshold is finite. No risk exceeds this one, so the gate never opens.
READ_ONLY_THRESHOLD = 1.0
# The `profile` label of the metrics on a server without a profile.
NO_PROFILE_LABEL = "none"
ALPHA_COLUMNS = frozenset({*map(layout.get_alpha_column, GATES), layout.MGAP_ALPHA})


class SettingsError(UserError):
    """The request field `parameter` has an invalid value."""

    def __init__(self, parameter: str, message: str) -> None:
        super().__init__(f"{parameter}: {message}")
        self.parameter = parameter


def parse_steering(value: object) -> Steering | None:
    """Validate the JSON value of the `steering` field. Return None for `false`, which is unsteered."""
    if not isinstance(value, bool | dict):
        raise SettingsError("steering", "must be true, false or an object")
    try:
        return None if value is False else Steering.model_validate({} if value is True else value)
    except ValidationError as error:
        first_error = error.errors()[0]
        parameter = ".".join(["steering", *(str(part)[:60] for part in first_error["loc"])])
        raise SettingsError(parameter, first_error["msg"].removeprefix("Value error, ")) from None


@dataclass(frozen=True)
class ScoringOptions:
    """How a finished answer is scored."""

    reports_fields: bool
    verify: bool | None
    # None unless `abstain` runs.
    abstain_threshold: float | None
    has_claim_probes: bool
    combiners: Combiners

    @property
    def scores_fields(self) -> bool:
        return self.reports_fields or self.abstain_threshold is not None


def build_read_only_row(gates: Iterable[str] = (), first_position: int = 0) -> list[float]:
    """Return a row of `request_params` that evaluates `gates` and steers nothing."""
    row = layout.create_disabled_row()
    row[layout.FIRST_POSITION] = first_position
    for gate in gates:
        row[layout.get_threshold_column(gate)] = READ_ONLY_THRESHOLD
    return row


@dataclass(frozen=True)
class SteeringPlan:
    """One request's steering settings, resolved against a profile."""

    # None on a server without a profile.
    profile: str | None
    methods: tuple[str, ...]
    # The request's row of `request_params`. FIRST_POSITION is relative to the last prompt position, and
    # the rank range to the start of the profile's basis.
    params_row: tuple[float, ...]
    # The profile's content hash, by which a worker finds its slot.
    digest: str = ""
    # A hash of the settings that change the KV cache; None if there are none.
    cache_key: str | None = None
    settings_label: str = "custom"
    trace: bool = False
    hindsight: bool = False
    claims: bool = False
    # Set if the claim probes are evaluated, to report claims or to retract them.
    retraction_policy: RetractionPolicy | None = None
    # Why retraction is disabled for this request.
    skip_reason: str | None = None
    has_image: bool = True
    # Whether the first generated token is reasoning.
    starts_in_reasoning: bool = False
    has_unbounded_reasoning: bool = False
    # Set if the request asks for claims, fields or abstention.
    scoring: ScoringOptions | None = None

    @property
    def profile_label(self) -> str:
        return self.profile or NO_PROFILE_LABEL

    @property
    def streams_claims(self) -> bool:
        """Whether the probes alone score the claims. Otherwise the finished answer is scored."""
        return bool(
            self.claims and self.scoring and self.scoring.has_claim_probes and not self.scoring.verify
        )

    @property
    def needs_logprobs(self) -> bool:
        if not (self.scoring and self.has_image):
            return False
        return self.scoring.scores_fields or not self.streams_claims

    @property
    def may_edit_answer(self) -> bool:
        return bool(self.scoring and self.scoring.abstain_threshold is not None and self.has_image)

    def build_query_plan(self) -> "SteeringPlan":
        """Return the plan of this request's verification queries, which are unsteered."""
        return SteeringPlan(
            self.profile, (), tuple(build_read_only_row([QUERY] * bool(self.digest))), self.digest
        )

    def build_prefill_plan(self, num_tokens: int) -> "SteeringPlan":
        """Return a plan that reads the probes at the last `num_tokens` prompt tokens and the one before."""
        row = build_read_only_row(READ_ONLY_GATES if self.digest else (), -num_tokens)
        return SteeringPlan(self.profile, (), tuple(row), self.digest)

    @property
    def has_incremental_report(self) -> bool:
        """Whether any streamed chunk can carry a report. If not, only a choice's last chunk does."""
        return self.trace or self.claims

    def build_args(self, tracking_id: int | None = None) -> SteeringArgs:
        """Return the arguments that the scheduler and the worker need."""
        return SteeringArgs(
            self.params_row,
            self.digest,
            self.cache_key,
            self.retraction_policy,
            self.starts_in_reasoning,
            tracking_id,
        )

    def with_claims(self) -> Self:
        """Return a copy that also evaluates the claim probes."""
        row = list(self.params_row)
        for probe in (CLAIM, ABSENT):
            row[layout.get_threshold_column(probe)] = READ_ONLY_THRESHOLD
        return replace(
            self, params_row=tuple(row), retraction_policy=self.retraction_policy or RetractionPolicy()
        )

    def as_read_only(self) -> Self:
        """Return a copy that evaluates the same gates, with every alpha 0, and cannot retract or abstain."""
        row = tuple(0.0 if column in ALPHA_COLUMNS else value for column, value in enumerate(self.params_row))
        return replace(
            self,
            params_row=row,
            cache_key=None,
            settings_label="watch",
            retraction_policy=self.retraction_policy and RetractionPolicy(),
            scoring=self.scoring and replace(self.scoring, abstain_threshold=None),
        )

    def skip_retraction(self, reason: str) -> Self:
        """Return a copy without retraction, for a parser that cannot roll back (a grammar or tool call)."""
        if not (self.retraction_policy and self.retraction_policy.retries):
            return self
        return replace(self, retraction_policy=self.retraction_policy._replace(retries=0), skip_reason=reason)

    def skip_for_reasoning(self) -> Self:
        """Return a copy without retraction or re-ranking, for reasoning that has no single end token.

        The start of the answer cannot be located in such a completion.
        """
        row = list(self.params_row)
        for method in RERANKING_METHODS:
            column = layout.get_threshold_column(method)
            row[column] = max(row[column], READ_ONLY_THRESHOLD)
        return replace(self.skip_retraction("reasoning"), params_row=tuple(row), has_unbounded_reasoning=True)

    def get_active_mask(self, method: str, gate_values: list[list[float]]) -> list[bool]:
        """Return whether each token opened the gate, by repeating the kernels' float32 comparison.

        It uses lists because a streamed trace passes one token at a time, for which NumPy is slower.
        """
        action = METHODS[method].action
        if action is Action.PROJECT:
            lambda_ = self.params_row[layout.MGAP_LAMBDA]
            return [
                math.tanh(lambda_ * values[layout.ENTROPY]) * values[layout.DELTA] > MGAP_ACTIVE_THRESHOLD
                for values in gate_values
            ]
        if action is Action.RETRACT:
            return [values[layout.RETRACTIONS] > 0 for values in gate_values]
        column = layout.get_risk_column(method)
        threshold = array("f", [self.params_row[layout.get_threshold_column(method)]])[0]
        return [values[column] > threshold for values in gate_values]
