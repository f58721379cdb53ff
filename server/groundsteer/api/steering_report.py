"""The `steering` object of a response. The TypedDicts are also components of the OpenAPI schema."""

import math
from collections.abc import Mapping
from typing import NamedTuple, NotRequired, cast

from typing_extensions import TypedDict

from groundsteer.api import metrics
from groundsteer.api.claim_report import ClaimReport, ClaimReporter, SkipReason
from groundsteer.api.scoring_report import (
    AbstainReport,
    AnswerScorer,
    FieldSkipReason,
    PremiseReport,
    ScoredAnswer,
)
from groundsteer.steering.claims import compute_p_any_absent
from groundsteer.steering.outputs import SteeredRequest
from groundsteer.steering.plan import SteeringPlan
from groundsteer.verification.answer import Answer, PromptContext
from groundsteer.verification.fields import FieldReport
from groundsteer.verification.scorer import RunQueries
from groundsteer.verification.signals import TokenTable
from steering_kernels import layout
from steering_kernels.methods import HINDSIGHT, METHODS, Action


class GateTrace(TypedDict):
    risk: float | None
    active: bool


class MgapTrace(TypedDict):
    entropy: float | None
    delta: float | None
    beta: float | None
    active: bool


class RetractTrace(TypedDict):
    active: bool


_TRACE_TYPES = {Action.PROJECT: MgapTrace, Action.RETRACT: RetractTrace}
TokenTrace = TypedDict(  # type: ignore[misc]
    "TokenTrace",
    {"token": str, "previous_risk": NotRequired[float | None]}
    | {name: NotRequired[_TRACE_TYPES.get(method.action, GateTrace)] for name, method in METHODS.items()},
)


class MethodReport(TypedDict):
    active_tokens: int
    mean_beta: NotRequired[float | None]
    retractions: NotRequired[int]
    skipped: NotRequired[str]


class SteeringReport(TypedDict, total=False):
    """A stream's last chunk has the totals. Each chunk may carry new `trace` entries and `claims`."""

    profile: str | None
    tokens: int
    methods: dict[str, MethodReport | AbstainReport]
    # Whether every probability in the report comes from a model that was fitted for the served model.
    calibrated: bool
    claims: list[ClaimReport]
    # None, with the reason in `claims_skipped`, unless the whole answer was checked.
    p_any_absent: float | None
    claims_skipped: SkipReason
    premises: list[PremiseReport]
    fields: list[FieldReport]
    fields_skipped: FieldSkipReason
    trace: list[TokenTrace]


def _get_abstain_report(report: SteeringReport) -> Mapping[str, object]:
    return report["methods"].get("abstain", {}) if "methods" in report else {}


def is_answer_replaced(report: SteeringReport) -> bool:
    """Return whether `abstain` replaced the whole answer, because of a false premise."""
    return "premise" in _get_abstain_report(report)


def is_answer_edited(report: SteeringReport) -> bool:
    return is_answer_replaced(report) or bool(_get_abstain_report(report).get("removed"))


class ReportedPrompt(NamedTuple):
    """A prompt whose choices get a report."""

    request: SteeredRequest
    context: PromptContext
    run_queries: RunQueries


def _replace_non_finite(value: float) -> float | None:
    """Return None for NaN or infinity, which an overflow in the model produces and JSON cannot encode."""
    return value if math.isfinite(value) else None


def _build_method_report(plan: SteeringPlan, method: str, gate_values: list[list[float]]) -> MethodReport:
    report = MethodReport(active_tokens=sum(plan.get_active_mask(method, gate_values)))
    action = METHODS[method].action
    if action is Action.PROJECT:
        beta_sum = sum(row[layout.BETA] for row in gate_values)
        report["mean_beta"] = _replace_non_finite(beta_sum / max(1, len(gate_values)))
    if action is Action.RETRACT:
        report["retractions"] = int(sum(row[layout.RETRACTIONS] for row in gate_values))
        if plan.skip_reason:
            report["skipped"] = plan.skip_reason
    if action is Action.RERANK and plan.has_unbounded_reasoning:
        report["skipped"] = "reasoning"
    return report


def _get_trace_columns(method: str) -> dict[str, int]:
    """Map each numeric key of `method`'s trace to its column in a token's gate values."""
    if METHODS[method].action is Action.PROJECT:
        return {"entropy": layout.ENTROPY, "delta": layout.DELTA, "beta": layout.BETA}
    return {"risk": layout.get_risk_column(method)} if METHODS[method].has_rules else {}


def _build_trace(
    plan: SteeringPlan, gate_values: list[list[float]], token_texts: list[str]
) -> list[TokenTrace]:
    entries: list[dict[str, object]] = [{"token": text} for text in token_texts]
    for method in plan.methods:
        columns = _get_trace_columns(method)
        for entry, row, is_active in zip(entries, gate_values, plan.get_active_mask(method, gate_values)):
            method_trace = {key: _replace_non_finite(row[column]) for key, column in columns.items()}
            method_trace["active"] = is_active
            entry[method] = method_trace
    if plan.hindsight:
        for entry, row in zip(entries, gate_values):
            entry["previous_risk"] = _replace_non_finite(row[layout.get_risk_column(HINDSIGHT)])
    # TokenTrace's keys are computed from METHODS, so mypy cannot check them.
    return cast("list[TokenTrace]", entries)


