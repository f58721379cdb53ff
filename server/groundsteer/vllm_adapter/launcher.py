"""Starts `vllm serve` with the steering worker, the plugins and safe defaults."""

import importlib.metadata
import json
import logging
import os
import traceback
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import is_dataclass
from difflib import get_close_matches
from functools import partial

from pydantic import ValidationError

from calibration_artifacts.errors import UserError
from calibration_artifacts.profile import Profile
from groundsteer import DEFAULT_MODEL
from groundsteer.steering import profile_loader
from groundsteer.steering.capacity import BufferCapacity
from groundsteer.steering.plan import parse_steering
from groundsteer.steering.profile_directory import ProfileDirectory
from groundsteer.steering.profile_selection import get_default_error
from groundsteer.steering.registry import ProfileRegistry
from groundsteer.steering.request_args import PLUGIN_KEY
from groundsteer.steering.rollout import Rollout
from groundsteer.vllm_adapter import config, cpu, patches
from groundsteer.vllm_adapter.server_options import ServerOptions

DEFAULT_FLAGS = {
    "host": "127.0.0.1",
    "enable_offline_docs": True,
    "limit_mm_per_prompt": {"image": 16},
    "max_num_queued_reqs": 1024,
    "shutdown_timeout": 120,
}
# On a CPU, compilation takes minutes and needs a C++ compiler.
CPU_ADAPTER_FLAGS = {"enforce_eager": True}
DEFAULT_ENVIRONMENT = {
    "VLLM_MAX_N_SEQUENCES": "128",
    "VLLM_MEDIA_LOADING_THREAD_COUNT": "4",
    # Sixteen images of `image_io.MAX_OUTPUT_PIXELS`.
    "VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES": str(1 << 30),
    "VLLM_MEDIA_CONNECTOR": PLUGIN_KEY,
    "VLLM_USE_RUST_FRONTEND": "0",
    # Pillow keeps 128 MB of freed blocks for reuse. Otherwise each burst of images causes page faults.
    "PILLOW_BLOCK_SIZE": "1m",
    "PILLOW_BLOCKS_MAX": "128",
}
PROJECT_PACKAGES = frozenset({"groundsteer", "calibration_artifacts", "steering_kernels"})
LAUNCHER_MODULES = frozenset({__name__, "groundsteer.vllm_adapter.embedded_server"})
logger = logging.getLogger("vllm.groundsteer")


def _enable_plugins() -> None:
    """Add groundsteer to VLLM_PLUGINS. It filters every plugin group, so list vLLM's defaults too."""
    if "VLLM_PLUGINS" in os.environ:
        names = os.environ["VLLM_PLUGINS"].split(",")
    else:
        names = [
            entry_point.name
            for entry_point in importlib.metadata.entry_points()
            if entry_point.group.startswith("vllm.") and entry_point.group != "vllm.endpoint_plugins"
        ]
    os.environ["VLLM_PLUGINS"] = ",".join(
        dict.fromkeys(filter(None, [*names, PLUGIN_KEY, "groundsteer_cpu"]))
    )


def _is_internal_error(error: BaseException) -> bool:
    """Whether `error` passed through groundsteer's code, other than a launcher, and is no UserError."""
    if isinstance(error, UserError):
        return False
    frames = traceback.walk_tb(error.__traceback__)
    modules = {frame.f_globals.get("__name__", "") for frame, _ in frames} - LAUNCHER_MODULES
    if any(module.partition(".")[0] in PROJECT_PACKAGES for module in modules):
        return True
    # pydantic wraps an exception from a validator, and vLLM's validators call the CPU adapter.
    details = error.errors() if isinstance(error, ValidationError) else []
    causes = [detail.get("ctx", {}).get("error") for detail in details]
    return any(isinstance(cause, BaseException) and _is_internal_error(cause) for cause in causes)


def _format_error(error: Exception) -> str:
    """Return the message of `error`, without pydantic's dump of every argument."""
    if not isinstance(error, ValidationError):
        return str(error)
    messages = (
        ": ".join([*map(str, detail["loc"]), detail["msg"].removeprefix("Value error, ")])
        for detail in error.errors()
    )
    return f"invalid {error.title}: {'; '.join(messages)}"


