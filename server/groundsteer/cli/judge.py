"""The options that select a judge model, for `calibrate` and `evaluate`."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from calibration_artifacts.errors import UserError

if TYPE_CHECKING:
    from groundsteer.evaluate.judge import RemoteJudge


def add_judge_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--judge",
        metavar="URL",
        help="an OpenAI-compatible endpoint whose model labels each mentioned object as present or absent",
    )
    parser.add_argument(
        "--judge-model", metavar="NAME", help="the judge's model (default: the first in its /models)"
    )
    parser.add_argument(
        "--judge-key",
        metavar="KEY",
        default=os.environ.get("GROUNDSTEER_JUDGE_KEY"),
        help="the API key for --judge, which is sent no other key (default: $GROUNDSTEER_JUDGE_KEY)",
    )


def connect_judge(args: argparse.Namespace, cache_path: Path) -> "RemoteJudge | None":
    """Return the judge at --judge after checking its endpoint, or None without that option."""
    from groundsteer.evaluate.judge import RemoteJudge

    if not args.judge:
        if args.judge_model:
            raise UserError("--judge-model needs --judge URL, the endpoint that serves it")
        return None
    judge = RemoteJudge(args.judge, args.judge_key, args.judge_model, cache_path)
    judge.fetch_model_name()
    return judge
