"""Keeps the profiles that an API process serves synchronized with --profile-dir and with the workers."""

import asyncio
import logging
import uuid
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from calibration_artifacts.profile import Profile, ProfileError
from calibration_artifacts.settings import Steering
from groundsteer.api import metrics
from groundsteer.steering.capacity import SWAP_SLOTS
from groundsteer.steering.profile_directory import ProfileDirectory
from groundsteer.steering.profile_selection import (
    DEFAULT_NAME,
    build_registry,
    get_default_error,
    get_default_name,
    revert_profile,
    select_profiles,
)
from groundsteer.steering.registry import ProfileRegistry
from groundsteer.vllm_adapter.config import get_buffer_capacity

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM

POLL_INTERVAL_SECONDS = 1
logger = logging.getLogger("vllm.groundsteer")


def _log_profile_warnings(name: str, profile: Profile) -> None:
    if not profile.recommended.get_enabled():
        logger.warning(
            "Profile %r recommends no method, so it steers only if `steering` or --default-steering "
            "names one of: %s",
            name,
            ", ".join(profile.metadata.methods),
        )
    if profile.lacks_scopes:
        logger.warning(
            "Profile %r has no scope conditions, so guard can act on question forms that it was not fitted "
            "on. Add them with `groundsteer calibrate MODEL --rescope FILE --images DIR -o FILE`.",
            name,
        )


