"""`groundsteer profile train`, `import` and `export`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from calibration_artifacts.errors import UserError
from groundsteer.cli import options
from groundsteer.reports.profile_summary import print_profile
from groundsteer.vllm_adapter import cpu

if TYPE_CHECKING:
    from calibration_artifacts.profile import ModelInfo, Profile, Rules

# Fields of the profile's metadata, and its rules by method and layer.
type ImportedVectors = tuple[dict[str, object], dict[tuple[str, int], Rules]]


def register_commands(actions: options.Subparsers) -> None:
    parser = actions.add_parser("train", help="fit a control vector on contrasting prompts or completions")
    parser.add_argument("model", help="a Hugging Face model id or a local directory")
    parser.add_argument(
        "--pairs",
        type=Path,
        required=True,
        metavar="FILE",
        help="CSV or JSON Lines with `positive` and `negative`, and optionally `prompt` and `image`",
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help="the profile to write"
    )
    parser.add_argument(
        "--method",
        choices=("mean", "pca"),
        default="mean",
        help="reduce the differences to their mean (default) or their first principal component",
    )
    parser.add_argument(
        "--layers",
        type=int,
        nargs=2,
        metavar=("FIRST", "LAST"),
        help="the inclusive range of decoder layers, from 0 (default: the middle third)",
    )
    parser.add_argument(
        "--images", type=Path, metavar="DIR", help="the base directory of the image paths in --pairs"
    )
    options.add_engine_options(parser)
    parser.set_defaults(run=train_vector)

    parser = actions.add_parser("export", help="write a profile's control vector as GGUF")
    parser.add_argument("profile", help="a file, or OWNER/REPO[/FILE] on Hugging Face")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help="the GGUF file to write"
    )
    parser.set_defaults(run=export_vector)

    parser = actions.add_parser(
        "import", help="convert a REVIS .pt file or a GGUF control vector to a profile"
    )
    parser.add_argument("file", type=Path, help="the .pt or GGUF file")
    parser.add_argument("--model", required=True, help="the model that the vectors were fitted on")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help="the profile to write"
    )
    parser.add_argument(
        "--layer", type=int, metavar="N", help="REVIS: the decoder layer, from 0 (the file's key N + 1)"
    )
    parser.add_argument(
        "--threshold", type=float, help="REVIS: steer tokens whose risk exceeds this value, from -1 to 1"
    )
    parser.add_argument(
        "--layers",
        type=int,
        nargs=2,
        metavar=("FIRST", "LAST"),
        help="GGUF: keep only this inclusive range of layers",
    )
    parser.add_argument(
        "--alpha", type=float, help="the profile's default strength (default: 1.6 for REVIS, 1 for GGUF)"
    )
    options.add_image_options(parser)
    options.add_engine_options(parser)
    parser.set_defaults(run=import_vectors)


def _prepare_output_path(args: argparse.Namespace, source: Path) -> None:
    options.prepare_output_path(args.output)
    if args.output.exists() and args.output.samefile(source):
        raise UserError(f"--output would overwrite the input file {source}")


def _save_profile(profile: Profile, path: Path) -> None:
    profile.save(path)
    print_profile(profile)
    print(f"Wrote {path}")


def train_vector(args: argparse.Namespace) -> None:
    """Fit a control vector on --pairs, and save it as a profile."""
    cpu.activate_if_needed()
    _prepare_output_path(args, args.pairs)
    from groundsteer.calibrate import control_vector
    from groundsteer.datasets.contrast_pairs import read_pairs
    from groundsteer.datasets.images import ImageRecord, check_readable
    from groundsteer.vllm_adapter.config import read_model_info

    pairs, num_layers = read_pairs(args.pairs, args.images), read_model_info(args.model).num_layers
    check_readable([ImageRecord(path) for path in {pair.image for pair in pairs if pair.image}])
    if args.layers and not 0 <= args.layers[0] <= args.layers[1] < num_layers:
        raise UserError(f"--layers needs 0 <= FIRST <= LAST <= {num_layers - 1}; got {args.layers}")
    layers = (
        range(args.layers[0], args.layers[1] + 1)
        if args.layers
        else control_vector.get_default_layers(num_layers)
    )
    profile = control_vector.train_control_vector(
        options.start_collector(args), pairs, list(layers), control_vector.Reduction(args.method)
    )
    _save_profile(profile, args.output)


def export_vector(args: argparse.Namespace) -> None:
    """Write a profile's control vector as GGUF."""
    from calibration_artifacts.exporters import write_gguf
    from calibration_artifacts.profile import Profile
    from groundsteer.steering.profile_loader import locate_profile

    _prepare_output_path(args, source := locate_profile(args.profile))
    write_gguf(Profile.load(source), args.output)
    print(f"Wrote {args.output}")