@contextmanager
def translate_vllm_errors(*error_types: type[Exception]) -> Iterator[None]:
    """Raise vLLM's errors of `error_types` as UserError. Errors from groundsteer's code propagate."""
    try:
        yield
    except error_types as error:
        if isinstance(error, UserError) or _is_internal_error(error):
            raise
        raise UserError(_format_error(error)) from error


def _configure_steering(vllm_args: Namespace, options: ServerOptions) -> None:
    """Load and check the profiles, and add the steering configuration to `vllm_args` in place."""
    from vllm.platforms import current_platform

    if vllm_args.grpc or vllm_args.grpc_port or os.environ["VLLM_USE_RUST_FRONTEND"] != "0":
        raise UserError("The gRPC and Rust front ends cannot be used with steering: they would ignore it.")
    if vllm_args.worker_cls != "auto" or vllm_args.scheduler_cls:
        raise UserError("--worker-cls and --scheduler-cls cannot be used with steering: it sets both.")

    loaded = profile_loader.load_profiles(list(options.profile))
    default_model = next((profile.metadata.model.name for _, profile in loaded.values()), DEFAULT_MODEL)
    model = vllm_args.model_tag = vllm_args.model = vllm_args.model_tag or vllm_args.model or default_model
    model_name = options.same_model_as or model
    if not loaded and (shipped_path := profile_loader.find_shipped_path(model_name)):
        loaded = {"default": (shipped_path, Profile.load(shipped_path))}

    single_tile_kwargs = config.get_single_tile_kwargs(model, vllm_args.revision)
    if vllm_args.mm_processor_kwargs is None:
        profile_kwargs = next((profile.metadata.model.preprocessing for _, profile in loaded.values()), {})
        vllm_args.mm_processor_kwargs = config.select_preprocessing(
            profile_kwargs, single_tile_kwargs, current_platform.is_cpu()
        )
    model_info = config.read_model_info(model, vllm_args.revision, vllm_args.mm_processor_kwargs)
    model_info = model_info.model_copy(update={"name": model_name})
    check_profile = partial(
        profile_loader.check_compatibility, served=model_info, single_tile_kwargs=single_tile_kwargs
    )
    for path, profile in loaded.values():
        check_profile(path, profile)

    directory = ProfileDirectory(options.profile_dir, check_profile) if options.profile_dir else None
    if directory:
        directory.scan()
    static_profiles = {name: profile for name, (_, profile) in loaded.items()}
    capacity = _compute_capacity(static_profiles, directory, options, model_info.num_layers)
    registry = ProfileRegistry(static_profiles | (directory.profiles if directory else {}))
    engine_args = config.build_engine_args(loaded, capacity)
    vars(vllm_args).update(
        engine_args,
        additional_config=(vllm_args.additional_config or {}) | engine_args["additional_config"],
        max_body_mb=options.max_body_mb,
        allow_private_host=options.allow_private_host,
        # Not scanned, because each API process gets a copy of the arguments and reads the files itself.
        profile_directory=directory and ProfileDirectory(directory.path, check_profile),
        rollout=_build_rollout(options, registry, model),
    )


def _compute_capacity(
    static_profiles: dict[str, Profile],
    directory: ProfileDirectory | None,
    options: ServerOptions,
    num_layers: int,
) -> BufferCapacity:
    if directory is None:
        if options.profile_layers:
            raise UserError("--profile-layers reserves buffers for the files in --profile-dir; give that too")
        return BufferCapacity.from_profiles(static_profiles.values())
    layers_by_value = {str(layer): [layer] for layer in range(num_layers)} | {"all": list(range(num_layers))}
    if invalid_values := set(options.profile_layers) - layers_by_value.keys():
        raise UserError(
            f"--profile-layers takes `all` or layers from 0 to {num_layers - 1}, not {min(invalid_values)}"
        )
    capacity = BufferCapacity.from_profiles([*static_profiles.values(), *directory.profiles.values()])
    extra_layers = (layer for value in options.profile_layers for layer in layers_by_value[value])
    return capacity.with_reserve(options.profile_slots, extra_layers)


