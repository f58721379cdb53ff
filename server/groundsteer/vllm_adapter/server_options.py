"""The options that groundsteer adds to vLLM's, and their defaults. This module imports no torch."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

# The requests that `LLM` and `run-batch` keep in progress. Each holds its preprocessed images in memory.
DEFAULT_MAX_CONCURRENCY = 256


@dataclass(frozen=True)
class ServerOptions:
    """Each field is the flag of `groundsteer serve` with that name."""

    profile: Sequence[str] = ()
    profile_dir: Path | None = None
    profile_layers: Sequence[str] = ()
    profile_slots: int = 8
    # JSON.
    default_steering: str = "true"
    steer_share: float = 1.0
    same_model_as: str | None = None
    max_body_mb: int = 100
    allow_private_host: Sequence[str] = ()

    @classmethod
    def from_args(cls, args: Namespace) -> Self:
        """Take the fields that `args` has."""
        return cls(**{field.name: getattr(args, field.name) for field in fields(cls) if field.name in args})
