"""Generates labelled spans for the combiners: claims, tags, booleans, JSON values and premises."""

import json
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from calibration_artifacts.combiners import Signal, SpanKind
from calibration_artifacts.fitting import normalize_states
from calibration_artifacts.profile import Profile
from groundsteer.calibrate.collector import Collector
from groundsteer.calibrate.labeling import read_yes_log_odds
from groundsteer.calibrate.prompts import CAPTION_PROMPTS
from groundsteer.datasets.attribute_questions import Attribute, build_attributes
from groundsteer.datasets.class_lexicon import ClassLexicon
from groundsteer.datasets.field_labels import (
    FieldRecord,
    ValueOutcome,
    build_extraction_prompt,
    classify_value,
)
from groundsteer.datasets.images import ImageRecord
from groundsteer.datasets.object_questions import (
    PremiseQuestion,
    build_premise_questions,
    build_tag_prompt,
    label_tag,
)
from groundsteer.datasets.questions import CAPTION_PROMPT
from groundsteer.prompt import Prompt, PromptKind
from groundsteer.steering.claims import ABSENT_COLUMN
from groundsteer.text.json_spans import JsonNode, parse_json_value
from groundsteer.text.object_extraction import find_object_mentions
from groundsteer.verification.signals import QueryAnswer, Signals, TokenTable, read_query_signals
from groundsteer.verification.spans import FIELD_PROBE_KINDS, Span, build_field_spans, build_object_span
from groundsteer.vllm_adapter.offline_engine import GenerationRequest, RecordedCompletion
from steering_kernels import layout
from steering_kernels.methods import ABSENT

ATTRIBUTE_PROMPT = "Fill in this JSON about the image: {keys}."
ATTRIBUTE_MAX_TOKENS = 56
CAPITALIZED_FRACTION = 0.25
# Annotators do not label every instance of a larger group.
MAX_LABELLED_COUNT = 4


@dataclass
class LabelledSpan:
    span: Span
    image_path: Path
    is_error: bool
    signals: Signals = field(default_factory=dict)
    # The `preprocessing` of the span's request, which its query repeats.
    preprocessing: str | None = None
    # The inputs of the field probe and of the query probe: [num_recorded_layers, hidden_size], normalized.
    field_states: Tensor | None = None
    query_states: Tensor | None = None


class _LabelledRequest(NamedTuple):
    request: GenerationRequest
    # Returns the spans of a completion's text that the labels decide, and whether each is an error.
    label_spans: Callable[[str], Iterator[tuple[Span, bool]]]


def _label_json(
    label_leaf: Callable[[JsonNode], bool | None],
) -> Callable[[str], Iterator[tuple[Span, bool]]]:
    def label_spans(text: str) -> Iterator[tuple[Span, bool]]:
        for leaf in document.get_leaves() if (document := parse_json_value(text)) else ():
            spans = build_field_spans(text, leaf)
            if len(spans) == 1 and (is_error := label_leaf(leaf)) is not None:
                yield spans[0], is_error

    return label_spans


def _build_document_request(record: FieldRecord, preprocessing: str | None) -> _LabelledRequest:
    def label_leaf(leaf: JsonNode) -> bool:
        return classify_value(record.fields[str(leaf.key)], leaf.value) is not ValueOutcome.CORRECT

    request = GenerationRequest(record.path, build_extraction_prompt(record), preprocessing=preprocessing)
    return _LabelledRequest(request, _label_json(label_leaf))


def _build_labelled_request(
    image: ImageRecord, properties: Mapping[str, object], expected: Mapping[str, object]
) -> _LabelledRequest:
    """Ask for an object with the schemas in `properties`, whose correct values are `expected`."""
    schema = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    text = ATTRIBUTE_PROMPT.format(keys=", ".join(properties))
    prompt = Prompt(PromptKind.JSON_SCHEMA, text, schema=json.dumps(schema), max_tokens=ATTRIBUTE_MAX_TOKENS)
    return _LabelledRequest(
        GenerationRequest(image.path, prompt), _label_json(lambda leaf: leaf.value != expected[str(leaf.key)])
    )


def _build_attribute_request(image: ImageRecord, attributes: list[Attribute]) -> _LabelledRequest:
    """Some of the enums are capitalized, which makes their values the same kind as a document's text."""
    set_case = str.title if random.Random(image.path.name).random() < CAPITALIZED_FRACTION else str.lower
    properties = {key: {"enum": list(map(set_case, options))} for key, options, _ in attributes}
    return _build_labelled_request(image, properties, {key: set_case(value) for key, _, value in attributes})


def _build_presence_request(image: ImageRecord, questions: list[PremiseQuestion]) -> _LabelledRequest:
    """Ask whether each premise's object is there, and for the number of one that is."""
    expected: dict[str, bool | int] = {
        f"has_{question.name}".replace(" ", "_"): not question.is_absent for question in questions
    }
    counts = {name: len(centers) for name, centers in image.x_centers.items()}
    for name in sorted(name for name, count in counts.items() if count <= MAX_LABELLED_COUNT)[:1]:
        expected[f"{name}_count".replace(" ", "_")] = counts[name]
    keys = random.Random(image.path.name).sample(sorted(expected), len(expected))
    properties = {key: {"type": "boolean" if isinstance(expected[key], bool) else "integer"} for key in keys}
    return _build_labelled_request(image, properties, expected)


