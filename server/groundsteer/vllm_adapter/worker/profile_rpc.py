"""The worker methods through which an API process loads and unloads profiles."""

from calibration_artifacts.profile import Profile
from groundsteer.steering.slot_manager import ProfileSlotManager


class ProfileRpcMixin:
    """Methods for `collective_rpc`. They return errors, as an exception would desynchronize the workers."""

    @property
    def _slot_manager(self) -> ProfileSlotManager:
        return vars(self)["model_runner"].slot_manager

    def check_free_slot(self, owner_id: str, digest: str) -> str | None:
        """Return an error message if `digest` is not loaded and no slot is free."""
        return self._slot_manager.check_free_slot(digest)

    def load_profile(self, owner_id: str, digest: str, data: bytes) -> str | None:
        """Load the serialized profile `data` for an API process. Return an error message on failure."""
        return self._slot_manager.acquire_slot(owner_id, digest, Profile.from_bytes(data))

    def release_profile(self, owner_id: str, digest: str) -> None:
        """Remove an API process's reference to a profile."""
        self._slot_manager.release_slot(owner_id, digest)
