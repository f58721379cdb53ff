"""The fitting procedures of the MGAP and REVIS papers, and the linear probes that calibration trains."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit
from torch import Tensor


def fit_mgap_basis(text_only_states: Tensor, rank: int) -> Tensor:
    """Return Vᵀ [rank, hidden_size]: the top right singular vectors of the centered hidden states.

    `text_only_states` is [num_prompts, hidden_size], from prompts without an image.
    """
    centered = text_only_states.double() - text_only_states.double().mean(0)
    return torch.linalg.svd(centered, full_matrices=False).Vh[:rank].float().contiguous()


def compute_revis_vectors(hidden_states: Tensor, orthogonalize: bool = True) -> Tensor:
    """Return the REVIS steering vectors, [num_layers, hidden_size].

    `hidden_states` is [4, num_images, num_layers, hidden_size]. Its first axis is the true caption with the
    image, then three text-only completions: the true caption, a hallucinated caption and a refusal.
    `orthogonalize` removes the component along the language prior, the difference of the last two.
    """
    with_image, text_only, hallucinated, refusal = hidden_states.double().mean(1)
    vectors, prior = with_image - text_only, hallucinated - refusal
    if orthogonalize:
        squared_norms = prior.square().sum(-1, True).clamp_min(1e-30)
        vectors = vectors - (vectors * prior).sum(-1, True) / squared_norms * prior
    return vectors.float()


def compute_revis_risks(hidden_states: Tensor, vectors: Tensor) -> Tensor:
    """Return `-cos(h, v)` as [num_rows, num_layers], from [num_rows, num_layers, hidden_size] states."""
    cosines = [
        torch.cosine_similarity(hidden_states[:, layer].float(), vector, dim=-1)
        for layer, vector in enumerate(vectors)
    ]
    return -torch.stack(cosines, 1)


def select_revis_layer(risks: Tensor, false_yes: Tensor, correct: Tensor) -> int | None:
    """Return the last layer where false "yes" answers have a higher mean risk than correct ones, if any.

    `risks` is [num_answers, num_layers]. `false_yes` and `correct` are boolean masks over the answers.
    """
    candidate_layers = (risks[false_yes].mean(0) > risks[correct].mean(0)).nonzero()
    return int(candidate_layers.max()) if len(candidate_layers) else None


def compute_quantiles(risks: Tensor | np.ndarray, count: int = 1001) -> list[float]:
    """Return `count` evenly spaced quantiles of `risks`, clipped to [-1, 1]."""
    return np.quantile(np.asarray(risks), np.linspace(0, 1, count)).clip(-1, 1).round(6).tolist()


def compute_manifold_departure(
    steered_states: Tensor, original_states: Tensor, num_neighbors: int = 10, quantile: float = 0.95
) -> float:
    """Return the fraction of `steered_states` that are outliers among `original_states`.

    An outlier's mean distance to its nearest original states exceeds that `quantile` of the same distance
    for the original states. Both tensors are [num_rows, hidden_size]. Steered row `i` derives from original
    row `i`, which is excluded from its neighbors.
    """

    def compute_neighbor_distance(hidden_states: Tensor) -> Tensor:
        distances = torch.cdist(hidden_states, original_states).fill_diagonal_(torch.inf)
        return distances.topk(min(num_neighbors, len(original_states) - 1), largest=False).values.mean(1)

    threshold = compute_neighbor_distance(original_states).quantile(quantile)
    return float((compute_neighbor_distance(steered_states) > threshold).float().mean())


class LinearProbe(NamedTuple):
    """A linear classifier on hidden states. Calling it returns the log-odds `weight · h / ‖h‖ + bias`."""

    weight: Tensor
    bias: float

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return normalize_states(hidden_states) @ self.weight + self.bias


def normalize_states(hidden_states: Tensor) -> Tensor:
    """Scale `hidden_states` to unit L2 norm along the last axis, in float32."""
    return torch.nn.functional.normalize(hidden_states.float(), dim=-1)


def fit_logistic_regression(
    features: Tensor, labels: Tensor, penalty: float, weights: Tensor | None
) -> tuple[Tensor, float]:
    """Return the weight and bias of an L2-penalized fit on standardized features. Labels may be soft."""
    features = features.cuda() if torch.cuda.is_available() else features
    mean, std = features.mean(0), features.std(0, correction=0).clamp_min(1e-6)
    standardized, targets = (features - mean).div_(std), labels.float().numpy()
    sample_weights = np.ones_like(targets) if weights is None else weights.float().numpy()

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        coefficients, intercept = parameters[:-1], parameters[-1]
        log_odds = (standardized @ standardized.new_tensor(coefficients)).numpy(force=True) + intercept
        residuals = sample_weights * (expit(log_odds) - targets)
        log_loss = (sample_weights * (np.logaddexp(0, log_odds) - targets * log_odds)).sum()
        log_loss_gradient = (standardized.new_tensor(residuals) @ standardized).numpy(force=True)
        gradient = np.append(log_loss_gradient + penalty * coefficients, residuals.sum())
        return log_loss + penalty / 2 * (coefficients**2).sum(), gradient

    initial = np.zeros(standardized.shape[1] + 1)
    solution = minimize(
        compute_loss_and_gradient, initial, jac=True, method="L-BFGS-B", options={"maxiter": 120}
    ).x
    weight = standardized.new_tensor(solution[:-1]) / std
    return weight.cpu(), float(solution[-1] - weight @ mean)


def fit_probe(
    hidden_states: Tensor, labels: Tensor, penalty: float, weights: Tensor | None = None
) -> LinearProbe:
    """Fit a linear probe to `hidden_states` [num_rows, hidden_size], with L2 coefficient `penalty`.

    `labels` (booleans or probabilities) and the sample `weights` are [num_rows].
    """
    return LinearProbe(*fit_logistic_regression(normalize_states(hidden_states), labels, penalty, weights))


def fit_scaling(scores: Tensor, labels: Tensor) -> tuple[float, float]:
    """Return the slope and offset that map `scores` to calibrated log-odds (Platt scaling)."""
    slope, offset = fit_logistic_regression(scores.float()[:, None], labels, 0.1, None)
    return float(slope), offset