def _build_object_requests(image: ImageRecord, lexicon: ClassLexicon) -> list[_LabelledRequest]:
    def label_claims(text: str) -> Iterator[tuple[Span, bool]]:
        for name, start, stop in find_object_mentions(text):
            if (is_absent := label_tag(image, name, lexicon)) is not None:
                yield build_object_span(SpanKind.CLAIM, name, start, stop), is_absent

    caption_prompt = random.Random(image.path.name).choice([CAPTION_PROMPT, *CAPTION_PROMPTS])
    label_tags = _label_json(lambda leaf: label_tag(image, str(leaf.value), lexicon))
    return [
        _LabelledRequest(GenerationRequest(image.path, Prompt.from_text(caption_prompt)), label_claims),
        _LabelledRequest(GenerationRequest(image.path, build_tag_prompt(image)), label_tags),
    ]


class SpanCollector:
    """Collects labelled spans with the signals that the server would read, other than the new probes'."""

    def __init__(self, collector: Collector, profile: Profile) -> None:
        self.collector, self.profile = collector, profile

    def collect_object_spans(self, images: list[ImageRecord], lexicon: ClassLexicon) -> list[LabelledSpan]:
        """Return the claims, tags, booleans, counts and premises of `images`, which need complete labels."""
        questions = build_premise_questions(images, lexicon)
        questions_by_path = {
            path: list(group) for path, group in groupby(questions, lambda entry: entry.image_path)
        }
        requests = []
        for image in images:
            requests += _build_object_requests(image, lexicon)
            if image.path in questions_by_path:
                requests.append(_build_presence_request(image, questions_by_path[image.path]))
        premises = [
            LabelledSpan(build_object_span(SpanKind.PREMISE, entry.name), entry.image_path, entry.is_absent)
            for entry in questions
        ]
        return self._add_query_signals([*self._generate_spans("Scoring: objects", requests), *premises])

    def collect_attribute_spans(self, images: list[ImageRecord], lexicon: ClassLexicon) -> list[LabelledSpan]:
        """Return the model's choices among attributes that the reference captions of `images` decide."""
        requests = [
            _build_attribute_request(image, attributes)
            for image in images
            if (attributes := build_attributes(image, lexicon))
        ]
        return self._add_query_signals(self._generate_spans("Scoring: attributes", requests))

    def collect_document_spans(
        self, records: list[FieldRecord], preprocessing: str | None = None
    ) -> list[LabelledSpan]:
        """Return the values that the model extracts from `records`."""
        requests = [_build_document_request(record, preprocessing) for record in records]
        return self._add_query_signals(self._generate_spans("Scoring: documents", requests))

    def _build_token_table(self, completion: RecordedCompletion) -> TokenTable:
        rows = torch.full((len(completion.token_ids), layout.NUM_GATE_VALUES), layout.UNSET)
        for layer in set(self.profile.get_layers(ABSENT)) & set(self.collector.recorded_layers):
            weights, offsets, _ = self.profile.rules[ABSENT, layer]
            states = completion.hidden_states[1:, self.collector.recorded_layers.index(layer)]
            rows[:-1, ABSENT_COLUMN] = normalize_states(states) @ weights[0, 0] + offsets[0, 0]
        # Decoding is greedy, so each token is the first candidate.
        return TokenTable(completion.token_texts, completion.logprobs[:, 0].tolist(), rows.tolist())

    def _generate_spans(self, stage: str, requests: list[_LabelledRequest]) -> list[LabelledSpan]:
        completions = self.collector.generate_plain(stage, [entry.request for entry in requests])
        labelled_spans = []
        for (request, label_spans), completion in zip(requests, completions):
            assert request.image_path
            table, seen_queries = self._build_token_table(completion), set()
            for span, is_error in label_spans(completion.text):
                # A repeated mention is not independent of the first.
                if span.query in seen_queries:
                    continue
                seen_queries.add(span.query)
                tokens = table.find_tokens(span.start, span.end)
                signals = table.read_signals(span, tokens)
                labelled = LabelledSpan(span, request.image_path, is_error, signals, request.preprocessing)
                if span.kind in FIELD_PROBE_KINDS:
                    states = completion.hidden_states[tokens.start : tokens.stop + 1]
                    labelled.field_states = normalize_states(states).mean(0)
                labelled_spans.append(labelled)
        return labelled_spans

    def _add_query_signals(self, labelled_spans: list[LabelledSpan]) -> list[LabelledSpan]:
        def build_request(entry: LabelledSpan) -> GenerationRequest:
            prompt = Prompt.from_text(entry.span.query, max_tokens=1)
            return GenerationRequest(entry.image_path, prompt, preprocessing=entry.preprocessing)

        # By image, so that the queries share its cached prefix.
        labelled_spans = sorted(labelled_spans, key=lambda entry: entry.image_path.name)
        requests = list(dict.fromkeys(map(build_request, labelled_spans)))
        answers = dict(zip(requests, self.collector.generate_plain("Scoring: queries", requests)))
        for entry in labelled_spans:
            completion = answers[build_request(entry)]
            yes_log_odds = read_yes_log_odds(completion, self.collector)
            entry.signals |= read_query_signals(entry.span, QueryAnswer(yes_log_odds))
            if entry.span.uses_query_probe and Signal.QUERY in entry.signals:
                entry.query_states = normalize_states(completion.hidden_states[0])
        return labelled_spans
