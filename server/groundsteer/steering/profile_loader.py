"""Finds the profiles that a command names, and checks that they fit the model."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path

from calibration_artifacts.profile import SHIPPED_PROFILE_DIRECTORY, ModelInfo, Profile, ProfileError

HUB_FILE = "profile.safetensors"
_NAME_PATTERN = r"[A-Za-z0-9][\w.-]*"
logger = logging.getLogger("vllm.groundsteer")


def list_shipped_paths() -> list[Path]:
    """Return the paths of the profiles that are packaged with groundsteer."""
    return sorted(SHIPPED_PROFILE_DIRECTORY.glob("*.safetensors"))


def find_shipped_path(model: str) -> Path | None:
    """Return the path of the packaged profile for `model`, or None."""
    return next(
        (path for path in list_shipped_paths() if path.stem.lower() == get_model_basename(model)), None
    )


def locate_profile(source: str) -> Path:
    """Resolve a file, a shipped profile's name or model, or `owner/repo[/file]` on the Hugging Face Hub."""
    for path in (Path(source), SHIPPED_PROFILE_DIRECTORY / f"{source}.safetensors"):
        if path.is_file():
            return path
    shipped_path = find_shipped_path(source)
    if shipped_path and Profile.load(shipped_path).metadata.model.name.lower() == source.lower():
        return shipped_path
    match = re.fullmatch(rf"({_NAME_PATTERN}/{_NAME_PATTERN})(?:/(.+))?", source)
    if not match or Path(source).parent.exists() or match[1].endswith(".safetensors"):
        raise ProfileError("no such file", source)
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(match[1], match[2] or HUB_FILE))
    except (errors.HfHubHTTPError, errors.EntryNotFoundError, OSError) as error:
        reason = (
            f"no such file, and the Hub gave no {match[2] or HUB_FILE} in {match[1]} ({type(error).__name__})"
        )
        raise ProfileError(reason, source) from None


def load_profiles(sources: list[str]) -> dict[str, tuple[Path, Profile]]:
    """Load each `[NAME=]SOURCE`. NAME defaults to the name of the file or repository."""
    profiles = {}
    for source in sources:
        name_match = None if Path(source).is_file() else re.fullmatch(rf"({_NAME_PATTERN})=(.+)", source)
        path = locate_profile(name_match[2] if name_match else source)
        name = name_match[1] if name_match else Path(source).name.removesuffix(".safetensors")
        if name in profiles:
            raise ProfileError(f"Two profiles are named {name}; name one with --profile NAME={source}")
        profiles[name] = path, Profile.load(path)
    return profiles


def get_model_basename(model: str) -> str:
    """Return the lowercase name, without owner, of a Hub id, a directory or a Hub cache snapshot."""
    cache_match = re.search(r"models--[^/]+?--([^/]+)/snapshots/", model)
    return (cache_match[1] if cache_match else Path(model).absolute().name).lower()


def check_compatibility(
    path: Path, profile: Profile, served: ModelInfo, single_tile_kwargs: Mapping[str, object] | None = None
) -> None:
    """Raise ProfileError if `profile` was fitted on another model than `served`.

    A different revision or image preprocessing only logs a warning. `single_tile_kwargs` holds the processor
    arguments for a single image tile.
    """
    fitted_model = profile.metadata.model
    are_hub_ids = not any(
        name.startswith(("/", ".")) or Path(name).exists() for name in (fitted_model.name, served.name)
    )
    is_same_model = (
        fitted_model.name.lower() == served.name.lower()
        if are_hub_ids
        else get_model_basename(fitted_model.name) == get_model_basename(served.name)
    )
    if (fitted_model.hidden_size, fitted_model.num_layers) != (served.hidden_size, served.num_layers):
        raise ProfileError(
            f"it fits {fitted_model.name} "
            f"(hidden size {fitted_model.hidden_size}, {fitted_model.num_layers} layers), "
            f"not {served.name} (hidden size {served.hidden_size}, {served.num_layers} layers)",
            path,
        )
    if not is_same_model:
        raise ProfileError(
            f"it fits {fitted_model.name}, not {served.name}. "
            f"If these are the same weights, pass --same-model-as {fitted_model.name}",
            path,
        )
    if fitted_model.revision and served.revision and fitted_model.revision != served.revision:
        logger.warning(
            "Profile %s was fitted on revision %s; the served revision is %s",
            path,
            fitted_model.revision,
            served.revision,
        )
    # A single tile is the default on a CPU, and the model's native resolution on a GPU.
    are_both_defaults = all(info.preprocessing in ({}, single_tile_kwargs) for info in (fitted_model, served))
    if fitted_model.preprocessing != served.preprocessing and not are_both_defaults:
        logger.warning(
            "Profile %s was measured with image settings %s, not %s",
            path,
            fitted_model.preprocessing,
            served.preprocessing,
        )
