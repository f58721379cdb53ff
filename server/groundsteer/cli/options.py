"""Arguments that several subcommands share."""

from __future__ import annotations

import argparse
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from calibration_artifacts.errors import UserError
from groundsteer.vllm_adapter import cpu

if TYPE_CHECKING:
    from pydantic import JsonValue

    from groundsteer.calibrate.collector import Collector
    from groundsteer.datasets.class_lexicon import ClassLexicon
    from groundsteer.datasets.images import ImageRecord

type Subparsers = argparse._SubParsersAction[argparse.ArgumentParser]

# The default numbers of images from --dataset.
CPU_CALIBRATION_IMAGE_COUNT = 400
GPU_CALIBRATION_IMAGE_COUNT = 1600
EVALUATION_IMAGE_COUNT = 500


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def parse_json_object(text: str) -> dict[str, JsonValue]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object") from None


def add_prompts_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prompts", type=Path, metavar="FILE", help="custom prompts: one per line, CSV, JSON or JSON Lines"
    )


def add_chat_template_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--chat-template-kwargs",
        type=parse_json_object,
        metavar="JSON",
        help="variables for the model's chat template (default: those that disable reasoning)",
    )


def add_image_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dataset",
        choices=["coco"],
        help=(
            "download labelled images from COCO val2017; `evaluate` gets other images than `calibrate`, "
            "and --coco, --labels or --images adds your own"
        ),
    )
    parser.add_argument(
        "--dataset-mirror",
        default=os.environ.get("GROUNDSTEER_DATASET_MIRROR"),
        metavar="URL",
        help="a server with the same paths as COCO's host (default: $GROUNDSTEER_DATASET_MIRROR)",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--coco",
        type=Path,
        metavar="DIR",
        help="a COCO directory with images/, instances.json and captions.json",
    )
    source.add_argument(
        "--labels",
        type=Path,
        metavar="FILE",
        help="a CSV or JSON Lines file that lists the objects in each image",
    )
    parser.add_argument(
        "--images",
        type=Path,
        metavar="DIR",
        help="a directory of unlabelled images; with --labels, the base directory of its paths",
    )
    parser.add_argument(
        "--partial",
        action="store_true",
        help="the labels are incomplete: an unlisted object may still be present",
    )
    parser.add_argument(
        "--words",
        type=Path,
        metavar="FILE",
        help="synonyms for the label classes, in the format of CHAIR's synonyms.txt",
    )
    parser.add_argument(
        "--limit",
        type=parse_positive_integer,
        metavar="N",
        help=(
            "use only the first N images; with --dataset, the first N of its images and all of your own "
            f"(default: {CPU_CALIBRATION_IMAGE_COUNT} to calibrate on a CPU, {GPU_CALIBRATION_IMAGE_COUNT} "
            f"on a GPU, and {EVALUATION_IMAGE_COUNT} to evaluate)"
        ),
    )


def has_label_source(args: argparse.Namespace) -> bool:
    """Return whether the arguments name any labelled images."""
    return bool(args.dataset or args.coco or args.labels)


def _read_local_images(args: argparse.Namespace) -> tuple[list[ImageRecord], set[str]]:
    """Return the user's own images, and the class names that their labels cover."""
    from groundsteer.datasets import coco, images, label_files

    records: list[ImageRecord] = []
    categories: set[str] = set()
    if args.coco:
        records, categories = coco.read_coco(args.coco), coco.read_categories(args.coco)
    elif args.labels:
        records = label_files.read_labels(args.labels, args.images)
    if args.partial:
        records = [replace(image, partial=True) for image in records]
    # With --pope, --images is only the base directory of that file's paths.
    if args.images and (args.partial or not records) and not getattr(args, "pope", None):
        labelled_paths = {image.path.resolve() for image in records}
        records += [
            image for image in images.find_images(args.images) if image.path.resolve() not in labelled_paths
        ]
    return records, categories.union(*(image.objects for image in records))


