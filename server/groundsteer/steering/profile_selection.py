"""Selects the watched files to serve, so that no change in --profile-dir disables --default-steering."""

from calibration_artifacts.profile import Profile
from calibration_artifacts.settings import Steering
from groundsteer.steering.plan import SettingsError
from groundsteer.steering.registry import ProfileRegistry

DEFAULT_NAME = "default"


def build_registry(startup: ProfileRegistry, watched: dict[str, Profile]) -> ProfileRegistry:
    """Order the profiles: a watched `default`, the start-up profiles, then the other files by name."""
    profiles = startup.profiles | dict(sorted(watched.items()))
    return ProfileRegistry(
        {DEFAULT_NAME: watched[DEFAULT_NAME]} | profiles if DEFAULT_NAME in watched else profiles
    )


def get_default_name(default: Steering | None, registry: ProfileRegistry) -> str | None:
    """Return the name of the profile that `default` resolves to, or None if there is none."""
    try:
        return registry.find_profile(default)[0] if default else None
    except SettingsError:
        return None


def get_default_error(default: Steering | None, registry: ProfileRegistry) -> str | None:
    """Return why `default` cannot run. `true` and `false` are valid with any registry, even an empty one."""
    try:
        if default and default != Steering():
            registry.build_plan(default, has_image=True)
    except SettingsError as error:
        return str(error)
    return None


def revert_profile(profiles: dict[str, Profile], name: str, current: dict[str, Profile]) -> None:
    """Set `profiles[name]` to the version in `current`, or delete it if `current` has none."""
    if name in current:
        profiles[name] = current[name]
    else:
        del profiles[name]


def select_profiles(
    default: Steering | None, startup: ProfileRegistry, current: dict[str, Profile], files: dict[str, Profile]
) -> tuple[dict[str, Profile], dict[str, str]]:
    """Return the watched profiles to serve, and an error message by name for each refused change.

    `current` holds the watched profiles being served, and `files` those now on disk. An addition,
    replacement or removal is refused if `default` would then resolve to a profile that cannot run it.
    """
    selected = dict(files)
    errors: dict[str, str] = {}
    current_registry = build_registry(startup, current)
    current_name = get_default_name(default, current_registry)
    is_default_valid = get_default_error(default, current_registry) is None
    while True:
        registry = build_registry(startup, selected)
        name, error = get_default_name(default, registry), get_default_error(default, registry)
        if name is None or error is None:
            return selected, errors
        if is_default_valid and current_name in current and current_name not in selected:
            selected[current_name] = current[current_name]
            errors[current_name] = (
                "its last version is still served, because --default-steering cannot run on the profile "
                f"that would replace it ({error}); restore the file, or restart with other --default-steering"
            )
        elif name in selected and selected[name] is not current.get(name):
            revert_profile(selected, name, current)
            errors[name] = f"--default-steering cannot run on it ({error})"
        else:
            return selected, errors
