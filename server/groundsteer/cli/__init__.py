"""The `groundsteer` command. Each subcommand imports torch only when it runs."""

import argparse
import importlib.metadata
import sys

from calibration_artifacts.errors import UserError
from groundsteer.cli import calibrate, evaluate, profile, run_batch, serve


def main(argv: list[str] | None = None) -> None:
    """Run a subcommand. UserError and OSError exit with a message; any other exception is a bug."""
    parser = argparse.ArgumentParser(
        prog="groundsteer",
        description="Serve vision-language models with steering that reduces object hallucination.",
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("groundsteer"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (serve, run_batch, calibrate, evaluate, profile):
        module.register_command(subparsers)
    args, unknown_flags = parser.parse_known_args(argv)
    if hasattr(args, "vllm_flags"):
        args.vllm_flags = unknown_flags
    elif unknown_flags:
        parser.error(f"unrecognized arguments: {' '.join(unknown_flags)}")
    try:
        args.run(args)
    except (UserError, OSError) as error:
        sys.exit(f"groundsteer: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
