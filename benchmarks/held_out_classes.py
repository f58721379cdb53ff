"""Refits the absence probe without half of the object classes, to test whether `p_absent` generalises.

python -m benchmarks.held_out_classes PROFILE --coco DIR --work DIR -o FILE

It prints the held-out classes, for `groundsteer evaluate --classes`.
"""

import shlex
from dataclasses import replace

from groundsteer.vllm_adapter import cpu

cpu.activate_if_needed()

from benchmarks.refit_arguments import parse_refit_arguments
from groundsteer.calibrate.fit_claims import ClaimProbes, WordTable
from groundsteer.calibrate.labeling import LabelledCompletion
from groundsteer.calibrate.pipeline import Calibration
from groundsteer.cli import options
from steering_kernels.methods import ABSENT

args, profile = parse_refit_arguments()
images, lexicon = options.read_images(args)
collector = options.start_collector(args)

held_out_classes = set(sorted(set(lexicon.classes.values()) - {"", "person"})[::2])
calibration = Calibration(collector, images, lexicon, custom_prompts=[], judge=None)
# The absence probe is fitted only on mentions, so dropping a mention removes its word from the training set.
completions = [
    LabelledCompletion(
        completion,
        [mention for mention in mentions if not lexicon.find_classes(mention.name) & held_out_classes],
    )
    for completion, mentions in calibration.label_mentions(calibration.generate_completions())
]
(layer,) = profile.get_layers(ABSENT)
words = WordTable.concatenate(WordTable.from_completion(labelled, 0) for labelled in completions)
rules = ClaimProbes.fit(words, collector.recorded_layers.index(layer)).build_rules()
replace(profile, rules=profile.rules | {(ABSENT, layer): rules[ABSENT]}).save(args.output)
print(shlex.join(sorted(held_out_classes)))
