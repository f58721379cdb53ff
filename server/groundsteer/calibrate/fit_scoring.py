"""Fits the field and query probes, and the combiners that turn a span's signals into a probability."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from calibration_artifacts.combiners import Combiner, Signal, SpanKind
from calibration_artifacts.fitting import LinearProbe, fit_logistic_regression, fit_scaling
from calibration_artifacts.profile import FORMAT_VERSION, RISK_SCALE, Profile, Rules
from groundsteer.calibrate.collector import Collector
from groundsteer.calibrate.pipeline import split_images
from groundsteer.calibrate.scoring_data import LabelledSpan, SpanCollector
from groundsteer.calibrate.tensor_table import build_condition, build_rules
from groundsteer.datasets.class_lexicon import ClassLexicon
from groundsteer.datasets.field_labels import FieldRecord
from groundsteer.datasets.images import ImageRecord
from groundsteer.datasets.rendered_documents import render_documents
from groundsteer.scoring.bootstrap import compute_auc
from steering_kernels.methods import FIELD, QUERY

MAX_IMAGES_PER_SPLIT = 128
MAX_RENDERED_DOCUMENTS = 96
FOLD_COUNT = 5
PROBE_L2_PENALTIES = (30, 300, 3000)
# For each example. It is strong, so that correlated signals share the weight even with few errors.
COMBINER_L2_PENALTY = 0.1
# A probe or a combiner needs this many errors, and as many correct spans.
MIN_SPANS_PER_CLASS = 10
# Half of the generated premises are false. They are weighted so that this fraction is, as in real questions.
FALSE_PREMISE_PRIOR = 0.15
_OBJECT_SIGNAL_SETS = (
    (Signal.ABSENCE_PROBE, Signal.SURPRISAL, Signal.QUERY_PROBE),
    (Signal.ABSENCE_PROBE, Signal.SURPRISAL),
    (Signal.QUERY_PROBE,),
)
# The signals of each kind's combiners. A kind whose every combiner has a query always runs one: without it,
# the score of a boolean or an attribute depends on the key more than on the image.
SIGNAL_SETS = {
    SpanKind.CLAIM: _OBJECT_SIGNAL_SETS,
    SpanKind.TAG: _OBJECT_SIGNAL_SETS,
    SpanKind.BOOLEAN: ((Signal.QUERY_PROBE,), (Signal.QUERY,)),
    SpanKind.ATTRIBUTE: ((Signal.FIELD_PROBE, Signal.SURPRISAL, Signal.QUERY_PROBE), (Signal.QUERY_PROBE,)),
    SpanKind.VALUE: (
        (Signal.FIELD_PROBE, Signal.SURPRISAL, Signal.QUERY_PROBE),
        (Signal.FIELD_PROBE, Signal.SURPRISAL),
        (Signal.QUERY_PROBE,),
    ),
    SpanKind.PREMISE: ((Signal.QUERY_PROBE,),),
}


class FieldLabels(NamedTuple):
    records: list[FieldRecord]
    # The `mm_processor_kwargs` of their images as JSON, or None for the engine's.
    preprocessing: str | None = None


def _has_enough_examples(labels: Tensor) -> bool:
    return bool(min(labels.sum(), (~labels).sum()) >= MIN_SPANS_PER_CLASS)


def _fit_combiner_weights(features: Tensor, labels: Tensor) -> tuple[Tensor, float]:
    """Find the signals' relative weights under a penalty, then calibrate their sum without one."""
    weights, _ = fit_logistic_regression(features, labels, COMBINER_L2_PENALTY * len(labels), None)
    slope, bias = fit_scaling(features @ weights, labels)
    return slope * weights, bias


def _predict_out_of_fold(
    features: Tensor,
    labels: Tensor,
    spans: list[LabelledSpan],
    fit: Callable[[Tensor, Tensor], tuple[Tensor, float]],
) -> Tensor:
    """Return each row's log-odds from a model that was fitted without the row's image."""
    image_indices = {
        path: index for index, path in enumerate(dict.fromkeys(span.image_path for span in spans))
    }
    folds = torch.tensor([image_indices[span.image_path] % FOLD_COUNT for span in spans])
    log_odds = torch.zeros(len(spans))
    for is_test in (folds == fold for fold in folds.unique()):
        if not is_test.all():
            weight, bias = fit(features[~is_test], labels[~is_test])
            log_odds[is_test] = features[is_test] @ weight + bias
    return log_odds


