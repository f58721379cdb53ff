"""Keeps the API process's record of the engine's multimodal cache accurate.

vLLM stops sending an image once it has processed it, even if that request is then rejected and never
reaches the engine, so the next request with the image would get a 500. Here the API process keeps the
processed tensors, and omits them only after a request that contained them did reach the engine.
"""

import copy
from dataclasses import replace
from typing import TYPE_CHECKING

from vllm.multimodal.cache import factories
from vllm.multimodal.cache.lru import LruKeyReplicatedSenderCache

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.async_llm import AsyncLLM


def patch_sender_cache_factory() -> None:
    """Make the renderer's cache keep processed tensors. Call this before the engine client is built."""
    factories.LruKeyReplicatedSenderCache = factories.MultiModalProcessorOnlyCache  # type: ignore[misc, assignment]


def patch_engine_core_client(engine: "AsyncLLM") -> None:
    """Omit cached tensors at the moment that a request is sent to the engine core."""
    if factories._get_cache_type(engine.vllm_config) != "lru":
        return
    sender_cache, core_client = LruKeyReplicatedSenderCache(engine.model_config), engine.engine_core
    add_request, reset_mm_cache = core_client.add_request_async, core_client.reset_mm_cache_async

    async def add_request_without_cached_data(request: "EngineCoreRequest") -> None:
        # The same operations in the same order as the engine's cache, so that both evict the same items.
        features = list(request.mm_features or ())
        cache_keys = {
            index: feature.mm_hash or feature.identifier
            for index, feature in enumerate(features)
            if not feature.skip_mm_cache
        }
        for key in cache_keys.values():
            sender_cache.touch_sender_cache_item(key)
        for index, key in cache_keys.items():
            data, _ = sender_cache.get_and_update_item((features[index].data, []), key)  # type: ignore[arg-type]
            features[index] = replace(features[index], data=data)
        if cache_keys:
            request = copy.copy(request)
            request.mm_features = features
        await add_request(request)

    async def reset_both_caches() -> None:
        sender_cache.clear_cache()
        await reset_mm_cache()

    core_client.add_request_async = add_request_without_cached_data  # type: ignore[method-assign]
    core_client.reset_mm_cache_async = reset_both_caches  # type: ignore[method-assign]
