"""Model aliases `MODEL:plain`, `MODEL:watch` and `MODEL:PROFILE`, for clients that can only set `model`."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from starlette.datastructures import State

from groundsteer.steering.registry import ProfileRegistry

# `plain` runs unsteered. `watch` computes and reports gate values without changing the output.
PLAIN, WATCH = "plain", "watch"


class Alias(NamedTuple):
    """A parsed `MODEL:VARIANT`. `variant` is PLAIN, WATCH or a profile name."""

    model: str
    variant: str

    @property
    def profile(self) -> str | None:
        return None if self.variant in (PLAIN, WATCH) else self.variant


class NamedModel(Protocol):
    @property
    def name(self) -> str: ...


class ServedModels(Protocol):
    """The attributes of vLLM's `OpenAIServingModels` that `resolve_alias` reads."""

    @property
    def base_model_paths(self) -> Sequence[NamedModel]: ...

    @property
    def lora_requests(self) -> Mapping[str, object]: ...


def _list_variants(registry: ProfileRegistry) -> list[str]:
    return list(dict.fromkeys([PLAIN, *[WATCH] * bool(registry.profiles), *registry.profiles]))


def resolve_alias(name: object, models: ServedModels, registry: ProfileRegistry) -> Alias | None:
    """Parse a request's `model` as an alias. The name of a served model or LoRA adapter is never one."""
    served_names = {base_model.name for base_model in models.base_model_paths} | models.lora_requests.keys()
    if not isinstance(name, str) or name in served_names:
        return None
    for variant in _list_variants(registry):
        if (model := name.removesuffix(f":{variant}")) in served_names:
            return Alias(model, variant)
    return None


def rewrite_model_name(body: bytearray, model: str) -> None:
    """Override `model` in the JSON `body`, in place, by appending a duplicate key.

    The parser keeps the last duplicate. Serializing a large body again would block the event loop.
    """
    body[body.rindex(b"}") :] = f', "model": {json.dumps(model)}}}'.encode()


def patch_model_listing(state: State) -> None:
    """Add every served model's aliases to `GET /v1/models`."""
    models = state.openai_serving_models
    list_served_models = models.show_available_models

    async def list_models_with_aliases() -> object:
        model_list = await list_served_models()
        cards_by_id = {card.id: card for card in model_list.data}
        model_list.data += [
            card.model_copy(update={"id": alias, "parent": name})
            for name, card in cards_by_id.items()
            for variant in _list_variants(state.profile_manager.registry)
            if (alias := f"{name}:{variant}") not in cards_by_id
        ]
        return model_list

    models.show_available_models = list_models_with_aliases
