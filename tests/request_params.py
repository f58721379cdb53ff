"""Builds `request_params` and `token_state` tensors as the model runner does."""

import torch

from steering_kernels import layout


def create_disabled_params(num_slots):
    """Return `request_params` [num_slots + 1, PARAMS_WIDTH] with every row disabled."""
    return torch.tensor([layout.create_disabled_row()] * (num_slots + 1))


def create_token_state(slots):
    """Return the initial `token_state` [len(slots), TOKEN_STATE_WIDTH], given each token's slot."""
    token_state = torch.full((len(slots), layout.TOKEN_STATE_WIDTH), layout.UNSET)
    token_state[:, layout.SLOT] = torch.as_tensor(slots)
    token_state[:, layout.RETRY_GAP :] = 0
    return token_state
