"""The REVIS paper's ablation: writes a copy of a profile whose REVIS vector is not orthogonalized.

python -m benchmarks.raw_revis PROFILE --coco DIR --work DIR -o FILE

Pass the images that PROFILE was fitted on. The copy has the paper's alpha and quantile.
"""

from dataclasses import replace

from groundsteer.vllm_adapter import cpu

cpu.activate_if_needed()

from benchmarks.refit_arguments import parse_refit_arguments
from calibration_artifacts.fitting import compute_revis_vectors
from calibration_artifacts.profile import Rules
from groundsteer.calibrate.caption_sample import CaptionSample
from groundsteer.calibrate.fit_revis import collect_caption_states, fit_revis_gate
from groundsteer.calibrate.pipeline import split_images
from groundsteer.cli import options

args, profile = parse_refit_arguments()
images, _ = split_images(options.read_images(args)[0])
collector = options.start_collector(args)

(layer,) = profile.get_layers("revis")
vectors = compute_revis_vectors(collect_caption_states(collector, images), orthogonalize=False)
gate = fit_revis_gate(CaptionSample(collector, images), vectors, layer)
rules = profile.rules | {("revis", layer): Rules.from_revis_vector(vectors[layer])}
replace(profile, rules=rules).with_metadata(revis=gate).save(args.output)
