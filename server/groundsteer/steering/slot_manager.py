"""Assigns profiles to the slots of a worker's steering buffers."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from calibration_artifacts.profile import Profile
from groundsteer.steering.capacity import BufferCapacity
from groundsteer.steering.request_args import SteeringArgs
from steering_kernels import layout


@dataclass
class SlotEntry:
    profile: Profile
    slot: int
    # The API processes that may still send requests for it.
    owner_ids: set[str] = field(default_factory=set)


class ProfileSlotManager:
    def __init__(self, capacity: BufferCapacity, write: Callable[[int, Profile], None]) -> None:
        """`write(slot, profile)` copies a profile into that slot of every buffer, in place."""
        self.capacity, self.write = capacity, write
        self.entries: dict[str, SlotEntry] = {}

    def check_free_slot(self, digest: str) -> str | None:
        """Return an error message if `digest` is not loaded and no slot is free."""
        if digest in self.entries or len(self.entries) < self.capacity.slots:
            return None
        return "no slot is free until requests on replaced versions finish; wait, or raise --profile-slots"

    def acquire_slot(self, owner_id: str, digest: str, profile: Profile) -> str | None:
        """Load `profile` into a free slot, unless it is loaded. Return an error message on failure."""
        if digest not in self.entries:
            if error_message := self.capacity.get_capacity_error(profile) or self.check_free_slot(digest):
                return error_message
            used_slots = {entry.slot for entry in self.entries.values()}
            slot = min(set(range(self.capacity.slots)) - used_slots)
            self.write(slot, profile)
            self.entries[digest] = SlotEntry(profile, slot)
        self.entries[digest].owner_ids.add(owner_id)
        return None

    def release_slot(self, owner_id: str, digest: str) -> None:
        """Remove `owner_id`'s reference to a profile, and free its slot if no reference remains."""
        if entry := self.entries.get(digest):
            entry.owner_ids.discard(owner_id)
            if not entry.owner_ids:
                del self.entries[digest]

    def build_params_row(self, steering: SteeringArgs | None) -> np.ndarray:
        """Return a request's [PARAMS_WIDTH] row of `request_params`, pointing at its profile's slot."""
        row = np.array(steering.params_row if steering else layout.create_disabled_row(), np.float32)
        # A profile is released only after its requests end, so a request without an entry was aborted.
        if steering and (entry := self.entries.get(steering.profile_digest)):
            row[layout.PROFILE] = entry.slot
            if row[layout.RANK_STOP]:
                row[[layout.RANK_START, layout.RANK_STOP]] += entry.slot * self.capacity.rank
        return row
