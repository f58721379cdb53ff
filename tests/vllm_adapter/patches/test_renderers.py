"""Every renderer that vLLM can select gets the mixins, in `groundsteer serve` only."""

import asyncio
from unittest.mock import AsyncMock

import pytest
from vllm.multimodal.cache import factories
from vllm.renderers import ChatParams
from vllm.renderers.hf import HfRenderer
from vllm.renderers.registry import RENDERER_REGISTRY

from groundsteer.vllm_adapter import patches
from groundsteer.vllm_adapter.patches import renderers
from groundsteer.vllm_adapter.patches.conversations import EmptyContentMixin


@pytest.fixture(autouse=True)
def restore_vllm_globals(monkeypatch):
    monkeypatch.setattr(RENDERER_REGISTRY, "renderers", dict(RENDERER_REGISTRY.renderers))
    monkeypatch.setattr(factories, "LruKeyReplicatedSenderCache", factories.LruKeyReplicatedSenderCache)


@pytest.mark.parametrize("mode", list(RENDERER_REGISTRY.renderers))
def test_plugin_registers_a_subclass_with_the_mixins(monkeypatch, mode):
    base = RENDERER_REGISTRY.load_renderer_cls(mode)
    monkeypatch.setenv("VLLM_PLUGINS", "other,groundsteer")
    for _ in range(2):
        patches.load_plugin()
    subclass = RENDERER_REGISTRY.load_renderer_cls(mode)
    hf_mixins = (EmptyContentMixin,) if issubclass(base, HfRenderer) else ()
    assert subclass.__bases__ == (*renderers.COMMON_MIXINS, *hf_mixins, base)
    assert (subclass.__module__, subclass.__name__) == (base.__module__, base.__name__)
    renderers.check_renderer(object.__new__(subclass))


def test_plugin_does_nothing_in_stock_vllm(monkeypatch):
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    patches.load_plugin()
    assert RENDERER_REGISTRY.load_renderer_cls("hf") is HfRenderer
    assert factories.LruKeyReplicatedSenderCache is not factories.MultiModalProcessorOnlyCache


def test_renderer_without_the_mixins_is_rejected():
    with pytest.raises(RuntimeError, match="without groundsteer's request limits"):
        renderers.check_renderer(object.__new__(HfRenderer))


def test_native_chat_encoder_gets_no_tokenize_argument():
    renderers.register_renderers()
    renderer = object.__new__(RENDERER_REGISTRY.load_renderer_cls("qwen4"))
    renderer._apply_chat_template_async = encode = AsyncMock(return_value=[1, 2])
    params = ChatParams()
    assert asyncio.run(renderer._apply_chat_template_async([], params)) == [1, 2]
    encode.assert_awaited_once_with([], params)