def _load_dataset(args: argparse.Namespace, is_evaluation: bool) -> tuple[list[ImageRecord], set[str]]:
    from groundsteer.datasets.coco_splits import DatasetSplit, load_split

    if args.partial and not (args.coco or args.labels):
        raise UserError(
            "--partial describes your own labels, not those of --dataset; pass --labels or --coco"
        )
    if is_evaluation:
        return load_split(DatasetSplit.EVALUATION, args.limit or EVALUATION_IMAGE_COUNT, args.dataset_mirror)
    default_count = CPU_CALIBRATION_IMAGE_COUNT if cpu.activate_if_needed() else GPU_CALIBRATION_IMAGE_COUNT
    return load_split(DatasetSplit.CALIBRATION, args.limit or default_count, args.dataset_mirror)


def read_images(
    args: argparse.Namespace, is_evaluation: bool = False
) -> tuple[list[ImageRecord], ClassLexicon]:
    """Return the images that `add_image_options` selects, and the lexicon of their label classes."""
    from groundsteer.datasets import images

    records, classes = _read_local_images(args)
    if args.dataset and records:
        sources = [(records, classes), _load_dataset(args, is_evaluation)]
        records, lexicon = images.merge_sources(sources, args.words)
    else:
        if args.dataset:
            records, classes = _load_dataset(args, is_evaluation)
        records, lexicon = images.attach_lexicon(records, args.words, classes)
        records = records[: args.limit]
    images.check_readable(records)
    if records:
        print(images.summarize_images(records, lexicon))
    return records, lexicon


def add_engine_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--work",
        type=Path,
        metavar="DIR",
        help="the cache directory, from which a rerun resumes (default: --output with the suffix .work)",
    )
    parser.add_argument(
        "--engine-args",
        type=parse_json_object,
        default={},
        metavar="JSON",
        help='vLLM engine arguments, such as \'{"dtype": "bfloat16"}\'',
    )
    parser.add_argument(
        "--mm-processor-kwargs",
        type=parse_json_object,
        metavar="JSON",
        help=(
            "the image preprocessing to fit with, as for `serve`; the profile records it (default: as for "
            "`serve`, one tile on a CPU and the native resolution, '{}', on a GPU)"
        ),
    )
    add_chat_template_option(parser)


def prepare_output_path(path: Path) -> None:
    """Check that a profile can be written to `path` and create its directory, before the engine starts."""
    if path.is_dir() or path.suffix == ".html":
        raise UserError(
            f"--output {path} is a directory or an .html file; use a name such as out.safetensors"
        )
    path.parent.mkdir(parents=True, exist_ok=True)


def resolve_class_names(names: list[str], lexicon: ClassLexicon) -> set[str]:
    """Map each of `names`, which may be a synonym or a plural, to its label class."""
    from groundsteer.datasets.class_lexicon import normalize_text

    if unknown := {name for name in map(normalize_text, names) if not lexicon.classes.get(name)}:
        raise UserError(f"the labels do not cover {', '.join(sorted(unknown))}")
    return {lexicon.classes[normalize_text(name)] for name in names}


def get_work_directory(args: argparse.Namespace) -> Path:
    """Return --work or its default."""
    return args.work or args.output.with_suffix(".work")


def start_collector(args: argparse.Namespace, **engine_defaults: object) -> Collector:
    """Start the engine for `args.model`. --engine-args overrides `engine_defaults`."""
    on_cpu = cpu.activate_if_needed()
    if args.mm_processor_kwargs is not None:
        if "mm_processor_kwargs" in args.engine_args:
            raise UserError(
                "--mm-processor-kwargs and --engine-args both set mm_processor_kwargs; remove one"
            )
        engine_defaults["mm_processor_kwargs"] = args.mm_processor_kwargs

    from groundsteer.calibrate.collector import Collector
    from groundsteer.vllm_adapter.offline_engine import OfflineEngine

    engine = OfflineEngine(
        args.model,
        get_work_directory(args),
        on_cpu,
        args.chat_template_kwargs,
        **engine_defaults | args.engine_args,
    )
    return Collector(engine)
