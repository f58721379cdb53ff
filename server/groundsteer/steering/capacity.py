"""The shapes of the profile buffers, which are fixed once the model is compiled or captured."""

from collections.abc import Collection, Iterable
from typing import Self

from pydantic import BaseModel

from calibration_artifacts.profile import Profile
from steering_kernels.methods import RESIDUAL_STREAM_METHODS


class LayerCapacity(BaseModel):
    """One profile's maximum number of rules at a layer, and of conditions per rule."""

    rules: int = 0
    conditions: int = 0
    # Whether a rule at this layer may add a steering vector to the residual stream.
    has_vectors: bool = False

    def __or__(self, other: "LayerCapacity") -> "LayerCapacity":
        return LayerCapacity(
            rules=max(self.rules, other.rules),
            conditions=max(self.conditions, other.conditions),
            has_vectors=self.has_vectors or other.has_vectors,
        )


# These exceed what `calibrate`, `profile train` and `profile import` write.
RESERVED_LAYER_CAPACITY = LayerCapacity(rules=12, conditions=3, has_vectors=True)
RESERVED_RANK, RESERVED_RERANKING_RULES = 32, 8
# A new version is loaded before the old one is released, so replacing a profile needs a spare slot.
SWAP_SLOTS = 1


class BufferCapacity(BaseModel):
    """The buffers hold `slots` profiles, each within `layers`, MGAP's `rank` and `reranking_rules`."""

    slots: int
    layers: dict[int, LayerCapacity]
    rank: int
    reranking_rules: int

    @classmethod
    def from_profiles(cls, profiles: Collection[Profile]) -> Self:
        """Return the smallest capacity that holds all of `profiles`."""
        layers: dict[int, LayerCapacity] = {}
        for profile in profiles:
            for layer in sorted({layer for _, layer in profile.rules}):
                rules_by_method = {
                    method: rules for (method, index), rules in profile.rules.items() if index == layer
                }
                layers[layer] = layers.get(layer, LayerCapacity()) | LayerCapacity(
                    rules=sum(len(rules.condition_weights) for rules in rules_by_method.values()),
                    conditions=max(rules.condition_weights.shape[1] for rules in rules_by_method.values()),
                    has_vectors=bool(rules_by_method.keys() & RESIDUAL_STREAM_METHODS),
                )
        return cls(
            slots=len(profiles),
            layers=layers,
            rank=max((len(profile.basis) for profile in profiles if profile.basis is not None), default=0),
            reranking_rules=max((len(profile.get_reranking_vectors()) for profile in profiles), default=0),
        )

    def with_reserve(self, slots: int, layers: Iterable[int]) -> "BufferCapacity":
        """Return a capacity for `slots` more profiles, at the current layers and at `layers`."""
        return BufferCapacity(
            slots=self.slots + slots + SWAP_SLOTS,
            layers={
                layer: self.layers.get(layer, RESERVED_LAYER_CAPACITY) | RESERVED_LAYER_CAPACITY
                for layer in {*self.layers, *layers}
            },
            rank=max(self.rank, RESERVED_RANK),
            reranking_rules=max(self.reranking_rules, RESERVED_RERANKING_RULES),
        )

    def get_capacity_error(self, profile: Profile) -> str | None:
        """Return an error message if `profile` does not fit in a slot."""
        required = BufferCapacity.from_profiles([profile])
        if missing := sorted(required.layers.keys() - self.layers.keys()):
            layers = " ".join(map(str, missing))
            return (
                f"no steering buffers are allocated for layers {layers}; "
                f"restart with --profile-layers {layers}"
            )
        fits = required.rank <= self.rank and required.reranking_rules <= self.reranking_rules
        if fits and all(
            self.layers[layer] | capacity == self.layers[layer] for layer, capacity in required.layers.items()
        ):
            return None
        return (
            "it has more rules or a higher MGAP rank than the steering buffers hold; "
            "restart with the file in --profile-dir"
        )
