"""`groundsteer profile train`: fits a control vector on the hidden states of contrasting texts."""

import re
from enum import StrEnum

import torch
from torch import Tensor

from calibration_artifacts.errors import UserError
from calibration_artifacts.profile import Metadata, Profile, Rules
from groundsteer.calibrate.collector import Collector
from groundsteer.datasets.contrast_pairs import ContrastPair
from groundsteer.vllm_adapter.offline_engine import GenerationRequest

# The vector is added at every generated token, so a completion's hidden state is read at several positions.
POSITIONS_PER_COMPLETION = 4


class Reduction(StrEnum):
    MEAN = "mean"
    PCA = "pca"


def get_default_layers(num_layers: int) -> range:
    """Return the middle third, where hidden states encode semantics rather than surface form."""
    return range(max(1, num_layers // 3), max(2, 2 * num_layers // 3 + 1))


def _build_requests(pair: ContrastPair, text: str) -> list[GenerationRequest]:
    """`text` is one side of `pair`: a completion of `pair.prompt` if that is set, else a prompt."""
    if pair.prompt is None:
        return [GenerationRequest.from_text(pair.image, text)]
    word_ends = [match.end() for match in re.finditer(r"\S+", text)]
    prefix_lengths = {
        word_ends[(len(word_ends) * position - 1) // POSITIONS_PER_COMPLETION]
        for position in range(1, POSITIONS_PER_COMPLETION + 1)
    }
    return [
        GenerationRequest.from_text(pair.image, pair.prompt, assistant_prefix=text[:length])
        for length in sorted(prefix_lengths)
    ]


def collect_differences(collector: Collector, pairs: list[ContrastPair], layers: list[int]) -> Tensor:
    """Return [num_pairs, num_layers, hidden_size]: each positive's hidden state minus its negative's."""
    requests_by_text = [
        _build_requests(pair, text) for pair in pairs for text in (pair.positive, pair.negative)
    ]
    unique_requests = list(dict.fromkeys(request for requests in requests_by_text for request in requests))
    hidden_states: dict[GenerationRequest, Tensor] = {}
    for stage, has_prefix in (("Prompts", False), ("Completions", True)):
        batch = [
            request for request in unique_requests if (request.assistant_prefix is not None) == has_prefix
        ]
        for completion in collector.generate_plain(stage, batch, layers):
            hidden_states[completion.request] = completion.hidden_states[0].float()
    means = torch.stack(
        [
            torch.stack([hidden_states[request] for request in requests]).mean(0)
            for requests in requests_by_text
        ]
    )
    return means[0::2] - means[1::2]


def compute_direction(differences: Tensor, reduction: Reduction) -> Tensor:
    """Reduce one layer's `differences` [num_pairs, hidden_size] to [hidden_size]."""
    mean = differences.mean(0)
    if reduction is Reduction.MEAN:
        return mean
    # Each pair is centred on its midpoint. Centring the differences would remove their common direction.
    component = torch.linalg.svd(differences, full_matrices=False).Vh[0]
    return component * (component @ mean)


def train_control_vector(
    collector: Collector, pairs: list[ContrastPair], layers: list[int], reduction: Reduction
) -> Profile:
    """Return a profile with a steering vector at each of `layers`.

    The vectors accumulate in the residual stream, so each is divided by the layer count: alpha 1 then
    moves the stream by one difference in total.
    """
    differences_by_layer = zip(layers, collect_differences(collector, pairs, layers).unbind(1))
    rules = {
        ("vector", layer): Rules.from_control_vector(compute_direction(differences, reduction) / len(layers))
        for layer, differences in differences_by_layer
    }
    if not any(layer_rules.steering_vectors.any() for layer_rules in rules.values()):
        raise UserError("the differences in --pairs sum to zero; put the same side of each under `positive`")
    fields = {
        "model": collector.engine.model_info,
        "vector": {},
        "recommendation": {"vector": {}},
        "evidence": {"pairs": len(pairs), "reduced by": reduction.value},
    }
    return Profile(Metadata.model_validate(fields), None, rules)
