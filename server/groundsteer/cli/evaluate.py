"""`groundsteer evaluate`."""

from __future__ import annotations

import argparse
import asyncio
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from groundsteer.cli import options
from groundsteer.cli.evaluation_job import RENDERED_DOCUMENT_COUNT, SUITE_PROMPTS_PER_IMAGE, Task, build_job
from groundsteer.cli.judge import add_judge_options, connect_judge
from steering_kernels.methods import METHODS

if TYPE_CHECKING:
    from pydantic import JsonValue

    from groundsteer.evaluate.client import Endpoint
    from groundsteer.evaluate.completions import CompletionSet
    from groundsteer.evaluate.tasks import EvaluationJob
    from groundsteer.evaluate.value_runner import ScoredReplies


def _parse_setting(text: str) -> tuple[str, bool | dict[str, JsonValue]]:
    """Parse a --setting into its name and the value of the request's `steering` field."""
    name, _, value = text.partition("=")
    if not value and name in (*METHODS, "default"):
        return name, True if name == "default" else {name: {}}
    try:
        steering = json.loads(value)
    except ValueError:
        steering = None
    if name in ("", "plain") or not isinstance(steering, dict | bool):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not `default`, a method, or NAME=JSON with a name other than plain"
        )
    return name, steering


def register_command(subparsers: options.Subparsers) -> None:
    parser = subparsers.add_parser(
        "evaluate", help="measure hallucination, plain and steered, on an OpenAI-compatible endpoint"
    )
    parser.add_argument(
        "--url", default="http://127.0.0.1:8000/v1", help="the endpoint's base URL (default: %(default)s)"
    )
    parser.add_argument(
        "--model", help="the model to evaluate (default: the first in the endpoint's /models)"
    )
    parser.add_argument(
        "--api-key",
        default=os.environ.get("VLLM_API_KEY"),
        help="the API key for --url (default: $VLLM_API_KEY)",
    )
    options.add_image_options(parser)
    options.add_prompts_option(parser)
    add_judge_options(parser)
    parser.add_argument(
        "--pope",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="a question file of the POPE benchmark; repeatable",
    )
    parser.add_argument(
        "--fields",
        type=Path,
        metavar="FILE",
        help=(
            "JSON Lines with each document's `image` and expected `fields`; implies the `fields` task "
            f"(default for that task: {RENDERED_DOCUMENT_COUNT} rendered documents)"
        ),
    )
    parser.add_argument(
        "--setting",
        type=_parse_setting,
        action="append",
        metavar="NAME[=JSON]",
        help=(
            "a setting to compare with the plain model: `default`, a method's name, or a name and a "
            "`steering` object; repeatable (default: `default`, the profile's recommendation)"
        ),
    )
    parser.add_argument(
        "--tasks",
        nargs="+",
        choices=[task.value for task in Task],
        help=(
            "the tasks to run: `everyday` is the regression prompt suite, and `random`, `popular` and "
            "`adversarial` are POPE's splits (default: all if the labels are complete; otherwise only "
            "--prompts if given, or else captions and everyday). `tags`, `fields`, `premises` and `claims` "
            "measure the server's p_error and p_absent, and are never among the defaults"
        ),
    )
    parser.add_argument(
        "--prompts-per-photo",
        dest="prompts_per_image",
        type=options.parse_positive_integer,
        metavar="N",
        help=(
            f"the number of prompts per image in the `everyday` task (default: {SUITE_PROMPTS_PER_IMAGE}), "
            "and of caption prompts, which rotate over the images (default: all)"
        ),
    )
    parser.add_argument(
        "--caption-prompt",
        action="append",
        default=[],
        metavar="TEXT",
        help="a prompt of the `captions` and `claims` tasks; repeatable, and the scores are pooled",
    )
    parser.add_argument(
        "--held-out-prompts",
        action="store_true",
        help="use five built-in caption prompts that `calibrate` never uses, and any --caption-prompt",
    )
    parser.add_argument(
        "--pope-prompt",
        metavar="TEXT",
        help='the POPE template, with {a} for the object, as in "Is there {a} here?"',
    )
    parser.add_argument(
        "--classes",
        nargs="+",
        default=[],
        metavar="NAME",
        help="also report scores restricted to these object classes",
    )
    options.add_chat_template_option(parser)
    parser.add_argument(
        "--temperature", type=float, default=0.0, help="the sampling temperature (default: 0)"
    )
    parser.add_argument(
        "--no-control",
        action="store_true",
        help="skip the second plain run, which measures chance regressions if replies are not deterministic",
    )
    parser.add_argument(
        "--max-tokens",
        type=options.parse_positive_integer,
        default=128,
        help="the token limit of a caption (default: 128)",
    )
    parser.add_argument(
        "--concurrency",
        type=options.parse_positive_integer,
        default=64,
        help="the maximum number of concurrent requests (default: 64)",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("evaluation"),
        metavar="DIR",
        help="the directory for results; a rerun with the same directory resumes (default: %(default)s)",
    )
    parser.set_defaults(run=run_evaluation)


async def _collect_completions(
    endpoint: Endpoint, job: EvaluationJob
) -> tuple[dict[str, CompletionSet], CompletionSet | None, ScoredReplies]:
    from groundsteer.evaluate.runner import EvaluationRunner
    from groundsteer.evaluate.value_runner import ValueRunner

    async with endpoint:
        if endpoint.profiles and job.compares_settings and not job.steered:
            job.settings["default"] = True
        runner = EvaluationRunner(endpoint, job)
        completions = await runner.run()
        return completions, runner.control, await ValueRunner(endpoint, job).run()


def run_evaluation(args: argparse.Namespace) -> None:
    """Collect completions for each setting, score them, and write the results to --output."""
    from groundsteer.evaluate.client import Endpoint
    from groundsteer.evaluate.judge import RemoteJudge
    from groundsteer.evaluate.judge_metrics import JudgeResults
    from groundsteer.evaluate.report import publish_results
    from groundsteer.evaluate.results import Results

    job = build_job(args)
    cache_path = args.output / "replies.sqlite"
    judge = connect_judge(args, cache_path)
    endpoint = Endpoint(args.url, args.api_key, args.model, cache_path, args.concurrency)
    completions, control, scored_replies = asyncio.run(_collect_completions(endpoint, job))
    if not (judge or job.labelled_images):
        judge = RemoteJudge(args.url, args.api_key, endpoint.model, cache_path, args.concurrency)
    judge_results = None
    if judge and job.cases:
        is_self_judge = (judge.endpoint.url, judge.endpoint.model) == (endpoint.url, endpoint.model)
        judge_results = JudgeResults.collect(judge, is_self_judge, list(completions.values()))
    results = Results(job, completions, judge_results, scored_replies, control)
    publish_results(args.output, endpoint.model, results)
