"""`groundsteer calibrate`."""

import argparse
import json
from pathlib import Path

from calibration_artifacts.errors import UserError
from groundsteer.cli import options
from groundsteer.cli.judge import add_judge_options, connect_judge
from groundsteer.vllm_adapter import cpu


def register_command(subparsers: options.Subparsers) -> None:
    parser = subparsers.add_parser(
        "calibrate",
        help="fit a profile (linear probes and steering vectors) for a model",
        description=(
            "Fit a profile for a model, and recommend the steering that reduces hallucination in cross-"
            "validation. `--dataset coco` needs no images of your own. Without images, only MGAP is fitted."
        ),
    )
    parser.add_argument("model", help="a Hugging Face model id or a local directory")
    options.add_image_options(parser)
    options.add_prompts_option(parser)
    add_judge_options(parser)
    parser.add_argument(
        "--fields",
        type=Path,
        metavar="FILE",
        help="a JSON Lines file with the expected field values of document images, to calibrate `p_error` on",
    )
    parser.add_argument(
        "--fields-processor-kwargs",
        type=options.parse_json_object,
        metavar="JSON",
        help="the --mm-processor-kwargs with which those documents will be served (default: the profile's)",
    )
    refit_options = parser.add_mutually_exclusive_group()
    refit_options.add_argument(
        "--rescore",
        type=Path,
        metavar="PROFILE",
        help="refit only this profile's scoring of fields, premises and verified claims",
    )
    refit_options.add_argument(
        "--rescope",
        type=Path,
        metavar="PROFILE",
        help="refit only this profile's scopes, the probes that select the requests and tokens to steer",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="the profile to write; an HTML report is written next to it",
    )
    options.add_engine_options(parser)
    parser.set_defaults(run=run_calibration)


def run_calibration(args: argparse.Namespace) -> None:
    """Validate the inputs, calibrate or rescope, and write the profile and its report."""
    cpu.activate_if_needed()
    options.prepare_output_path(args.output)
    if (args.rescope or args.rescore) and args.mm_processor_kwargs is not None:
        raise UserError(
            "--rescope and --rescore keep the profile's preprocessing; remove --mm-processor-kwargs"
        )
    images, lexicon = options.read_images(args)
    from calibration_artifacts.profile import Profile
    from groundsteer.calibrate import fit_scoring, pipeline, rescope
    from groundsteer.datasets.field_labels import read_field_labels
    from groundsteer.datasets.prompt_files import read_prompts

    pipeline.check_image_count(images)
    if not images and (args.prompts or args.judge):
        raise UserError("--prompts and --judge need images; pass --dataset, --images, --labels or --coco")
    if args.rescope and (args.judge or args.fields):
        raise UserError("--rescope labels no objects, so it takes no --judge or --fields")
    if args.rescore and (args.judge or args.prompts or not (images or args.fields)):
        raise UserError(
            "--rescore needs --dataset, --coco, --labels, --images or --fields, and takes no --judge or "
            "--prompts"
        )
    if args.fields_processor_kwargs is not None and not args.fields:
        raise UserError("--fields-processor-kwargs applies to the images of --fields; pass that too")
    field_labels = fit_scoring.FieldLabels(
        read_field_labels(args.fields) if args.fields else [],
        json.dumps(args.fields_processor_kwargs) if args.fields_processor_kwargs else None,
    )
    custom_prompts = read_prompts(args.prompts) if args.prompts else []
    options.get_work_directory(args).mkdir(parents=True, exist_ok=True)
    if args.rescope:
        profile, diagnostics = Profile.load(args.rescope), pipeline.Diagnostics()
        rescope.check_rescopable(profile, images)
        collector = options.start_collector(args, mm_processor_kwargs=profile.metadata.model.preprocessing)
        profile = rescope.rescope_profile(collector, profile, images, custom_prompts)
    elif args.rescore:
        profile, diagnostics = Profile.load(args.rescore), pipeline.Diagnostics()
        collector = options.start_collector(args, mm_processor_kwargs=profile.metadata.model.preprocessing)
        rescope.check_same_model(collector, profile, "--rescore")
    else:
        if 0 < len(images) < pipeline.MIN_IMAGES_TO_RECOMMEND:
            print(
                f"With {len(images)} images the profile will recommend no steering: that takes at least "
                f"{pipeline.MIN_IMAGES_TO_RECOMMEND}. A request can still enable its methods in `steering`.",
                flush=True,
            )
        judge = connect_judge(args, options.get_work_directory(args) / "judge.sqlite")
        collector = options.start_collector(args)
        profile, diagnostics = pipeline.calibrate_profile(collector, images, lexicon, custom_prompts, judge)
    if (images or args.fields) and not args.rescope:
        spans = fit_scoring.collect_spans(collector, profile, images, lexicon, field_labels)
        profile = fit_scoring.add_scoring(profile, spans, collector.recorded_layers)
    profile.save(args.output)

    from groundsteer.calibrate import report
    from groundsteer.reports.profile_summary import print_profile

    print_profile(profile)
    report_path = args.output.with_suffix(".html")
    report.write_report(report_path, profile, diagnostics)
    print(f"Wrote the profile to {args.output} and the report to {report_path}")
