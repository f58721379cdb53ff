"""RMSNorm and rotary embeddings on Numba kernels, registered as out-of-tree custom ops.

Inputs that the kernels do not support fall back to vLLM's PyTorch implementation.
"""

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers import rotary_embedding as rope
from vllm.model_executor.layers.layernorm import RMSNorm

from groundsteer.vllm_adapter.cpu import numba_kernels


def _is_kernel_input(tensor: Tensor) -> bool:
    is_eager = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
    return is_eager and tensor.dtype == torch.float32 and tensor.ndim == 2


class NumbaRMSNorm(RMSNorm):
    def forward_native(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        weight = self.weight
        normalizes_full_rows = weight.shape == x.shape[1:] and self.variance_size_override is None
        if not (normalizes_full_rows and _is_kernel_input(x) and weight.dtype == x.dtype):
            return super().forward_native(x, residual)
        hidden_states = x.contiguous() if residual is None else x + residual
        output = np.empty(hidden_states.shape, np.float32)
        numba_kernels.rms_norm(hidden_states.numpy(), weight.detach().numpy(), self.variance_epsilon, output)
        return torch.from_numpy(output) if residual is None else (torch.from_numpy(output), hidden_states)


class NumbaRotaryEmbedding(rope.RotaryEmbedding):
    def forward_native(
        self, positions: Tensor, query: Tensor, key: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        cache = self.cos_sin_cache
        rotates_full_heads = self.is_neox_style and cache.shape[1] == self.head_size
        if key is None or not (
            rotates_full_heads
            and _is_kernel_input(query)
            and _is_kernel_input(key)
            and cache.dtype == query.dtype
        ):
            return super().forward_native(positions, query, key)
        # Index with NumPy, because the kernel does not check that `positions` is in bounds.
        cos_sin = cache.numpy()[positions.numpy().ravel()[: query.shape[0]]]
        rotated_query, rotated_key = query.numpy().copy(), key.numpy().copy()
        numba_kernels.apply_rotary_embedding(rotated_query, cos_sin)
        numba_kernels.apply_rotary_embedding(rotated_key, cos_sin)
        return torch.from_numpy(rotated_query), torch.from_numpy(rotated_key)


# vLLM matches an out-of-tree op by the exact class name, so each subclass that only changes
# `cos_sin_cache` needs a replacement too.
class NumbaDynamicNTKAlphaRope(NumbaRotaryEmbedding, rope.DynamicNTKAlphaRotaryEmbedding): ...


class NumbaDynamicNTKScalingRope(NumbaRotaryEmbedding, rope.DynamicNTKScalingRotaryEmbedding): ...


class NumbaGemma4Rope(NumbaRotaryEmbedding, rope.Gemma4RotaryEmbedding): ...


class NumbaLinearScalingRope(NumbaRotaryEmbedding, rope.LinearScalingRotaryEmbedding): ...


class NumbaLlama3Rope(NumbaRotaryEmbedding, rope.Llama3RotaryEmbedding): ...


class NumbaNTKScalingRope(NumbaRotaryEmbedding, rope.NTKScalingRotaryEmbedding): ...


class NumbaYaRNScalingRope(NumbaRotaryEmbedding, rope.YaRNScalingRotaryEmbedding): ...


REPLACEMENTS: dict[type[CustomOp], type[CustomOp]] = {
    RMSNorm: NumbaRMSNorm,
    rope.RotaryEmbedding: NumbaRotaryEmbedding,
    rope.DynamicNTKAlphaRotaryEmbedding: NumbaDynamicNTKAlphaRope,
    rope.DynamicNTKScalingRotaryEmbedding: NumbaDynamicNTKScalingRope,
    rope.Gemma4RotaryEmbedding: NumbaGemma4Rope,
    rope.LinearScalingRotaryEmbedding: NumbaLinearScalingRope,
    rope.Llama3RotaryEmbedding: NumbaLlama3Rope,
    rope.NTKScalingRotaryEmbedding: NumbaNTKScalingRope,
    rope.YaRNScalingRotaryEmbedding: NumbaYaRNScalingRope,
}


def register_layers() -> None:
    """Make vLLM instantiate each class of `REPLACEMENTS` as its replacement. Call once per process."""
    for original, replacement in REPLACEMENTS.items():
        CustomOp.register_oot(replacement, name=original.__name__)
        # `register_oot` overwrites the op's name, by which `custom_ops` enables or disables it.
        replacement.name = original.name  # type: ignore[attr-defined]
