"""The engine arguments that enable steering in vLLM, and model settings. vLLM is imported lazily."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, cast

from calibration_artifacts.errors import UserError
from calibration_artifacts.profile import ModelInfo, Profile
from groundsteer.steering.capacity import BufferCapacity
from groundsteer.steering.request_args import PLUGIN_KEY

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = logging.getLogger("vllm.groundsteer")


class PluginConfig(TypedDict):
    """groundsteer's entry in vLLM's `additional_config`."""

    # [name, path, digest] for each start-up profile.
    profiles: Sequence[Sequence[str]]
    # A serialized `BufferCapacity`.
    capacity: dict[str, object]


def prepare_environment() -> None:
    """Disable the usage reporting of vLLM and Hugging Face, unless the user has configured it."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def build_engine_args(
    profiles: dict[str, tuple[Path, Profile]], capacity: BufferCapacity | None = None
) -> dict[str, Any]:
    """Return the `EngineArgs` fields that select the steering worker and scheduler and list `profiles`."""
    from vllm.platforms import current_platform

    device = "cpu" if current_platform.is_cpu() else "gpu"
    profile_entries = [
        [name, str(path.resolve()), profile.digest] for name, (path, profile) in profiles.items()
    ]
    capacity = capacity or BufferCapacity.from_profiles([profile for _, profile in profiles.values()])
    return {
        "worker_cls": f"groundsteer.vllm_adapter.worker.{device}_worker.Steering{device.title()}Worker",
        "scheduler_cls": "groundsteer.vllm_adapter.scheduler.scheduler.create_scheduler",
        # This is part of the compile cache's key, so a graph is reused only with buffers of these shapes.
        "additional_config": {
            PLUGIN_KEY: {"profiles": profile_entries, "capacity": capacity.model_dump(mode="json")}
        },
    }


def get_plugin_config(vllm_config: "VllmConfig") -> PluginConfig:
    """Return the entry that `build_engine_args` put in `additional_config`."""
    return cast(dict, vllm_config.additional_config)[PLUGIN_KEY]


def get_buffer_capacity(vllm_config: "VllmConfig") -> BufferCapacity:
    """Return the capacity that the workers allocated their steering buffers with."""
    return BufferCapacity.model_validate(get_plugin_config(vllm_config)["capacity"])


def _read_json(path: str | Path) -> dict:
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def _find_model_file(model: str, filename: str, revision: str | None, required: bool = False) -> str | None:
    from transformers.utils import cached_file

    try:
        return cached_file(model, filename, revision=revision, _raise_exceptions_for_missing_entries=required)
    except ValueError as error:
        raise UserError(f"{model!r} is neither a directory nor a valid repository ID: {error}") from None


def get_single_tile_kwargs(model: str, revision: str | None = None) -> dict[str, object]:
    """Return the `mm_processor_kwargs` that limit an image to one tile, or {} if `model` does not tile.

    On a CPU, encoding each tile takes most of a second.
    """
    path = _find_model_file(model, "preprocessor_config.json", revision)
    config = _read_json(path) if path else {}
    return (
        {"size": config["max_image_size"]}
        if config.get("do_image_splitting") and "max_image_size" in config
        else {}
    )


def select_preprocessing(
    profile_kwargs: dict[str, object], single_tile_kwargs: dict[str, object], on_cpu: bool
) -> dict[str, object] | None:
    """Return the profile's `mm_processor_kwargs`, except that the single-tile default is for a CPU only."""
    if profile_kwargs and profile_kwargs != single_tile_kwargs:
        return profile_kwargs
    if profile_kwargs and not on_cpu:
        logger.warning(
            "The profile was fitted on one tile per image, but a GPU serves the model's native resolution, "
            "at which its steering is not validated. Pass --mm-processor-kwargs '%s', or fit a profile on "
            "this device with `groundsteer calibrate MODEL --dataset coco -o FILE`.",
            json.dumps(profile_kwargs),
        )
    if not (on_cpu and single_tile_kwargs):
        return None
    logger.info(
        "On a CPU, each image is downscaled to one tile (%s). For the model's native resolution, which "
        "resolves small details better and is several times slower, pass --mm-processor-kwargs '{}'.",
        json.dumps(single_tile_kwargs),
    )
    return single_tile_kwargs


def read_model_info(
    model: str, revision: str | None = None, preprocessing: dict[str, object] | None = None
) -> ModelInfo:
    """Read the model's dimensions from its config file, without loading weights or running its code."""
    # A checkpoint in Mistral's native format, such as Pixtral's, has only params.json.
    config_path = _find_model_file(model, "config.json", revision)
    path = Path(config_path or _find_model_file(model, "params.json", revision, required=True) or "")
    config = _read_json(path)
    if not config_path:
        config = {"hidden_size": config["dim"], "num_hidden_layers": config["n_layers"]}
    text_config = next(
        (config[key] for key in ("text_config", "llm_config", "language_config") if config.get(key)), config
    )
    if not {"hidden_size", "num_hidden_layers"} <= text_config.keys():
        # Some checkpoints, LLaVA-1.5 among them, leave these to the architecture's defaults.
        from transformers import AutoConfig

        try:
            hf_config = AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
        except ValueError as error:
            raise UserError(f"cannot read the configuration of {model}: {error}") from None
        text_config = hf_config.get_text_config().to_dict()
    return ModelInfo(
        name=model,
        revision=None if Path(model).exists() else path.parent.name,
        hidden_size=text_config["hidden_size"],
        num_layers=text_config["num_hidden_layers"],
        preprocessing=preprocessing or {},
    )
