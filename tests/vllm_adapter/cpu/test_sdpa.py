"""Compares attention by matmul with PyTorch's fused kernel."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from groundsteer.vllm_adapter.cpu import sdpa


@pytest.fixture(autouse=True)
def force_matmul(monkeypatch):
    monkeypatch.setattr(sdpa, "prefers_matmul", lambda dtype: True)
    torch.manual_seed(0)


@pytest.mark.parametrize("query_len", [1, 7])
def test_masked_attention_matches_the_fused_kernel(query_len):
    query, (key, value) = torch.randn(3, 2, query_len, 16), torch.randn(2, 3, 2, 33, 16)
    mask = torch.where(torch.arange(33) < torch.tensor([1, 20, 33])[:, None], 0, -torch.inf)[:, None, None]
    expected = scaled_dot_product_attention(query, key, value, mask, scale=0.3)
    torch.testing.assert_close(sdpa.compute_attention(query, key, value, mask, 0.3), expected)


def test_vision_attention_matches_the_fused_kernel():
    qkv = torch.randn(3, 2, 25, 4, 16)
    expected = scaled_dot_product_attention(*qkv.transpose(2, 3)).transpose(1, 2)
    torch.testing.assert_close(sdpa.compute_vision_attention(*qkv), expected)
