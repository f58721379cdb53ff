"""Scores a finished answer: its claims, JSON fields and premises. With `abstain`, it also edits it."""

import asyncio
from typing import Literal, NamedTuple, NotRequired

from typing_extensions import TypedDict

from calibration_artifacts.combiners import Signal, SpanKind
from groundsteer.api.claim_report import ClaimReport
from groundsteer.steering.plan import SteeringPlan
from groundsteer.text.inflection import is_plural
from groundsteer.text.object_extraction import find_object_mentions
from groundsteer.text.yes_no import strip_reasoning
from groundsteer.verification.answer import Answer, PromptContext
from groundsteer.verification.fields import FieldReport, ScoredDocument, apply_document_edits, find_documents
from groundsteer.verification.scorer import RunQueries, SpanScorer
from groundsteer.verification.signals import Signals, TokenTable
from groundsteer.verification.spans import TEXT_PREMISE, Span, build_object_span, build_premise_spans

FieldSkipReason = Literal["no_image", "no_json", "incomplete"]
# A longer answer is parsed and tagged on a thread, so that it does not delay other requests.
MAX_INLINE_CHARACTERS = 2000


class PremiseReport(TypedDict):
    """An object, or text, that the user's question takes for granted."""

    text: str
    p_absent: float | None


class AbstainReport(TypedDict):
    # The number of tokens in the removed values, or in the replaced answer.
    active_tokens: int
    # Their pointers refer to the answer before it was edited.
    removed: list[FieldReport]
    # Above the threshold, but required by the schema.
    kept: list[FieldReport]
    # The premise because of which the answer was replaced.
    premise: NotRequired[str]


class ScoredAnswer(NamedTuple):
    # The answer to deliver.
    answer: Answer
    is_calibrated: bool
    # Those that have a score.
    claims: list[ClaimReport]
    has_unscored_claim: bool
    premises: list[PremiseReport]
    fields: list[FieldReport]
    fields_skipped: FieldSkipReason | None
    abstain: AbstainReport | None


def _build_refusal(premise: str) -> str:
    if premise == TEXT_PREMISE:
        return "No text is visible in the image."
    return f"The {premise} {'are' if is_plural(premise.lower()) else 'is'} not visible in the image."


def _find_answer_mentions(content: str) -> list[tuple[int, int]]:
    """Return the offsets of the asserted objects. Without a parser, `content` includes the reasoning."""
    answer = strip_reasoning(content)
    offset = content.rfind(answer)
    return [(offset + mention.start, offset + mention.stop) for mention in find_object_mentions(answer)]


class AnswerScorer:
    """Scores one choice. `probe_claims` are those that the profile's probes found in its content."""

    def __init__(
        self,
        plan: SteeringPlan,
        context: PromptContext,
        answer: Answer,
        tokens: TokenTable,
        probe_claims: list[ClaimReport],
        is_finished: bool,
    ) -> None:
        assert plan.scoring
        self.plan, self.options, self.context = plan, plan.scoring, context
        self.answer, self.tokens, self.is_finished = answer, tokens, is_finished
        self.probe_claims = probe_claims
        self.documents: list[ScoredDocument] = []
        self.premise_spans: dict[str, Span] = {}
        self.claim_spans: list[Span] = []

    @property
    def can_replace_answer(self) -> bool:
        """A sentence cannot take the place of JSON, a tool call or the output of a grammar."""
        is_structured = self.documents or self.answer.tool_calls or self.context.content_schema is not None
        return self.options.abstain_threshold is not None and not is_structured

    def _collect_spans(self) -> list[tuple[Span, Signals]]:
        """Return the spans of the premises, the fields and the claims, in that order."""
        plan, content = self.plan, self.answer.content
        if self.options.scores_fields:
            self.documents = find_documents(self.answer, self.context, self.is_finished)
        if not plan.has_image:
            return []
        if plan.claims or self.can_replace_answer:
            self.premise_spans = build_premise_spans(self.context.question)
        if plan.claims and not plan.streams_claims:
            offsets = (
                [(claim["start"], claim["end"]) for claim in self.probe_claims]
                if self.options.has_claim_probes
                else _find_answer_mentions(content)
            )
            self.claim_spans = [
                build_object_span(SpanKind.CLAIM, content[start:end], start, end) for start, end in offsets
            ]
        locations = self.tokens.locate_spans(content, self.claim_spans, is_tool_call=False)
        return [
            *(
                (span, {Signal.BLANK_IMAGE: float(self.context.are_images_blank)})
                for span in self.premise_spans.values()
            ),
            *(entry for document in self.documents for entry in document.read_signals(self.tokens)),
            *(
                (span, self.tokens.read_signals(span, tokens))
                for span, tokens in zip(self.claim_spans, locations)
            ),
        ]

    async def score(self, run_queries: RunQueries) -> ScoredAnswer:
        """Score every span, in one batch of queries, and apply `abstain`."""
        is_long = len(self.tokens.text) > MAX_INLINE_CHARACTERS
        spans = await asyncio.to_thread(self._collect_spans) if is_long else self._collect_spans()
        scorer = SpanScorer(self.options.combiners, self.options.verify, run_queries)
        scores = await scorer.score_spans(spans)
        is_calibrated = scorer.is_calibrated and bool(self.options.combiners or self.options.has_claim_probes)
        if is_long:
            return await asyncio.to_thread(self._build_result, scores, is_calibrated)
        return self._build_result(scores, is_calibrated)

    def _build_result(self, all_scores: list[float | None], is_calibrated: bool) -> ScoredAnswer:
        scores, content = iter(all_scores), self.answer.content
        premises = [PremiseReport(text=name, p_absent=next(scores)) for name in self.premise_spans]
        for document in self.documents:
            document.consume_scores(scores)
        claims = [
            ClaimReport(text=content[span.start : span.end], start=span.start, end=span.end, p_absent=score)
            for span, score in zip(self.claim_spans, scores)
            if score is not None
        ]
        answer, abstain = self.answer, None
        if (threshold := self.options.abstain_threshold) is not None:
            answer, abstain = self._abstain(threshold, premises)
        return ScoredAnswer(
            answer,
            is_calibrated,
            self.probe_claims if self.plan.streams_claims else claims,
            len(claims) < len(self.claim_spans),
            premises,
            [report for document in self.documents for report in document.build_reports()],
            self._get_field_skip_reason(),
            abstain,
        )

    def _abstain(self, threshold: float, premises: list[PremiseReport]) -> tuple[Answer, AbstainReport]:
        report = AbstainReport(active_tokens=0, removed=[], kept=[])
        premise = max(premises, key=lambda premise: premise["p_absent"] or 0, default=None)
        if self.can_replace_answer and premise and (premise["p_absent"] or 0) > threshold:
            report.update({"active_tokens": len(self.tokens.end_offsets), "premise": premise["text"]})
            return Answer(_build_refusal(premise["text"])), report
        for document in self.documents:
            removed, kept = document.abstain(threshold)
            report["removed"] += removed
            report["kept"] += kept
            report["active_tokens"] += document.count_removed_tokens()
        return apply_document_edits(self.answer, self.documents), report

    def _get_field_skip_reason(self) -> FieldSkipReason | None:
        if not self.plan.has_image:
            return "no_image"
        if not self.documents:
            return "no_json"
        return None if all(scored.document.is_complete for scored in self.documents) else "incomplete"