def fit_span_probe(
    spans: list[LabelledSpan], signal: Signal, get_states: Callable[[LabelledSpan], Tensor | None]
) -> tuple[int, Rules] | None:
    """Return the index of the best recorded layer and the probe's rules, or None with too few examples.

    Each span gets its out-of-fold score as `signal`, so that a combiner does not overrate the probe.
    """
    entries = [(span, states) for span in spans if (states := get_states(span)) is not None]
    spans = [span for span, _ in entries]
    # The query probe predicts that the true answer is no, which is no error for the value `false`.
    labels = torch.tensor([span.is_error == span.span.expects_yes for span in spans], dtype=torch.bool)
    if not _has_enough_examples(labels):
        return None
    states = torch.stack([states for _, states in entries])
    scores = {
        (layer_index, penalty): _predict_out_of_fold(
            states[:, layer_index],
            labels,
            spans,
            partial(fit_logistic_regression, penalty=penalty, weights=None),
        )
        for layer_index in range(states.shape[1])
        for penalty in PROBE_L2_PENALTIES
    }
    layer_index, penalty = best = max(scores, key=lambda setting: compute_auc(scores[setting], labels))
    for span, score in zip(spans, scores[best].tolist()):
        span.signals[signal] = score if span.span.expects_yes else -score
    probe = LinearProbe(*fit_logistic_regression(states[:, layer_index], labels, penalty, None))
    return layer_index, build_rules([[build_condition(probe, RISK_SCALE)]])


def fit_combiners(
    spans: list[LabelledSpan],
) -> tuple[dict[SpanKind, list[Combiner]], list[dict[str, object]]]:
    """Return the combiners that have enough examples, and a row of evidence for each."""
    combiners: dict[SpanKind, list[Combiner]] = {}
    evidence: list[dict[str, object]] = []
    for kind, signal_sets in SIGNAL_SETS.items():
        for signals in signal_sets:
            examples = [
                span for span in spans if span.span.kind is kind and span.signals.keys() >= set(signals)
            ]
            labels = torch.tensor([span.is_error for span in examples], dtype=torch.bool)
            if not _has_enough_examples(labels):
                continue
            features = torch.tensor([[span.signals[signal] for signal in signals] for span in examples])
            weights, bias = _fit_combiner_weights(features, labels)
            if kind is SpanKind.PREMISE:
                bias += float(torch.tensor(FALSE_PREMISE_PRIOR).logit() - labels.float().mean().logit())
            combiner = Combiner(bias=bias, weights=dict(zip(signals, weights.tolist())))
            combiners.setdefault(kind, []).append(combiner)
            auc = compute_auc(_predict_out_of_fold(features, labels, examples, _fit_combiner_weights), labels)
            evidence.append(
                {
                    "span": kind.value,
                    "signals": ", ".join(signals),
                    "examples": len(examples),
                    "errors": int(labels.sum()),
                    "cross-validated AUC": round(auc, 3),
                }
            )
    return combiners, evidence


def collect_spans(
    collector: Collector,
    profile: Profile,
    images: list[ImageRecord],
    lexicon: ClassLexicon,
    field_labels: FieldLabels,
) -> list[LabelledSpan]:
    """Return the labelled spans of the rendered documents, `field_labels` and the labelled `images`."""
    span_collector = SpanCollector(collector, profile)
    document_count = min(MAX_RENDERED_DOCUMENTS, len(images) + len(field_labels.records))
    spans = span_collector.collect_document_spans(
        render_documents(collector.synthetic_image_directory, document_count)
    )
    spans += span_collector.collect_document_spans(*field_labels)
    training_images, held_out_images = (
        [image for image in split if image.complete][:MAX_IMAGES_PER_SPLIT] for split in split_images(images)
    )
    spans += span_collector.collect_object_spans([*training_images, *held_out_images], lexicon)
    spans += span_collector.collect_attribute_spans([*training_images, *held_out_images], lexicon)
    # The absence probe was fitted on the training images, where it scores too well.
    training_paths = {image.path for image in training_images}
    for span in spans:
        if span.image_path in training_paths:
            span.signals.pop(Signal.ABSENCE_PROBE, None)
    return spans


def add_scoring(profile: Profile, spans: list[LabelledSpan], recorded_layers: list[int]) -> Profile:
    """Return `profile` with new field and query probes and new combiners, fitted on `spans`."""
    rules = {key: value for key, value in profile.rules.items() if key[0] not in (FIELD, QUERY)}
    probes = {
        FIELD: fit_span_probe(spans, Signal.FIELD_PROBE, lambda span: span.field_states),
        QUERY: fit_span_probe(spans, Signal.QUERY_PROBE, lambda span: span.query_states),
    }
    rules |= {(name, recorded_layers[probe[0]]): probe[1] for name, probe in probes.items() if probe}
    combiners, evidence = fit_combiners(spans)
    return replace(profile, rules=rules).with_metadata(
        format_version=FORMAT_VERSION,
        recommendation=profile.recommended,
        combiners=combiners,
        evidence=profile.metadata.evidence | {"combiners": evidence or "not fitted: too few labelled spans"},
    )