def _build_rollout(options: ServerOptions, registry: ProfileRegistry, model: str) -> Rollout:
    if not registry.profiles:
        logger.warning(
            "%s has no profile, so it is served without steering, and its scores are not calibrated. "
            "To fit one, run `groundsteer calibrate %s --dataset coco -o mine.safetensors`, "
            "then serve with `--profile mine.safetensors`.",
            model,
            model,
        )
    try:
        default_steering = parse_steering(json.loads(options.default_steering))
    except ValueError as error:
        raise UserError(f"--default-steering takes true, false or a JSON object: {error}") from None
    # With --profile-dir a suitable file may arrive later. `ProfileManager` reports the error until then.
    if not options.profile_dir and (error_message := get_default_error(default_steering, registry)):
        raise UserError(f"--default-steering cannot run: {error_message}")
    return Rollout(default_steering, options.steer_share)


def configure_environment() -> bool:
    """Set the variables that vLLM reads when it is imported. Return whether the CPU adapter is enabled."""
    uses_cpu_adapter = cpu.activate_if_needed()
    config.prepare_environment()
    for name, value in DEFAULT_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    _enable_plugins()
    return uses_cpu_adapter


def _apply_overrides(vllm_args: Namespace, overrides: Mapping[str, object]) -> None:
    """Set flags from the keyword arguments of `vllm.LLM`. A config may be a dict, and None is unset."""
    for name, value in overrides.items():
        if name not in vllm_args:
            suggestion = "".join(f"; try {match!r}" for match in get_close_matches(name, vars(vllm_args), 1))
            raise TypeError(f"{name!r} is not an engine argument{suggestion}")
        default = getattr(vllm_args, name)
        if name == "compilation_config" and isinstance(value, int):
            value = {"mode": value}
        if isinstance(value, dict) and is_dataclass(default):
            value = type(default)(**value)  # type: ignore[misc]
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if name == "served_model_name" and isinstance(value, str):
            value = [value]
        if value is not None:
            setattr(vllm_args, name, value)


def build_vllm_args(
    options: ServerOptions,
    vllm_flags: list[str],
    defaults: Mapping[str, object] | None = None,
    overrides: Mapping[str, object] | None = None,
) -> Namespace:
    """Return the validated arguments of `vllm serve`, with steering.

    `vllm_flags` take precedence over `defaults`, and `overrides` over both.
    """
    uses_cpu_adapter = configure_environment()

    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.logger import configure_logging_from_args
    from vllm.platforms import current_platform
    from vllm.plugins import load_endpoint_plugins
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    if uses_cpu_adapter and not current_platform.is_cpu():
        raise UserError("Without a GPU, run `from groundsteer import LLM` before anything imports vLLM.")
    command, parser = ServeSubcommand(), FlexibleArgumentParser(prog="groundsteer")
    defaults = {**DEFAULT_FLAGS, **(CPU_ADAPTER_FLAGS if uses_cpu_adapter else {}), **(defaults or {})}
    command.subparser_init(parser.add_subparsers(dest="subparser")).set_defaults(model=None, **defaults)
    with translate_vllm_errors(ValueError):
        vllm_args = parser.parse_args(["serve", *vllm_flags])
        _apply_overrides(vllm_args, overrides or {})
        configure_logging_from_args(vllm_args)
    _configure_steering(vllm_args, options)
    os.environ[cpu.FAST_ENCODER_ENV_VAR] = str(int(vllm_args.dtype == "auto"))
    # vLLM only logs a plugin that fails to load, and would then serve without steering.
    if not any(plugin.name == PLUGIN_KEY for plugin in load_endpoint_plugins()):
        raise UserError("vLLM could not load the groundsteer plugin; see the error above, and reinstall.")
    # CUDA does not survive a fork, and on a CPU a forked engine starts sooner but runs up to 10% slower.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    # vLLM has run its general plugins by now. This call also covers renderers that a later one registered.
    patches.load_plugin()
    # vLLM raises TypeError for a flag that requires another.
    with translate_vllm_errors(ValueError, TypeError):
        command.validate(vllm_args)
    return vllm_args


def run_server(options: ServerOptions, vllm_flags: list[str]) -> None:
    """Serve until shutdown. `options` holds groundsteer's flags, and `vllm_flags` all others."""
    vllm_args = build_vllm_args(options, vllm_flags)

    from vllm.entrypoints.cli.serve import ServeSubcommand

    with translate_vllm_errors(ValueError):
        ServeSubcommand.cmd(vllm_args)
