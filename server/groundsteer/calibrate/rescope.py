"""`calibrate --rescope`: refits a profile's scopes, and keeps its other probes and its steering vectors."""

from calibration_artifacts.errors import UserError
from calibration_artifacts.profile import Profile
from calibration_artifacts.settings import Steering
from groundsteer.calibrate import prompts
from groundsteer.calibrate.collector import Collector
from groundsteer.calibrate.fit_scope import BASE_CONDITION_COUNTS, MAX_IMAGE_COUNT, Scopes
from groundsteer.calibrate.form_validation import validate_scopes
from groundsteer.calibrate.pipeline import split_images
from groundsteer.calibrate.validation import measure_activation_rates
from groundsteer.datasets.images import ImageRecord
from groundsteer.prompt import Prompt
from groundsteer.steering.profile_loader import get_model_basename
from steering_kernels.methods import CLAIM


def check_rescopable(profile: Profile, images: list[ImageRecord]) -> None:
    """Raise UserError for the invalid inputs that can be detected before the engine starts."""
    if not (profile.get_layers(CLAIM) and profile.get_layers("guard")):
        raise UserError("--rescope needs a profile with guard and claims; run `calibrate` without it")
    if not images:
        raise UserError("--rescope needs images; pass --images, --labels or --coco")


def check_same_model(collector: Collector, profile: Profile, flag: str) -> None:
    """Raise UserError unless `profile`, the value of `flag`, was calibrated on the engine's model."""
    expected, actual = profile.metadata.model, collector.engine.model_info
    has_same_shape = (expected.hidden_size, expected.num_layers) == (actual.hidden_size, actual.num_layers)
    has_same_name = get_model_basename(expected.name) == get_model_basename(actual.name)
    layers = {layer for method in BASE_CONDITION_COUNTS for layer in profile.get_layers(method)}
    if not (has_same_name and has_same_shape and layers <= set(collector.recorded_layers)):
        raise UserError(f"the {flag} profile was calibrated on {expected.name}, not on {actual.name}")


def rescope_profile(
    collector: Collector, profile: Profile, images: list[ImageRecord], custom_prompts: list[Prompt]
) -> Profile:
    """Return `profile` with scopes fitted on `images`, and with its activation rates measured again."""
    check_same_model(collector, profile, "--rescope")
    training_images, held_out_images = split_images(images)
    scopes = Scopes.fit(collector, training_images)
    scopes, evidence = validate_scopes(collector, scopes, profile, held_out_images)
    profile, rates = scopes.apply(profile), profile.metadata.expected_rates
    if profile.recommended.get_enabled():
        requests = prompts.build_long_requests(held_out_images, custom_prompts)
        completions = collector.generate_steered("Activation rates", requests, profile, Steering())
        rates = rates | measure_activation_rates(profile, completions)
    evidence["images for the refitted scopes"] = min(len(training_images), MAX_IMAGE_COUNT)
    return profile.with_metadata(expected_rates=rates, evidence={**profile.metadata.evidence, **evidence})
