"""`groundsteer serve`."""

import argparse
from contextlib import suppress
from pathlib import Path

from groundsteer import DEFAULT_MODEL
from groundsteer.cli.options import Subparsers, parse_positive_integer
from groundsteer.vllm_adapter.server_options import ServerOptions


def _parse_fraction(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1")


def add_steering_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `run-batch` shares."""
    parser.add_argument(
        "--profile",
        action="extend",
        nargs="+",
        default=[],
        metavar="[NAME=]PATH",
        help=(
            "profiles to serve, each a file or OWNER/REPO[/FILE] on Hugging Face; requests use the first "
            "unless they name another (default: the profile shipped for MODEL)"
        ),
    )
    parser.add_argument(
        "--default-steering",
        default=ServerOptions.default_steering,
        metavar="JSON",
        help="used when a request omits `steering` (default: true, the profile's recommendation)",
    )
    parser.add_argument(
        "--same-model-as",
        metavar="NAME",
        help="treat MODEL as a copy of NAME, the model that the profiles were calibrated on",
    )
    parser.add_argument(
        "--max-body-mb",
        type=parse_positive_integer,
        default=ServerOptions.max_body_mb,
        metavar="N",
        help="the maximum size of a request body, in MB (default: 100)",
    )
    parser.add_argument(
        "--allow-private-host",
        action="append",
        default=[],
        metavar="HOST",
        help="allow image URLs on this host although it has a private address; repeatable",
    )


def register_command(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "serve",
        help="run the OpenAI-compatible server",
        usage="groundsteer serve [MODEL] [--profile PATH ...] [any flag of vllm serve]",
        description=f"MODEL defaults to the first profile's model, or else to {DEFAULT_MODEL}.",
        allow_abbrev=False,
    )
    add_steering_options(parser)
    parser.add_argument(
        "--profile-dir",
        type=Path,
        metavar="DIR",
        help=(
            "also serve the profiles in this directory, reloading them when they change; "
            "default.safetensors becomes the default profile"
        ),
    )
    parser.add_argument(
        "--profile-layers",
        action="extend",
        nargs="+",
        default=[],
        metavar="N",
        help=(
            "allocate steering buffers at these layers, or `all`, for profiles that are loaded later "
            "(default: only the layers in use at start-up)"
        ),
    )
    parser.add_argument(
        "--profile-slots",
        type=parse_positive_integer,
        default=ServerOptions.profile_slots,
        metavar="N",
        help="the number of profiles that can be loaded in addition to those at start-up (default: 8)",
    )
    parser.add_argument(
        "--steer-share",
        type=_parse_fraction,
        default=ServerOptions.steer_share,
        metavar="FRACTION",
        help=(
            "steer this fraction of the requests without a `steering` field, assigned consistently by "
            "`user`; the rest are monitored but not steered (default: 1)"
        ),
    )
    parser.add_argument("--help-vllm", action="store_true", help="list vLLM's flags")
    parser.set_defaults(run=run_serve_command, vllm_flags=[])


def run_serve_command(args: argparse.Namespace) -> None:
    """Run the server until it stops. Raises OSError if the engine died."""
    from groundsteer.vllm_adapter.launcher import run_server

    run_server(ServerOptions.from_args(args), ["--help=all"] if args.help_vllm else args.vllm_flags)

    from groundsteer.vllm_adapter.frontend.plugin import SteeringPlugin

    # vLLM exits with 0 when its engine dies, which a supervisor would treat as a clean shutdown.
    if SteeringPlugin.state is not None and not SteeringPlugin.state.draining:
        raise OSError("the engine died; see the error above")
