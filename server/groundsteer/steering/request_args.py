"""The per-request steering arguments, as the API process, the scheduler and the worker share them."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import msgspec

from steering_kernels import layout

# The key of groundsteer's entry in vLLM's `additional_config` and in a request's `extra_args`.
PLUGIN_KEY = "groundsteer"


class RetractionPolicy(NamedTuple):
    """Retract claims whose `p_absent` exceeds `threshold`, at most `retries` times."""

    threshold: float = 1.0
    retries: int = 0


class RollbackConstraint(msgspec.Struct, frozen=True):
    """A request's length after a rollback, and the constraint on its next token."""

    # The prompt is included.
    num_tokens: int
    banned_token_id: int | None
    forced_token_id: int | None


class SteeringArgs(msgspec.Struct, frozen=True):
    # One row of `request_params`; see `steering_kernels.layout`.
    params_row: tuple[float, ...]
    profile_digest: str
    # Salts the block hashes of a request whose steering changes the KV cache.
    cache_key: str | None
    # None unless the claim probes are read.
    retraction_policy: RetractionPolicy | None
    starts_in_reasoning: bool
    # Set by the API process, to match engine outputs with their HTTP request.
    tracking_id: int | None = None
    # Set by the scheduler.
    rollback: RollbackConstraint | None = None

    @property
    def num_scored_prompt_tokens(self) -> int:
        """The number of prompt tokens before the last whose gate values are returned too."""
        return int(max(0, -self.params_row[layout.FIRST_POSITION]))


class _HasExtraArgs(Protocol):
    @property
    def extra_args(self) -> Mapping[str, object] | None: ...


def get_steering_args(sampling_params: _HasExtraArgs | None) -> SteeringArgs | None:
    """Return the arguments in vLLM's `SamplingParams`, or None for an unsteered request.

    The API process sends them to the engine core as msgpack, so they arrive there as a dictionary.
    """
    extra_args = (sampling_params and sampling_params.extra_args) or {}
    return msgspec.convert(extra_args.get(PLUGIN_KEY), SteeringArgs | None)
