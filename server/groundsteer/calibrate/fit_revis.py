"""Fits REVIS by its paper's method. Here `vectors` is always [num_layers, hidden_size]."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from calibration_artifacts import fitting
from calibration_artifacts.profile import GateInfo, Rules
from groundsteer.calibrate import prompts
from groundsteer.calibrate.caption_sample import CaptionSample
from groundsteer.calibrate.collector import Collector
from groundsteer.datasets.images import ImageRecord
from groundsteer.datasets.questions import (
    CAPTION_PROMPT,
    NegativeSampler,
    build_pope_questions,
    parse_pope_answer,
)
from groundsteer.scoring.bootstrap import compute_auc
from groundsteer.vllm_adapter.offline_engine import GenerationRequest

MAX_IMAGE_COUNT = 100
PAPER_ALPHA = 1.6
PAPER_QUANTILE = 0.8


def collect_caption_states(collector: Collector, images: list[ImageRecord]) -> Tensor:
    """Return [4, num_images, num_layers, hidden_size].

    The four are the true caption with its image, then without any image: the true caption, the
    hallucinated caption and a refusal.
    """
    sampler, requests = NegativeSampler(images), []
    for image in images[:MAX_IMAGE_COUNT]:
        caption, hallucinated = prompts.build_revis_captions(image, sampler)
        variants = (image.path, caption), (None, caption), (None, hallucinated), (None, prompts.REFUSAL)
        requests += [
            GenerationRequest.from_text(path, CAPTION_PROMPT, assistant_prefix=text, append_eos=True)
            for path, text in variants
        ]
    completions = collector.generate_plain("REVIS caption pairs", requests, collector.all_layers)
    hidden_states = torch.cat([completion.hidden_states for completion in completions])
    return hidden_states.unflatten(0, (-1, 4)).transpose(0, 1)


@dataclass
class ExistenceAnswers:
    """The model's answers to adversarial POPE questions, on which the paper selects its layer."""

    # [num_questions, num_layers, hidden_size]
    hidden_states: Tensor
    is_false_positive: Tensor
    is_correct: Tensor

    @classmethod
    def collect(cls, collector: Collector, images: list[ImageRecord]) -> Self:
        questions = build_pope_questions(images[:MAX_IMAGE_COUNT], splits=("adversarial",))
        requests = [GenerationRequest.from_text(question.path, question.text, 4) for question in questions]
        completions = collector.generate_plain("REVIS layer selection", requests, collector.all_layers)
        answered_yes = torch.tensor(
            [bool(parse_pope_answer(completion.text)) for completion in completions], dtype=torch.bool
        )
        is_present = torch.tensor([question.answer == "yes" for question in questions], dtype=torch.bool)
        model_info = collector.engine.model_info
        empty = torch.empty(0, model_info.num_layers, model_info.hidden_size)
        hidden_states = torch.cat([empty, *(completion.hidden_states[:1] for completion in completions)])
        return cls(hidden_states, answered_yes & ~is_present, answered_yes == is_present)

    def select_layer(self, vectors: Tensor) -> int | None:
        """Return the last layer where false positives have a higher mean risk than correct answers."""
        risks = fitting.compute_revis_risks(self.hidden_states, vectors)
        return fitting.select_revis_layer(risks, self.is_false_positive, self.is_correct)

    def compute_auc_by_layer(self, vectors: Tensor) -> dict[int, float]:
        """Return each layer's AUC for false positives against correct answers."""
        mask = self.is_false_positive | self.is_correct
        risks = fitting.compute_revis_risks(self.hidden_states[mask], vectors)
        labels = self.is_false_positive[mask]
        return {layer: compute_auc(layer_risks, labels) for layer, layer_risks in enumerate(risks.T)}


def fit_revis_gate(captions: CaptionSample, vectors: Tensor, layer: int) -> GateInfo:
    """Set the threshold on captions. The paper's, set on yes/no answers, fires far more often in prose."""
    risks = fitting.compute_revis_risks(captions.hidden_states, vectors)[:, layer]
    threshold = float(risks.quantile(PAPER_QUANTILE).clamp(-1, 1))
    return GateInfo(alpha=PAPER_ALPHA, threshold=threshold, quantiles=fitting.compute_quantiles(risks))


class RevisFit(NamedTuple):
    info: GateInfo
    layer: int
    rules: Rules
    auc_by_layer: dict[str, dict[int, float]]


def fit_revis(collector: Collector, images: list[ImageRecord], captions: CaptionSample) -> RevisFit:
    """Fit the steering vector, and select its layer. The gate has the paper's settings."""
    caption_states = collect_caption_states(collector, images)
    answers = ExistenceAnswers.collect(collector, images)
    vectors = fitting.compute_revis_vectors(caption_states)
    unorthogonalized_vectors = fitting.compute_revis_vectors(caption_states, False)
    layer = answers.select_layer(vectors)
    layer = collector.recorded_layers[-1] if layer is None else layer
    auc_by_layer = {
        "REVIS": answers.compute_auc_by_layer(vectors),
        "REVIS without orthogonalization": answers.compute_auc_by_layer(unorthogonalized_vectors),
    }
    gate = fit_revis_gate(captions, vectors, layer)
    return RevisFit(gate, layer, Rules.from_revis_vector(vectors[layer]), auc_by_layer)
