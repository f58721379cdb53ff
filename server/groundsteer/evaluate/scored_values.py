"""Pairs each value in a response with its label, the server's probability and its own logprobs."""

from collections.abc import Iterator
from typing import NamedTuple

from groundsteer.datasets.class_lexicon import ClassLexicon, normalize_text
from groundsteer.datasets.field_labels import FieldRecord, ValueOutcome, classify_value
from groundsteer.datasets.images import ImageRecord
from groundsteer.datasets.object_questions import PremiseQuestion, find_tag_class, label_tag
from groundsteer.evaluate.claim_metrics import find_first_mentions
from groundsteer.evaluate.completions import Completion
from groundsteer.evaluate.response_types import ChatResponseJson, ChoiceJson
from groundsteer.evaluate.token_logprobs import TokenLogprobs
from groundsteer.evaluate.value_tasks import ValueCase, ValueTask
from groundsteer.text.inflection import singularize
from groundsteer.text.json_spans import JsonNode, Scalar, parse_json_documents

PRESENT, ABSENT = "present", "absent"


class ScoredValue(NamedTuple):
    """A tag, a field's value, a premise or a caption's mention of an object."""

    value: Scalar
    # The object class, or the key of a field. None for a tag outside the labelled classes.
    name: str | None
    # PRESENT or ABSENT, a ValueOutcome for a field, or the split of a premise. None if it is unknown.
    label: str | None
    # The server's `p_error` or `p_absent`. None if the server did not score the value.
    probability: float | None
    mean_logprob: float | None = None
    # The labelled value of a field.
    expected: str | None = None

    @property
    def is_error(self) -> bool:
        return self.label not in (PRESENT, ValueOutcome.CORRECT, None)


class ScoredReply(NamedTuple):
    case: ValueCase
    completion: Completion
    values: list[ScoredValue]


def _iterate_json_values(text: str, choice: ChoiceJson) -> Iterator[tuple[JsonNode, ScoredValue]]:
    """Yield each complete non-null leaf of the first JSON document in `text`, without name or label."""
    reported_fields = (choice.get("steering") or {}).get("fields") or []
    probs = {entry["pointer"]: entry["p_error"] for entry in reversed(reported_fields)}
    logprobs = TokenLogprobs(text, choice)
    for document in parse_json_documents(text)[:1]:
        for leaf in document.get_leaves():
            # The quotes of a non-empty string are not part of the value.
            quote_length = int(isinstance(leaf.value, str) and leaf.value != "")
            mean_logprob = logprobs.compute_mean(leaf.start + quote_length, leaf.end - quote_length)
            yield leaf, ScoredValue(leaf.value, None, None, probs.get(leaf.pointer), mean_logprob)


def _extract_tags(
    text: str, choice: ChoiceJson, image: ImageRecord, lexicon: ClassLexicon
) -> list[ScoredValue]:
    """Return the first tag of each class, and the first occurrence of each tag outside the classes."""
    tags: dict[str, ScoredValue] = {}
    for _, value in _iterate_json_values(text, choice):
        tag = str(value.value)
        name, is_absent = find_tag_class(tag, lexicon), label_tag(image, tag, lexicon)
        label = None if is_absent is None else ABSENT if is_absent else PRESENT
        tags.setdefault(name or normalize_text(tag), value._replace(name=name, label=label))
    return list(tags.values())


def _extract_fields(text: str, choice: ChoiceJson, record: FieldRecord) -> Iterator[ScoredValue]:
    for leaf, value in _iterate_json_values(text, choice):
        if len(leaf.path) == 1 and (key := str(leaf.key)) in record.fields:
            expected = record.fields[key]
            yield value._replace(name=key, label=classify_value(expected, leaf.value), expected=expected)


def _extract_claims(
    completion: Completion, choice: ChoiceJson, image: ImageRecord, lexicon: ClassLexicon
) -> Iterator[ScoredValue]:
    caption, logprobs = completion.to_caption(image, lexicon), TokenLogprobs(completion.text, choice)
    for (name, start, end), p_absent in find_first_mentions(caption, lexicon).items():
        label = PRESENT if name in caption.present_classes else ABSENT
        yield ScoredValue(
            completion.text[start:end], name, label, p_absent, logprobs.compute_mean(start, end)
        )


def _get_singular_words(phrase: str) -> set[str]:
    return set(map(singularize, normalize_text(phrase).split()))


def _extract_premise(choice: ChoiceJson, question: PremiseQuestion) -> ScoredValue:
    """Take the highest `p_absent` among the premises that share a word with the class name."""
    probs = [
        premise["p_absent"]
        for premise in (choice.get("steering") or {}).get("premises") or []
        if premise["p_absent"] is not None
        and _get_singular_words(premise["text"]) & _get_singular_words(question.name)
    ]
    return ScoredValue(question.name, question.name, question.split, max(probs, default=None))


def parse_scored_reply(
    task: ValueTask, case: ValueCase, response: ChatResponseJson, lexicon: ClassLexicon
) -> ScoredReply:
    """Extract and label the values in the first choice of `response`."""
    completion, choice = Completion.from_response(response), response["choices"][0]
    if isinstance(case.labels, PremiseQuestion):
        values = [_extract_premise(choice, case.labels)]
    elif isinstance(case.labels, FieldRecord):
        values = list(_extract_fields(completion.text, choice, case.labels))
    elif task is ValueTask.TAGS:
        values = _extract_tags(completion.text, choice, case.labels, lexicon)
    else:
        values = list(_extract_claims(completion, choice, case.labels, lexicon))
    return ScoredReply(case, completion, values)
