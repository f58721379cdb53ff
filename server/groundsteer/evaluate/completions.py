"""Extracts what the metrics need from a chat completion response."""

import math
import re
from dataclasses import dataclass, field
from typing import Self

from groundsteer.datasets.class_lexicon import ClassLexicon
from groundsteer.datasets.images import ImageRecord
from groundsteer.datasets.prompt_suite import PromptCase
from groundsteer.datasets.questions import Question
from groundsteer.evaluate.metrics import Answer, Caption, ReportedClaim
from groundsteer.evaluate.response_types import ChatResponseJson, ChoiceJson, ClaimJson, TraceEntryJson


def _split_into_tokens(text: str, choice: ChoiceJson, trace: list[TraceEntryJson]) -> list[str]:
    """Return token texts that concatenate to `text`."""
    entries = trace or (choice.get("logprobs") or {}).get("content") or []
    token_texts = [entry["token"] for entry in entries]
    # Logprobs include the end-of-turn token's text. If the tokens still differ from `text`, use words.
    candidates = (token_texts, [*token_texts[:-1], ""], re.findall(r"\s*\S+|\s+", text))
    return next(candidate for candidate in candidates if "".join(candidate) == text)


def _extract_risks(trace: list[TraceEntryJson]) -> dict[str, list[float]]:
    risks: dict[str, list[float]] = {}
    for index, entry in enumerate(trace):
        for method, gate_values in entry.items():
            if isinstance(gate_values, dict) and gate_values.get("risk") is not None:
                risks.setdefault(method, [math.nan] * len(trace))[index] = gate_values["risk"]
        if index and (previous_risk := entry.get("previous_risk")) is not None:
            risks.setdefault("hindsight", [math.nan] * len(trace))[index - 1] = previous_risk
    return risks


def _parse_scored_claims(claims: list[ClaimJson]) -> list[ReportedClaim]:
    return [
        ReportedClaim(claim["text"], claim["start"], claim["end"], claim["p_absent"])
        for claim in claims
        if claim["p_absent"] is not None
    ]


@dataclass
class Completion:
    """One generated text. For a tool call, `text` is the call's arguments."""

    text: str
    # False if `max_tokens` truncated the text.
    finished: bool = True
    token_count: int | None = None
    token_texts: list[str] = field(default_factory=list)
    risks: dict[str, list[float]] = field(default_factory=dict)
    claims: list[ReportedClaim] | None = None
    retraction_count: int | None = None
    log_loss: float | None = None

    @classmethod
    def from_response(cls, response: ChatResponseJson) -> Self:
        """Parse the first choice of `response`."""
        choice = response["choices"][0]
        message, report = choice["message"], choice.get("steering") or {}
        tool_calls, trace, claims = message.get("tool_calls"), report.get("trace") or [], report.get("claims")
        text = (tool_calls[0]["function"]["arguments"] if tool_calls else message.get("content")) or ""
        token_texts = _split_into_tokens(text, choice, trace)
        return cls(
            text,
            finished=choice.get("finish_reason") != "length",
            token_count=(response.get("usage") or {}).get("completion_tokens"),
            token_texts=token_texts,
            risks=_extract_risks(trace) if token_texts == [entry["token"] for entry in trace] else {},
            claims=None if claims is None else _parse_scored_claims(claims),
            retraction_count=report.get("methods", {}).get("retract", {}).get("retractions"),
        )

    def to_caption(self, image: ImageRecord, lexicon: ClassLexicon, image_index: int = 0) -> Caption:
        """Pair this completion with the labels of `image`."""
        unknown_classes = frozenset(
            name for name in lexicon.find_classes(self.text) if image.has_class(name, lexicon) is None
        )
        present_classes = image.get_present_classes(lexicon)
        return Caption(
            present_classes, self.token_texts, self.risks, self.claims, unknown_classes, image_index
        )


@dataclass
class CompletionSet:
    """All completions and answers of one setting."""

    by_case: dict[PromptCase, Completion] = field(default_factory=dict)
    by_question: dict[Question, Answer] = field(default_factory=dict)

    def get_answers(self, questions: list[Question]) -> list[Answer]:
        """Return the answers to `questions`, in the same order."""
        return [self.by_question[question] for question in questions]
