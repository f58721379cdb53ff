"""Installs the patches in an API process. Those that must precede its engine client are in `load_plugin`."""

from argparse import Namespace
from functools import cache

from vllm.v1.engine.async_llm import AsyncLLM

from groundsteer.vllm_adapter.image_io import CachingImageIO
from groundsteer.vllm_adapter.patches import (
    conversations,
    embeddings,
    error_messages,
    media,
    mm_cache,
    renderers,
    sampling,
    streaming,
)


@cache
def _patch_classes() -> None:
    """Runs once, though a process may create several `LLM` objects."""
    conversations.patch_anthropic_prefill()
    embeddings.patch_embedding_validation()
    error_messages.patch_error_messages()
    sampling.patch_grammar_validation()
    streaming.patch_stream_serialization()
    streaming.patch_stats_copy()


def install_patches(engine: AsyncLLM, args: Namespace) -> None:
    """Call for each engine client, before it accepts requests. `args` holds the server's flags."""
    renderers.check_renderer(engine.renderer)
    mm_cache.patch_engine_core_client(engine)
    _patch_classes()
    CachingImageIO.configure_cache(args.mm_processor_cache_gb)
    media.PublicMediaConnector.shared_connection = media.PublicConnection(args.allow_private_host)
