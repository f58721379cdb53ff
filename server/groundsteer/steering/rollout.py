"""The operator's default steering, and the traffic split, for requests without a `steering` field."""

import hashlib
import random
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from calibration_artifacts.settings import Steering


class Arm(StrEnum):
    STEERED = "steered"
    # Unsteered completions, whose gates are evaluated only for the metrics.
    PLAIN = "plain"


@dataclass(frozen=True)
class Rollout:
    # None means unsteered.
    default: Steering | None
    steered_fraction: float

    def assign_arm(self, body: Mapping[str, object]) -> Arm:
        """Return the arm for a request body.

        A user's bucket is the same on every replica, so raising `steered_fraction` only adds users.
        """
        user = body.get("user") or body.get("safety_identifier")
        if isinstance(user, str):
            bucket = int.from_bytes(hashlib.sha256(user.encode(errors="replace")).digest()[:6]) / 2**48
        else:
            bucket = random.random()
        return Arm.STEERED if bucket < self.steered_fraction else Arm.PLAIN
