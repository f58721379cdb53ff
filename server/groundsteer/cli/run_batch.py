"""`groundsteer run-batch`."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from calibration_artifacts.errors import UserError
from groundsteer import DEFAULT_MODEL
from groundsteer.cli.options import Subparsers, parse_json_object, parse_positive_integer
from groundsteer.cli.serve import add_steering_options
from groundsteer.vllm_adapter import cpu
from groundsteer.vllm_adapter.server_options import DEFAULT_MAX_CONCURRENCY, ServerOptions

if TYPE_CHECKING:
    from pydantic import JsonValue

    from groundsteer.batch.rows import BatchRow

IMAGE_REQUEST_DEFAULTS: dict[str, JsonValue] = {"temperature": 0, "max_tokens": 512}
# The bodies in progress total about this many times --max-body-mb, well below the server's limit.
MAX_BODIES_IN_PROGRESS = 2


def register_command(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "run-batch",
        help="run a file of requests, or a prompt on a directory of images, without a server",
        usage=(
            "groundsteer run-batch [--model MODEL] (-i FILE | --images DIR --prompt TEXT) -o FILE "
            "[any engine flag of vllm serve]"
        ),
        description="Reads and writes OpenAI's batch format. Run the same command again to resume.",
        allow_abbrev=False,
    )
    parser.add_argument("--model", help=f"default: the first profile's model, or else {DEFAULT_MODEL}")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("-i", "--input-file", type=Path, metavar="FILE", help="requests, in JSON Lines")
    source.add_argument(
        "--images", type=Path, metavar="DIR", help="send --prompt with each image under this directory"
    )
    parser.add_argument(
        "-o", "--output-file", type=Path, required=True, metavar="FILE", help="results, in JSON Lines"
    )
    parser.add_argument("--prompt", metavar="TEXT", help="with --images, the text of each request")
    parser.add_argument(
        "--schema", type=Path, metavar="FILE", help="with --images, a JSON Schema that each reply follows"
    )
    parser.add_argument(
        "--body",
        type=parse_json_object,
        metavar="JSON",
        help='with --images, more fields of each request (default: {"temperature": 0, "max_tokens": 512})',
    )
    parser.add_argument(
        "--max-concurrency",
        type=parse_positive_integer,
        default=DEFAULT_MAX_CONCURRENCY,
        metavar="N",
        help="the number of requests in progress (default: %(default)s)",
    )
    add_steering_options(parser)
    parser.set_defaults(run=run_batch_command, vllm_flags=[])


def _select_rows(args: argparse.Namespace) -> Callable[[], Iterator[BatchRow]]:
    """Return a function that reads the input from its start."""
    from groundsteer.batch import rows
    from groundsteer.datasets.images import find_images
    from groundsteer.steering.plan import parse_steering

    if args.input_file:
        if args.prompt is not None or args.schema or args.body is not None:
            raise UserError("--prompt, --schema and --body go with --images; --input-file has whole requests")
        return partial(rows.read_request_rows, args.input_file)
    if not (args.prompt and args.prompt.strip()):
        raise UserError("--images needs --prompt, the text to send with each image")
    fields = IMAGE_REQUEST_DEFAULTS | (args.body or {})
    if reserved_names := fields.keys() & {"messages", "stream"}:
        raise UserError(f"--body cannot set `{min(reserved_names)}`")
    if fields.get("steering") is not None:
        parse_steering(fields["steering"])
    if args.schema:
        fields["response_format"] = rows.read_response_format(args.schema)
    sizes_by_name = {
        image.path.relative_to(args.images).as_posix(): image.path.stat().st_size
        for image in find_images(args.images)
    }
    return partial(rows.build_image_rows, args.images, sizes_by_name, args.prompt, fields)


def _describe_settings(vllm_args: argparse.Namespace) -> JsonValue:
    """Return what a resumed run must share with the first. Engine flags may differ, as after an OOM."""
    from groundsteer.steering.request_args import PLUGIN_KEY

    model_path, default_steering = Path(vllm_args.model), vllm_args.rollout.default
    return [
        str(model_path.resolve()) if model_path.exists() else vllm_args.model,
        [[name, digest] for name, _, digest in vllm_args.additional_config[PLUGIN_KEY]["profiles"]],
        default_steering and default_steering.model_dump(mode="json", exclude_defaults=True),
    ]


def run_batch_command(args: argparse.Namespace) -> None:
    """Check the input and any earlier output before the engine starts. Fail if every row does."""
    # Before anything imports Triton.
    cpu.activate_if_needed()

    from groundsteer.batch.result_file import ResultFile
    from groundsteer.batch.row_index import RowIndex
    from groundsteer.batch.runner import run_pending_rows
    from groundsteer.vllm_adapter.embedded_server import EmbeddedServer, build_embedded_args

    with closing(RowIndex(_select_rows(args))) as index:
        vllm_args = build_embedded_args(ServerOptions.from_args(args), args.vllm_flags, {"model": args.model})
        with closing(ResultFile(args.output_file, _describe_settings(vllm_args), index)) as result_file:
            num_earlier_results = result_file.num_results
            if num_earlier_results < index.num_rows:
                server = EmbeddedServer(vllm_args)
                try:
                    max_bytes = MAX_BODIES_IN_PROGRESS * args.max_body_mb << 20
                    run_pending_rows(index, result_file, server.post_json, args.max_concurrency, max_bytes)
                finally:
                    server.shutdown()
    summary = f"{args.output_file} has {result_file.num_results} results"
    if num_earlier_results:
        summary += f", {num_earlier_results} of them from an earlier run"
    if result_file.num_truncated:
        summary += f". {result_file.num_truncated} reached `max_tokens` or the context's end"
    if result_file.num_errors:
        summary += (
            f". {result_file.num_errors} failed; delete their lines to run them again. "
            f"The first is {result_file.first_error}"
        )
    if result_file.num_errors == index.num_rows:
        raise UserError(summary)
    print(summary)
