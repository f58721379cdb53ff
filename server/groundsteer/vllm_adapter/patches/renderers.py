"""Registers, for each of vLLM's renderers, a subclass with groundsteer's mixins."""

from functools import cache

from vllm.renderers import BaseRenderer
from vllm.renderers.hf import HfRenderer
from vllm.renderers.registry import RENDERER_REGISTRY, RendererRegistry

from groundsteer.vllm_adapter.patches.conversations import EmptyContentMixin
from groundsteer.vllm_adapter.patches.media import MediaUuidMixin
from groundsteer.vllm_adapter.patches.media_budget import MediaBudgetMixin
from groundsteer.vllm_adapter.patches.tokenization import TokenizationLimitMixin

COMMON_MIXINS = TokenizationLimitMixin, MediaUuidMixin, MediaBudgetMixin
_base_registry = RendererRegistry()


def register_renderers() -> None:
    """Point each renderer mode at the attribute of this module that has the mode's name. Idempotent."""
    for mode, (module, class_name) in list(RENDERER_REGISTRY.renderers.items()):
        if module != __name__:
            _base_registry.renderers[mode] = module, class_name
            # `register` would log a warning for each entry that it overwrites.
            del RENDERER_REGISTRY.renderers[mode]
            RENDERER_REGISTRY.register(mode, __name__, mode)


def check_renderer(renderer: BaseRenderer) -> None:
    """Raise RuntimeError if `renderer` lacks the mixins, and so would serve without their limits."""
    if not all(isinstance(renderer, mixin) for mixin in COMMON_MIXINS):
        raise RuntimeError(
            f"{type(renderer).__name__} was built without groundsteer's request limits. Reinstall "
            "groundsteer to register its `vllm.general_plugins` entry point, or use --api-server-count 1."
        )


@cache
def _create_subclass(base: type[BaseRenderer]) -> type[BaseRenderer]:
    hf_mixins = (EmptyContentMixin,) if issubclass(base, HfRenderer) else ()
    # vLLM derives its render fingerprint from the class's name and module, so both are preserved.
    return type(base.__name__, (*COMMON_MIXINS, *hf_mixins, base), {"__module__": base.__module__})


def __getattr__(mode: str) -> type[BaseRenderer]:
    """Create a subclass on demand, so that only the selected renderer and its dependencies are imported."""
    if mode not in _base_registry.renderers:
        raise AttributeError(f"module {__name__!r} has no attribute {mode!r}")
    return _create_subclass(_base_registry.load_renderer_cls(mode))
