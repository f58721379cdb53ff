"""The field and query probes and the combiners, fitted on synthetic spans."""

from pathlib import Path

import pytest
import torch

from calibration_artifacts.combiners import Signal, SpanKind, select_combiner
from calibration_artifacts.fitting import normalize_states
from calibration_artifacts.profile import RISK_SCALE, Profile
from groundsteer.calibrate.fit_scoring import add_scoring
from groundsteer.calibrate.scoring_data import LabelledSpan
from groundsteer.verification.spans import Span
from steering_kernels.methods import FIELD, QUERY
from tests import models

LAYERS = [1, 2]


def sample_spans(count, seed):
    """Errors shift one dimension of the second layer's state, and the surprisal."""
    torch.manual_seed(seed)
    spans = []
    for index, is_error in enumerate((torch.rand(count) < 0.3).tolist()):
        states = torch.randn(len(LAYERS), models.WIDTH)
        states[1, 0] += 2 * is_error
        signals = {Signal.SURPRISAL: float(torch.randn(())) + is_error}
        spans.append(
            LabelledSpan(
                Span(SpanKind.VALUE, ""),
                Path(str(index // 4)),
                is_error,
                signals,
                field_states=normalize_states(states),
            )
        )
    return spans


def test_the_saved_probe_and_combiner_are_calibrated_on_new_spans():
    profile = add_scoring(models.create_random_profile("model", {"guard": [1]}), sample_spans(800, 0), LAYERS)
    profile = Profile.from_bytes(profile.to_bytes())
    assert (profile.get_layers(FIELD), profile.get_layers(QUERY)) == ([2], [])
    weights, offsets, _ = profile.rules[FIELD, 2]
    spans, scores = sample_spans(1500, 1), []
    for span in spans:
        signals = span.signals | {
            Signal.FIELD_PROBE: float(span.field_states[1] @ weights[0, 0] + offsets) / RISK_SCALE
        }
        scores.append(
            select_combiner(profile.metadata.combiners[SpanKind.VALUE], signals).compute_probability(signals)
        )
    scores, labels = torch.tensor(scores), torch.tensor([span.is_error for span in spans]).float()
    for mask in (scores < 0.2, scores > 0.6):
        assert labels[mask].mean().item() == pytest.approx(scores[mask].mean().item(), abs=0.06)


def test_too_few_spans_fit_nothing():
    profile = add_scoring(models.create_random_profile("model", {"guard": [1]}), sample_spans(16, 0), LAYERS)
    assert not profile.metadata.combiners and not profile.get_layers(FIELD)
