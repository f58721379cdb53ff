"""Fits MGAP by its paper's method."""

from typing import NamedTuple

import torch
from torch import Tensor

from calibration_artifacts import fitting
from calibration_artifacts.profile import MgapInfo
from groundsteer.calibrate import prompts
from groundsteer.calibrate.caption_sample import CaptionSample
from groundsteer.calibrate.collector import Collector
from groundsteer.vllm_adapter.offline_engine import GenerationRequest

STORED_RANK = 32
DEFAULT_RANK = 16


class Ablation(NamedTuple):
    """Both are fractions of the caption tokens."""

    changed_tokens: float
    manifold_departure: float


def collect_mgap_basis(collector: Collector) -> Tensor:
    """Return [STORED_RANK, hidden_size]: the language prior's subspace, from prompts without an image."""
    requests = [GenerationRequest.from_text(None, text) for text in prompts.build_text_only_prompts()]
    completions = collector.generate_plain("Text-only prompts", requests, layers=[])
    hidden_states = torch.cat([completion.final_hidden_states for completion in completions])
    return fitting.fit_mgap_basis(hidden_states, STORED_RANK)


def build_mgap_info(basis: Tensor) -> MgapInfo:
    """Return MGAP's default settings for `basis`."""
    return MgapInfo.model_validate({"rank": min(DEFAULT_RANK, len(basis))})


def ablate_gates(basis: Tensor, alpha: float, captions: CaptionSample) -> dict[str, Ablation]:
    """Return MGAP's effect on `captions` with and without each of the paper's two gates, γ and δ."""
    hidden_states, basis = captions.final_hidden_states.float(), basis[:DEFAULT_RANK]
    projection = hidden_states @ basis.T @ basis
    delta = 1 - projection.norm(dim=1) / hidden_states.norm(dim=1)
    gamma = torch.tanh(captions.entropy)
    logit_deltas = -projection @ captions.compute_readout()
    gates = {"MGAP": gamma * delta, "MGAP without δ": gamma, "MGAP without γ": delta}
    return {
        name: Ablation(
            captions.compute_changed_fraction(alpha * gate[:, None] * logit_deltas),
            fitting.compute_manifold_departure(
                hidden_states - alpha * gate[:, None] * projection, hidden_states
            ),
        )
        for name, gate in gates.items()
    }
