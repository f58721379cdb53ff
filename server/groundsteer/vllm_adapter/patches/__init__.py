"""Fixes and limits for vLLM that are independent of steering. `install` lists them."""

import os

from groundsteer.steering.request_args import PLUGIN_KEY


def load_plugin() -> None:
    """The `vllm.general_plugins` entry point, which runs first in each API and worker process.

    vLLM also calls it in `vllm serve`, where it does nothing: only groundsteer sets VLLM_PLUGINS.
    """
    if PLUGIN_KEY in os.environ.get("VLLM_PLUGINS", "").split(","):
        from groundsteer.vllm_adapter.patches import engine_lifetime, mm_cache, renderers, shm_cache

        engine_lifetime.bind_engine_to_parent()
        renderers.register_renderers()
        mm_cache.patch_sender_cache_factory()
        shm_cache.patch_worker_cache()