class ProfileManager:
    """Serves `static_registry`, which the workers load at start-up, and the profiles in `directory`."""

    def __init__(
        self,
        engine: "AsyncLLM",
        static_registry: ProfileRegistry,
        directory: ProfileDirectory | None,
        default_steering: Steering | None,
    ) -> None:
        self.default_steering = default_steering
        self.capacity = get_buffer_capacity(engine.vllm_config)
        self.engine, self.static_registry, self.directory = engine, static_registry, directory
        # Replaced atomically, never mutated, so that each request sees a consistent snapshot.
        self.registry = static_registry
        # The error message for each rejected file, by profile name.
        self.file_errors: dict[str, str] = {}
        self._directory_profiles: dict[str, Profile] = {}
        self._static_digests = {profile.digest for profile in static_registry.profiles.values()}
        # The other profiles that the workers have loaded for this process.
        self._loaded_digests: set[str] = set()
        # The number of running requests, by profile digest.
        self._request_counts = Counter[str]()
        self._owner, self._rpc_lock = uuid.uuid4().hex, asyncio.Lock()

    async def start(self) -> None:
        """Initialize the metrics, load the directory's profiles, and start polling it."""
        metrics.initialize_series(self.registry, ProfileRegistry({}))
        for name, profile in self.static_registry.profiles.items():
            _log_profile_warnings(name, profile)
        if self.directory:
            await self._refresh(self.directory)
            self._watch_task = asyncio.create_task(self._watch_directory(self.directory))

    @asynccontextmanager
    async def pin_profile(self, profile: Profile | None) -> AsyncIterator[None]:
        """Keep `profile` loaded in the workers for this context, even if its file changes or is removed."""
        if profile is None:
            yield
            return
        self._request_counts[profile.digest] += 1
        try:
            # Shielded, so that a client's disconnect cannot leak a slot in the workers.
            if profile.digest not in self._loaded_digests | self._static_digests and (
                error_message := await asyncio.shield(self._load_profile(profile))
            ):
                raise ProfileError(error_message)
            yield
        finally:
            self._request_counts -= Counter([profile.digest])

    async def _watch_directory(self, directory: ProfileDirectory) -> None:
        last_error = None
        while not self.engine.errored:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            try:
                await self._refresh(directory)
                last_error = None
            except Exception as error:
                # The directory may be missing temporarily. After any error, keep serving and poll again.
                if repr(error) != last_error:
                    logger.warning("Cannot scan %s, so the profiles are unchanged: %r", directory.path, error)
                last_error = repr(error)

    async def _refresh(self, directory: ProfileDirectory) -> None:
        await asyncio.to_thread(directory.scan)
        await self._release_idle_profiles()
        files, errors = dict(directory.profiles), {}
        while True:
            selected, default_errors = select_profiles(
                self.default_steering, self.static_registry, self._directory_profiles, files
            )
            if not (failure := await self._load_changed_profiles(selected)):
                break
            # Without this file, --default-steering may resolve to another profile, so select again.
            name, errors[name] = failure
            revert_profile(files, name, self._directory_profiles)
        self._directory_profiles = selected
        registry = build_registry(self.static_registry, selected)
        errors = default_errors | errors | directory.file_errors
        if self.default_steering and (error := get_default_error(self.default_steering, registry)):
            default_name = get_default_name(self.default_steering, registry) or self.default_steering.profile
            errors.setdefault(
                default_name or DEFAULT_NAME,
                f"requests are unsteered until --default-steering can run ({error})",
            )
        self._publish_registry(registry, errors)

    async def _load_changed_profiles(self, selected: dict[str, Profile]) -> tuple[str, str] | None:
        """Load the new versions into the workers. Return the name and error of the first that fails."""
        digests_by_name = {
            name: profile.digest for name, profile in self._directory_profiles.items() if name in selected
        }
        max_profiles = self.capacity.slots - SWAP_SLOTS
        for name in sorted(selected, key=lambda name: (name != DEFAULT_NAME, name)):
            if digests_by_name.get(name) == selected[name].digest:
                continue
            digests_by_name[name] = selected[name].digest
            if error := self.capacity.get_capacity_error(selected[name]):
                return name, error
            if len(self._static_digests.union(digests_by_name.values())) > max_profiles:
                return name, f"all {max_profiles} slots are in use; remove a file, or raise --profile-slots"
            if error := await self._load_profile(selected[name]):
                return name, error
        return None

    def _publish_registry(self, registry: ProfileRegistry, errors: dict[str, str]) -> None:
        old_digests, new_digests = (
            {name: profile.digest for name, profile in snapshot.profiles.items()}
            for snapshot in (self.registry, registry)
        )
        for name, digest in new_digests.items() - old_digests.items():
            logger.info("Profile %r is now at version %s", name, digest[:12])
            _log_profile_warnings(name, registry.profiles[name])
        for name in old_digests.keys() - new_digests.keys():
            logger.info("Profile %r was removed", name)
        for name, error_message in errors.items() - self.file_errors.items():
            logger.warning("The file of profile %r is not used: %r", name, error_message)
        if old_digests != new_digests:
            metrics.initialize_series(registry, self.registry)
        for name in errors.keys() | self.file_errors.keys():
            metrics.REFUSED_FILES.labels(name).set(name in errors)
        self.registry, self.file_errors = registry, errors

    async def _load_profile(self, profile: Profile) -> str | None:
        """Load `profile` into a slot of every worker. Return an error message on failure."""
        digest = profile.digest
        if digest in self._loaded_digests or digest in self._static_digests:
            return None
        async with self._rpc_lock:
            # Replaced versions may fill the slots, in any API process. Send the tensors only if they fit.
            if errors := await self._call_workers("check_free_slot", digest):
                return errors[0]
            if errors := await self._call_workers("load_profile", digest, profile.to_bytes()):
                await self._call_workers("release_profile", digest)
                return errors[0]
            self._loaded_digests.add(digest)
        return None

    async def _release_idle_profiles(self) -> None:
        async with self._rpc_lock:
            published = {profile.digest for profile in self.registry.profiles.values()}
            idle_digests = self._loaded_digests - published - self._request_counts.keys()
            self._loaded_digests -= idle_digests
            for digest in idle_digests:
                await self._call_workers("release_profile", digest)

    async def _call_workers(self, method: str, *args: str | bytes) -> list[str]:
        """Call `method` on every worker, and return their error messages.

        vLLM's `collective_rpc` would return only the results of the first data-parallel engine.
        """
        core_client, rpc_args = self.engine.engine_core, (method, None, (self._owner, *args), None)
        calls = (
            core_client._call_utility_async("collective_rpc", *rpc_args, engine=engine_id)
            for engine_id in core_client.core_engines
        )
        return [error for results in await asyncio.gather(*calls) for error in results if error]
