"""Fitting steering vectors, bases and linear probes."""

import pytest
import torch

from calibration_artifacts import fitting
from groundsteer.scoring.bootstrap import compute_auc


@pytest.fixture(params=range(5))
def seeded_rng(request):
    torch.manual_seed(request.param)


@pytest.mark.usefixtures("seeded_rng")
def test_revis_vectors_are_mean_differences_orthogonalized_against_the_prior():
    hidden_states = torch.randn(4, 30, 3, 16) + torch.randn(4, 1, 3, 16)
    with_image, text_only, hallucinated, refusal = hidden_states
    vectors, prior = fitting.compute_revis_vectors(hidden_states), (hallucinated - refusal).mean(0)
    assert (vectors * prior).sum(1).abs().max() < 1e-4
    torch.testing.assert_close(
        fitting.compute_revis_vectors(hidden_states, orthogonalize=False), (with_image - text_only).mean(0)
    )


@pytest.mark.usefixtures("seeded_rng")
def test_mgap_basis_spans_the_subspace_of_the_centered_states():
    subspace = torch.linalg.qr(torch.randn(16, 2)).Q.T
    basis = fitting.fit_mgap_basis(torch.randn(99, 2) @ subspace + 50, 2)
    torch.testing.assert_close(basis.T @ basis, subspace.T @ subspace, atol=1e-3, rtol=0)


@pytest.mark.usefixtures("seeded_rng")
def test_linear_probe_generalizes_to_held_out_states():
    train_states, test_states = torch.randn(400, 16).chunk(2)
    probe = fitting.fit_probe(train_states, train_states[:, 3] > 0, 1)
    assert compute_auc(probe(test_states), test_states[:, 3] > 0) > 0.97


@pytest.mark.usefixtures("seeded_rng")
def test_manifold_departure_is_the_fraction_of_outliers():
    hidden_states = torch.randn(400, 16)
    assert fitting.compute_manifold_departure(hidden_states, hidden_states) < 0.051
    assert fitting.compute_manifold_departure(hidden_states + 9, hidden_states) == 1


def test_revis_selects_the_last_separating_layer_or_none():
    false_yes = torch.tensor([True, False])
    assert fitting.select_revis_layer(torch.tensor([[1.0, 1, 0], [0, 0, 1]]), false_yes, ~false_yes) == 1
    assert fitting.select_revis_layer(torch.tensor([[0.0, 0], [1, 1]]), false_yes, ~false_yes) is None
