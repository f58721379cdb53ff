"""Scaled dot-product attention by PyTorch's fused kernel or by matmuls, whichever is faster on this CPU."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# The maximum number of attention scores that the matmul implementation materializes.
MAX_NUM_SCORES = 4 << 20


@cache
def has_bfloat16() -> bool:
    """Whether the CPU has AVX-512 bfloat16 instructions."""
    return torch.cpu._is_avx512_bf16_supported()


@cache
def prefers_matmul(dtype: torch.dtype) -> bool:
    """Whether matmuls are faster: they use bfloat16 instructions without AMX, unlike the fused kernel."""
    return dtype == torch.bfloat16 and has_bfloat16() and not torch.cpu._is_amx_tile_supported()


def compute_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """`query`, `key` and `value` are [..., num_tokens, head_size]. `mask` is added to the scores."""
    if not prefers_matmul(query.dtype) or query.shape[:-1].numel() * key.shape[-2] > MAX_NUM_SCORES:
        return scaled_dot_product_attention(query, key, value, mask, scale=scale)
    scores = (query * scale) @ key.contiguous().mT
    return (scores if mask is None else scores.add_(mask)).softmax(-1) @ value.contiguous()


def compute_vision_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None = None, enable_gqa: bool = False
) -> Tensor:
    """A vision encoder's unmasked attention, on [num_images, num_patches, num_heads, head_size]."""
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if enable_gqa or not prefers_matmul(query.dtype):
        output = scaled_dot_product_attention(query, key, value, scale=scale, enable_gqa=enable_gqa)
        return output.transpose(1, 2)
    # One head at a time, so that its scores stay in the CPU cache.
    heads = zip(*(tensor.flatten(0, 1)[:, None, None] for tensor in (query, key, value)))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    output = torch.cat([compute_attention(q, k, v, None, scale) for q, k, v in heads])
    return output.view(query.shape).transpose(1, 2)
