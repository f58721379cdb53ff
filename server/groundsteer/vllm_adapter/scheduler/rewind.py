"""Keeps a request's KV cache in a state from which a rollback recomputes as few tokens as possible.

An attention cache is rewound in place: the request keeps its blocks, and only its position moves back. For
that, the blocks of uncommitted tokens must be private, and those that have just left a sliding window must
still exist. Recurrent state cannot move back, so such a request resumes from its last committed checkpoint.
"""

from collections.abc import Mapping

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_coordinator import KVCacheCoordinator
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    SlidingWindowManager,
)
from vllm.v1.request import Request

from groundsteer.steering.retraction import MAX_UNCOMMITTED_TOKENS

_WINDOWED_MANAGERS = frozenset({SlidingWindowManager, ChunkedLocalAttentionManager})
# These drafters keep no state other than a KV cache. "mtp" must also have a single module.
_STATELESS_DRAFTERS = frozenset({"ngram", "eagle", "eagle3", "mtp", "draft_model"})


def can_retain_blocks(config: VllmConfig, coordinator: KVCacheCoordinator) -> bool:
    """vLLM sizes a window's blocks for one prefill chunk more than the window, which must cover ours."""
    has_window = any(type(manager) in _WINDOWED_MANAGERS for manager in coordinator.single_type_managers)
    return not has_window or config.scheduler_config.max_num_batched_tokens > MAX_UNCOMMITTED_TOKENS


def can_rewind(config: VllmConfig, coordinator: KVCacheCoordinator) -> bool:
    """Return whether a request's position is its only state, in the cache and in the worker."""
    manager_types = {type(manager) for manager in coordinator.single_type_managers}
    speculation = config.speculative_config
    has_stateful_drafter = speculation and (
        speculation.method not in _STATELESS_DRAFTERS or config.num_prefill_lookahead_tokens > 1
    )
    return (
        manager_types <= {FullAttentionManager, *_WINDOWED_MANAGERS}
        and can_retain_blocks(config, coordinator)
        and not has_stateful_drafter
        and not config.model_config.logits_processors
    )


def retain_uncommitted_blocks(coordinator: KVCacheCoordinator, rewind_limits: Mapping[str, int]) -> None:
    """Make `coordinator` treat a request as computed only up to `rewind_limits[request_id]`.

    It then hashes no later block, and frees no block that the token at that position attends to.
    """
    cache_blocks, remove_skipped_blocks = coordinator.cache_blocks, coordinator.remove_skipped_blocks

    def cache_committed_blocks(request: Request, num_computed_tokens: int) -> None:
        limit = rewind_limits.get(request.request_id, num_computed_tokens)
        cache_blocks(request, min(num_computed_tokens, limit))

    def remove_committed_blocks(
        request_id: str, processed_computed_tokens: int, num_prompt_tokens: int | None = None
    ) -> None:
        limit = rewind_limits.get(request_id, processed_computed_tokens)
        remove_skipped_blocks(request_id, min(processed_computed_tokens, limit), num_prompt_tokens)

    coordinator.cache_blocks = cache_committed_blocks  # type: ignore[method-assign]
    if any(type(manager) is not FullAttentionManager for manager in coordinator.single_type_managers):
        coordinator.remove_skipped_blocks = remove_committed_blocks  # type: ignore[method-assign]
