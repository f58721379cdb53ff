"""An OpenAI-compatible server that makes vision-language models hallucinate less."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from groundsteer.vllm_adapter.llm import LLM, SamplingParams

__all__ = ["DEFAULT_MODEL", "LLM", "SamplingParams"]

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def __getattr__(name: str) -> object:
    """Import vLLM only when `LLM` or `SamplingParams` is used, because that takes several seconds."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_module("groundsteer.vllm_adapter.launcher").configure_environment()
    return getattr(import_module("groundsteer.vllm_adapter.llm"), name)
