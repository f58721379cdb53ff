"""vLLM's CPU platform, with PyTorch implementations replacing its compiled kernels."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import torch
from vllm.platforms.cpu import CpuPlatform

from calibration_artifacts.errors import UserError
from groundsteer.vllm_adapter.cpu import moe_conv

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.utils.argparse_utils import FlexibleArgumentParser

DEFAULT_KV_CACHE_BYTES = 2 << 30
# Registered by name, so that a model's module is imported only when its architecture is loaded.
MODEL_CLASSES = {
    "Idefics3ForConditionalGeneration": "groundsteer.vllm_adapter.cpu.encoder:TiledIdefics3",
    "SmolVLMForConditionalGeneration": "groundsteer.vllm_adapter.cpu.encoder:TiledSmolVLM",
}

_library = torch.library.Library("_C", "FRAGMENT")
_library.define("init_cpu_memory_env(int[] nodes) -> ()")
_library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
# Activation layers look these ops up in their constructors, but run their PyTorch implementations.
for _name in ("gelu_quick", "gelu_new", "gelu_fast"):
    _library.define(f"{_name}(Tensor(a!) out, Tensor input) -> ()")
for _schema, _function in moe_conv.OPS.items():
    _library.impl(_library.define(_schema), _function, "CPU")


def _register_models() -> None:
    from vllm.model_executor.models.registry import ModelRegistry

    for architecture, model_class in MODEL_CLASSES.items():
        ModelRegistry.register_model(architecture, model_class)


class TorchCpuPlatform(CpuPlatform):
    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        # `--dtype auto` selects the checkpoint's dtype if it is listed, and bfloat16 is slow on most CPUs.
        return [torch.float32]

    @classmethod
    def import_kernels(cls) -> None:
        """Import nothing: the CUDA wheel has no CPU kernels."""

    @classmethod
    def get_attn_backend_cls(cls, *args: object, **kwargs: object) -> str:
        return "groundsteer.vllm_adapter.cpu.attention.SdpaBackend"

    @classmethod
    def pre_register_and_update(cls, parser: FlexibleArgumentParser | None = None) -> None:
        """Register the models before vLLM caches their classes: a forked worker inherits that cache."""
        _register_models()

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        cache_config, parallel_config = vllm_config.cache_config, vllm_config.parallel_config
        if cache_config.cache_dtype != "auto":
            raise UserError(f"--kv-cache-dtype {cache_config.cache_dtype} needs a GPU or a CPU build of vLLM")
        executor_backend = parallel_config.distributed_executor_backend
        start_method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        super().check_and_update_config(vllm_config)
        # CpuPlatform forces a separate, spawned worker process to bind threads for its compiled kernels,
        # which are not used here.
        parallel_config.distributed_executor_backend = executor_backend
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = start_method
        if os.environ.get("GROUNDSTEER_CPU_ASYNC") == "1":
            vllm_config.scheduler_config.async_scheduling = True
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        cache_config.kv_cache_memory_bytes = cache_config.kv_cache_memory_bytes or DEFAULT_KV_CACHE_BYTES

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: VllmConfig) -> None:
        """Skip CpuPlatform's override, so that the attention backend selects the block size."""
        super(CpuPlatform, cls).update_block_size_for_backend(vllm_config)

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Install the adapter in a worker process, before the worker is constructed."""
        from groundsteer.vllm_adapter.cpu import overrides

        _register_models()
        overrides.install_overrides()