def _read_control_vector(args: argparse.Namespace, model: ModelInfo) -> ImportedVectors:
    from calibration_artifacts import importers
    from calibration_artifacts.profile import Rules

    if args.layer is not None or args.threshold is not None or options.has_label_source(args):
        raise UserError(
            "a control vector has no gate: use --layers, not --layer, --threshold or labelled images"
        )
    first, last = args.layers or (0, model.num_layers)
    directions = importers.read_gguf(args.file, model)
    rules = {
        ("vector", layer): Rules.from_control_vector(direction)
        for layer, direction in directions.items()
        if first <= layer <= last and direction.any()
    }
    if not rules:
        raise UserError(f"{args.file} has layers {sorted(directions)}, none of them from {first} to {last}")
    return {"vector": {"alpha": 1.0 if args.alpha is None else args.alpha}}, rules


def _read_revis_vector(args: argparse.Namespace, model: ModelInfo) -> ImportedVectors:
    from calibration_artifacts import importers
    from calibration_artifacts.profile import Rules

    vectors, layer = importers.read_revis(args.file, model), args.layer
    if args.layers or (layer is not None and not (0 <= layer < model.num_layers and vectors[layer].any())):
        raise UserError(
            f"REVIS takes one --layer, from 0 to {model.num_layers - 1}, whose vector is not zero"
        )
    gate_fields: dict[str, object] = {}
    fields: dict[str, object] = {"revis": gate_fields}
    if options.has_label_source(args):
        from groundsteer.calibrate import caption_sample, fit_revis

        images, _ = options.read_images(args)
        collector = options.start_collector(args)
        if layer is None:
            layer = fit_revis.ExistenceAnswers.collect(collector, images).select_layer(vectors)
        if layer is None:
            raise UserError(
                'no layer gives false "yes" answers a higher risk than correct answers; pass --layer'
            )
        gate = fit_revis.fit_revis_gate(caption_sample.CaptionSample(collector, images), vectors, layer)
        gate_fields.update(gate.model_dump())
        fields["model"] = collector.engine.model_info
    elif layer is None or args.threshold is None:
        raise UserError(
            "a REVIS file holds no threshold: pass --layer and --threshold, or images with --dataset, "
            "--coco or --labels"
        )
    gate_fields["alpha"] = 1.6 if args.alpha is None else args.alpha
    if args.threshold is not None:
        gate_fields["threshold"] = args.threshold
    return fields, {("revis", layer): Rules.from_revis_vector(vectors[layer])}


def import_vectors(args: argparse.Namespace) -> None:
    """Convert a GGUF or REVIS file to a profile. The format is detected from the content."""
    for name, value, limit in (("alpha", args.alpha, 10), ("threshold", args.threshold, 1)):
        if value is not None and not -limit <= value <= limit:
            raise UserError(f"--{name} must be from {-limit} to {limit}; got {value}")
    cpu.activate_if_needed()
    _prepare_output_path(args, args.file)

    from calibration_artifacts import importers
    from calibration_artifacts.profile import Metadata, Profile
    from groundsteer.vllm_adapter.config import read_model_info

    read_vectors = _read_control_vector if importers.is_gguf(args.file) else _read_revis_vector
    model = read_model_info(args.model)
    fields, rules = read_vectors(args, model)
    profile = Profile(
        Metadata.model_validate({"model": model, "evidence": {"imported from": args.file.name}} | fields),
        None,
        rules,
    )
    _save_profile(profile, args.output)