class ChoiceReporter:
    """Builds one choice's report, either at once or chunk by chunk."""

    def __init__(self, prompt: ReportedPrompt, index: int, hides_reasoning: bool = False) -> None:
        plan = self.plan = prompt.request.plan
        self.prompt, self.choice = prompt, prompt.request.choices[index]
        self.delimiters, self.hides_reasoning = prompt.request.delimiters, hides_reasoning
        self.is_reasoning = plan.starts_in_reasoning
        self.num_reported_tokens = self.num_reported_chars = 0
        # The index of the first token after any reasoning.
        self.answer_start = 0
        self.claim_reporter = ClaimReporter(
            plan.has_image, bool(plan.scoring and plan.scoring.has_claim_probes)
        )

    def build_report(self, added_content: str | None, finished: bool) -> SteeringReport:
        """Return the trace and the claims of the chunk that adds `added_content`."""
        plan, report = self.plan, SteeringReport()
        if not (plan.has_incremental_report or (finished and plan.scoring)):
            return report
        token_texts, gate_values = self._consume_delivered_tokens(finished)
        if plan.trace:
            report["trace"] = _build_trace(plan, gate_values, token_texts)
        if plan.claims:
            claims = self.claim_reporter.take_claims(self.choice.text, added_content or "", finished)
            if plan.streams_claims and (claims or finished):
                report["claims"] = claims
        return report

    async def finish(self, added_content: str | None, answer: Answer) -> tuple[SteeringReport, Answer]:
        """Return the last chunk's report, which has the totals, and `answer` as `abstain` leaves it."""
        plan, gate_values = self.plan, self.choice.get_gate_values()
        report = SteeringReport(
            profile=plan.profile,
            tokens=len(gate_values),
            methods={method: _build_method_report(plan, method, gate_values) for method in plan.methods},
        )
        report.update(self.build_report(added_content, finished=True))
        if not plan.scoring:
            return report, answer
        start, is_finished = self.answer_start, self.choice.finish_reason == "stop"
        tokens = TokenTable(
            self.choice.get_token_texts()[start:], self.choice.logprobs[start:], gate_values[start:]
        )
        probe_claims = self.claim_reporter.reported_claims
        scorer = AnswerScorer(plan, self.prompt.context, answer, tokens, probe_claims, is_finished)
        scored = await scorer.score(self.prompt.run_queries)
        metrics.record_scores(plan, scored)
        self._add_scores(report, scored)
        return report, scored.answer

    def _add_scores(self, report: SteeringReport, scored: ScoredAnswer) -> None:
        plan = self.plan
        report["calibrated"] = scored.is_calibrated
        if scored.abstain:
            report["methods"]["abstain"] = scored.abstain
        if plan.scoring and plan.scoring.reports_fields:
            report["fields"] = scored.fields
            if scored.fields_skipped:
                report["fields_skipped"] = scored.fields_skipped
        if plan.claims or scored.premises:
            report["premises"] = scored.premises
        # A trace and a claim's offsets describe the generated text, which an edit replaces.
        if is_edited := is_answer_edited(report):
            report.pop("trace", None)
        if not plan.claims:
            return
        if is_edited or not plan.streams_claims:
            report["claims"] = [] if is_edited else scored.claims
        skip_reason = "abstained" if is_edited else self.claim_reporter.get_skip_reason(bool(scored.claims))
        if skip_reason := skip_reason or ("incomplete" if scored.has_unscored_claim else None):
            report.update({"p_any_absent": None, "claims_skipped": skip_reason})
        else:
            claims = ((claim["text"], claim["p_absent"]) for claim in scored.claims)
            report["p_any_absent"] = compute_p_any_absent(claims)

    def _consume_delivered_tokens(self, finished: bool) -> tuple[list[str], list[list[float]]]:
        """Return the texts and gate values of the unreported tokens whose text the client has received.

        vLLM buffers text that could begin a stop string, and truncates it if the stop string matches.
        """
        token_texts, gate_values = self.choice.get_token_texts(), self.choice.get_gate_values()
        start, visible_texts = self.num_reported_tokens, []
        for token_id, token_text, row in zip(
            self.choice.tokens[start:], token_texts[start:], gate_values[start:]
        ):
            num_unreported_chars = len(self.choice.text) - self.num_reported_chars
            if len(token_text) > num_unreported_chars and not finished:
                break
            was_reasoning = self.is_reasoning
            self.is_reasoning = self.delimiters.advance(was_reasoning, token_id)
            is_reasoning = was_reasoning or self.is_reasoning
            is_hidden = self.hides_reasoning and (is_reasoning or self.plan.has_unbounded_reasoning)
            visible_texts.append("" if is_hidden else token_text[: max(0, num_unreported_chars)])
            self.num_reported_tokens += 1
            if is_reasoning:
                self.answer_start = self.num_reported_tokens
            self.num_reported_chars += len(token_text)
            if self.plan.claims:
                self.claim_reporter.add_token(token_text, row, is_reasoning)
        return visible_texts, gate_values[start : self.num_reported_tokens]
