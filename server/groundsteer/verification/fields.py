"""Scores the JSON values in an answer, and removes those above a threshold."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NotRequired

from pydantic import JsonValue
from typing_extensions import TypedDict

from groundsteer.steering.claims import compute_p_any_absent
from groundsteer.text.json_edits import Edit, apply_edits
from groundsteer.text.json_spans import JsonDocument, JsonNode, Scalar, parse_json_documents, parse_json_value
from groundsteer.text.yes_no import strip_reasoning
from groundsteer.verification.abstention import is_edited, select_edits
from groundsteer.verification.answer import Answer, PromptContext
from groundsteer.verification.signals import Signals, TokenTable
from groundsteer.verification.spans import Span, build_field_spans


class FieldReport(TypedDict):
    """A JSON value, and the probability that the image does not support it."""

    pointer: str
    value: Scalar
    p_error: float | None
    # The index of the tool call whose arguments hold it.
    tool_call: NotRequired[int]
    # The index of its JSON document, if the content has several.
    document: NotRequired[int]


@dataclass
class ScoredDocument:
    """A JSON document in the content or, if `tool_call` is not None, in that tool call's arguments."""

    text: str
    document: JsonDocument
    schema: JsonValue
    tool_call: int | None = None
    index: int | None = None
    # A leaf has several spans if it is prose.
    spans: list[tuple[JsonNode, Span]] = field(default_factory=list)
    locations: list[slice | None] = field(default_factory=list)
    p_errors: dict[JsonNode, float] = field(default_factory=dict)
    edits: dict[JsonNode, Edit] = field(default_factory=dict)

    def read_signals(self, tokens: TokenTable) -> list[tuple[Span, Signals]]:
        """Build `spans`, and return each with the signals of its tokens."""
        leaves = self.document.get_leaves()
        self.spans = [(leaf, span) for leaf in leaves for span in build_field_spans(self.text, leaf)]
        spans = [span for _, span in self.spans]
        self.locations = tokens.locate_spans(self.text, spans, is_tool_call=self.tool_call is not None)
        return [(span, tokens.read_signals(span, location)) for span, location in zip(spans, self.locations)]

    def consume_scores(self, scores: Iterator[float | None]) -> None:
        """Take one of `scores` for each of `spans`. A leaf with an unscored span stays unscored."""
        for leaf, group in groupby(self.spans, key=lambda entry: entry[0]):
            leaf_scores = [(span.query, next(scores)) for _, span in group]
            known_scores = [(query, score) for query, score in leaf_scores if score is not None]
            if len(known_scores) == len(leaf_scores):
                self.p_errors[leaf] = compute_p_any_absent(known_scores)

    def abstain(self, threshold: float) -> tuple[list[FieldReport], list[FieldReport]]:
        """Set `edits`. Return the values that they remove, and those above `threshold` that must stay."""
        flagged = [leaf for leaf, p_error in self.p_errors.items() if p_error > threshold]
        by_priority = sorted(flagged, key=lambda leaf: -self.p_errors[leaf])
        self.edits = (
            select_edits(self.document.root, by_priority, self.schema) if self.schema is not False else {}
        )
        return (
            [
                self._build_report(leaf, leaf)
                for leaf in self.document.get_leaves()
                if is_edited(leaf, self.edits)
            ],
            [self._build_report(leaf, leaf) for leaf in flagged if not is_edited(leaf, self.edits)],
        )

    def count_removed_tokens(self) -> int:
        return sum(
            tokens.stop - tokens.start
            for (leaf, _), tokens in zip(self.spans, self.locations)
            if tokens and is_edited(leaf, self.edits)
        )

    def build_reports(self) -> list[FieldReport]:
        """Return the values that remain after `edits`, with their pointers in the edited document."""
        root, leaves = self.document.root, self.document.get_leaves()
        if not self.edits:
            return [self._build_report(leaf, leaf) for leaf in leaves]
        edited = parse_json_value(apply_edits(self.text, root, self.edits), root.start, is_finished=True)
        assert edited
        kept_leaves = (leaf for leaf in leaves if not is_edited(leaf, self.edits))
        return [self._build_report(leaf, moved) for leaf, moved in zip(kept_leaves, edited.get_leaves())]

    def _build_report(self, leaf: JsonNode, located_leaf: JsonNode) -> FieldReport:
        report = FieldReport(pointer=located_leaf.pointer, value=leaf.value, p_error=self.p_errors.get(leaf))
        if self.tool_call is not None:
            report["tool_call"] = self.tool_call
        if self.index is not None:
            report["document"] = self.index
        return report


def find_documents(answer: Answer, context: PromptContext, is_finished: bool) -> list[ScoredDocument]:
    """Return the JSON documents of `answer`. `is_finished` is False if it was cut short."""
    content, schema = answer.content, context.content_schema
    # Only a schema shows that a bare string or number is JSON.
    whole = None if schema in (None, False) else parse_json_value(content, 0, is_finished)
    # Without a reasoning parser, the content includes the reasoning, which may hold drafts.
    parsed = [whole] if whole else parse_json_documents(content, content.rfind(strip_reasoning(content)))
    documents = [
        ScoredDocument(
            content, document, {} if schema is None else schema, None, index if parsed[1:] else None
        )
        for index, document in enumerate(parsed)
    ]
    for index, (name, arguments) in enumerate(answer.tool_calls):
        if document := parse_json_value(arguments):
            documents.append(ScoredDocument(arguments, document, context.tool_schemas.get(name, {}), index))
    return documents


def apply_document_edits(answer: Answer, documents: list[ScoredDocument]) -> Answer:
    """Return `answer` with the edits of its `documents`."""
    content, tool_calls = answer.content, list(answer.tool_calls)
    # From the end, so that the offsets of earlier documents stay valid.
    for scored in reversed(documents):
        if scored.tool_call is None:
            content = apply_edits(content, scored.document.root, scored.edits)
        else:
            arguments = apply_edits(scored.text, scored.document.root, scored.edits)
            tool_calls[scored.tool_call] = tool_calls[scored.tool_call]._replace(arguments=arguments)
    return Answer(content, tuple(tool_calls))
