"""Idefics3 and SmolVLM with a faster vision encoder, which dominates the latency of an uncached image.

`platform.py` registers the model classes by name, so this module is imported only for these architectures.
"""

import os

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.models.idefics2_vision_model import Idefics2VisionTransformer
from vllm.model_executor.models.idefics3 import Idefics3ForConditionalGeneration
from vllm.model_executor.models.smolvlm import SmolVLMForConditionalGeneration
from vllm.model_executor.models.utils import maybe_prefix
from vllm.utils.torch_utils import set_default_torch_dtype

from groundsteer.vllm_adapter.cpu import FAST_ENCODER_ENV_VAR
from groundsteer.vllm_adapter.cpu.sdpa import has_bfloat16


class TileEncoder(Idefics2VisionTransformer):
    """Encodes one tile at a time: a batch's larger activations would page-fault anew at every layer."""

    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        # The language model keeps its dtype: in float32, a completion does not depend on its batch.
        self.output_dtype = torch.get_default_dtype()
        use_bfloat16 = os.environ.get(FAST_ENCODER_ENV_VAR) == "1" and has_bfloat16()
        vision_config = vllm_config.model_config.hf_config.vision_config
        with set_default_torch_dtype(torch.bfloat16 if use_bfloat16 else self.output_dtype):
            super().__init__(vision_config, quant_config=vllm_config.quant_config, prefix=prefix)

    def forward(self, pixel_values: Tensor, **tile_inputs: Tensor | None) -> Tensor:  # type: ignore[override]
        """Return [num_tiles, num_patches, hidden_size]. The first dimension of every input is the tile."""
        inputs = {name: tensor for name, tensor in tile_inputs.items() if tensor is not None}
        hidden_states = []
        for index, tile in enumerate(pixel_values.split(1)):
            kwargs = {name: tensor[index : index + 1] for name, tensor in inputs.items()}
            hidden_states.append(super().forward(tile, **kwargs))  # type: ignore[arg-type]
        return torch.cat(hidden_states).to(self.output_dtype)


class TiledIdefics3(Idefics3ForConditionalGeneration):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        # vLLM substitutes a placeholder on later pipeline stages, and when images are disabled.
        if isinstance(self.model.vision_model, Idefics2VisionTransformer):
            self.model.vision_model = TileEncoder(vllm_config, maybe_prefix(prefix, "model.vision_model"))


class TiledSmolVLM(TiledIdefics3, SmolVLMForConditionalGeneration):
    """`TiledIdefics3` with SmolVLM's multimodal processor."""
