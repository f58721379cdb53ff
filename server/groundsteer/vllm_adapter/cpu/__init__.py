"""A vLLM platform plugin that runs the CUDA wheel without a GPU. It does not depend on steering."""

import importlib.metadata
import os

ADAPTER_ENV_VAR = "GROUNDSTEER_CPU_ADAPTER"
# Set to 1 when the user passes no --dtype, which allows the vision encoder to run in bfloat16.
FAST_ENCODER_ENV_VAR = "GROUNDSTEER_CPU_FAST_ENCODER"


def platform_plugin() -> str | None:
    """The `vllm.platform_plugins` entry point: the platform class's path, or None if it is disabled."""
    if os.environ.get(ADAPTER_ENV_VAR) != "1":
        return None
    return "groundsteer.vllm_adapter.cpu.platform.TorchCpuPlatform"


def _has_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    # `device_count` queries NVML, so CUDA stays uninitialized for the workers.
    import torch

    return torch.cuda.device_count() > 0


def activate_if_needed() -> bool:
    """Enable the adapter for a CUDA wheel with no GPU, and return whether it is enabled.

    Call this before vLLM or Triton is imported.
    """
    if ADAPTER_ENV_VAR not in os.environ:
        build_tag = importlib.metadata.version("vllm").partition("+")[2]
        is_cuda_wheel = not build_tag or build_tag.startswith("cu")
        os.environ[ADAPTER_ENV_VAR] = str(int(is_cuda_wheel and not _has_gpu()))
    if os.environ[ADAPTER_ENV_VAR] != "1":
        return False
    # Without a GPU, vLLM enables Triton, and so the GPU model runner, only if CUDA_VISIBLE_DEVICES is empty.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    return True
