"""`groundsteer calibrate`, from images to a profile. `Calibration.run` calls these steps in order:

1. Generate completions for the training images, and record their hidden states (`prompts`, `collector`).
2. Label each object that a completion mentions as present or absent (`labeling`).
3. Arrange the hidden states and labels in tables (`training_data`).
4. Fit the linear probes and steering vectors of guard and retract (`fit`), and restrict them to the
   requests on which they are validated (`fit_scope`, `form_validation`).
5. Rank the hyperparameters by cross-validation over all images (`validation`).
6. Recommend the best of them that beats the plain model, and causes no regression (`recommendation`).
7. Add MGAP and REVIS, which run only on request (`fit_mgap`, `fit_revis`, `strength_search`).
"""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import batched
from pathlib import Path

from torch import Tensor

from calibration_artifacts.errors import UserError
from calibration_artifacts.profile import Metadata, Profile
from calibration_artifacts.settings import Methods
from groundsteer.calibrate import estimate, fit_mgap, fit_revis, prompts, recommendation, strength_search
from groundsteer.calibrate.caption_sample import CaptionSample
from groundsteer.calibrate.collector import Collector
from groundsteer.calibrate.fit import CLAIM_PROBE, FittedRules, Hyperparameters, ProbeLayers, select_layers
from groundsteer.calibrate.fit_scope import Scopes
from groundsteer.calibrate.form_validation import has_regression, validate_scopes
from groundsteer.calibrate.labeling import (
    Judge,
    JudgeLabeller,
    LabelledCompletion,
    SelfJudge,
    group_present_objects,
    label_completions,
)
from groundsteer.calibrate.training_data import FOLD_COUNT, TrainingData, build_training_data
from groundsteer.calibrate.validation import CompletionsByRequest, Trial, ValidationSet
from groundsteer.datasets.class_lexicon import ClassLexicon
from groundsteer.datasets.images import ImageRecord
from groundsteer.datasets.questions import Question, build_pope_questions
from groundsteer.evaluate.judge import MIN_ANSWER_COUNT
from groundsteer.prompt import Prompt
from groundsteer.scoring.bootstrap import MIN_IMAGE_COUNT
from groundsteer.vllm_adapter.offline_engine import GenerationRequest, RecordedCompletion

MIN_IMAGES_TO_FIT = 8
# One image in this many is held out from every fit.
HOLD_OUT_STRIDE = 4
# With fewer, the held-out images give no confidence interval, so no regression could be shown.
MIN_IMAGES_TO_RECOMMEND = HOLD_OUT_STRIDE * MIN_IMAGE_COUNT
# With more images, a trial has one long request for each, in place of two.
MAX_IMAGES_WITH_TWO_REQUESTS = 200
HYPERPARAMETER_GRID = (
    Hyperparameters(guard_strength=2, retract_threshold=0.4),
    Hyperparameters(guard_strength=1, retract_threshold=0.4),
    Hyperparameters(guard_strength=1, retract_threshold=0.3),
    Hyperparameters(guard_strength=0, retract_threshold=0.3),
)
# A judge's labels do not calibrate `p_absent`, so a fixed threshold could flag almost no claim.
UNLABELLED_GRID = (
    Hyperparameters(guard_strength=1, retract_threshold=0.85, is_quantile=True),
    Hyperparameters(guard_strength=0, retract_threshold=0.85, is_quantile=True),
    Hyperparameters(guard_strength=0, retract_threshold=0.95, is_quantile=True),
)
YES_NO_RULES_ONLY = Hyperparameters(guard_strength=0, retract_threshold=None)
MAX_FINALISTS = 3
MAX_STRENGTH_SEARCH_IMAGES = 128
SUITE_PROMPTS_PER_IMAGE = 3


@dataclass
class Diagnostics:
    """Results that the HTML report shows and the profile does not store."""

    # Probe name -> decoder layer -> AUC.
    auc_by_layer: dict[str, dict[int, float]] = field(default_factory=dict)
    ablations: dict[str, fit_mgap.Ablation] = field(default_factory=dict)


def calibrate_profile(
    collector: Collector,
    images: list[ImageRecord],
    lexicon: ClassLexicon,
    custom_prompts: list[Prompt],
    judge: Judge | None,
) -> tuple[Profile, Diagnostics]:
    """Fit a profile, which has only MGAP if `images` is empty. Without `judge`, the model judges itself."""
    mgap_basis = fit_mgap.collect_mgap_basis(collector)
    if not images:
        fields = {"model": collector.engine.model_info, "mgap": fit_mgap.build_mgap_info(mgap_basis)}
        return Profile(Metadata.model_validate(fields), mgap_basis), Diagnostics()
    calibration = Calibration(collector, images, lexicon, custom_prompts, judge)
    return calibration.run(mgap_basis), calibration.diagnostics


class Calibration:
    """One calibration run. Its steps add to `evidence`, which the profile stores, and to `diagnostics`."""

    def __init__(
        self,
        collector: Collector,
        images: list[ImageRecord],
        lexicon: ClassLexicon,
        custom_prompts: list[Prompt],
        judge: Judge | None,
    ) -> None:
        self.collector = collector
        self.model_info = collector.engine.model_info
        self.lexicon = lexicon
        self.custom_prompts = custom_prompts
        self.images = images
        self.training_images, self.held_out_images = split_images(images)
        self.self_judge = SelfJudge(collector)
        self.labeller = JudgeLabeller(judge or self.self_judge, images, lexicon)
        self.diagnostics = Diagnostics()
        self.plain_completions: CompletionsByRequest = {}
        self.evidence: dict[str, object] = {
            "photos fitted on": len(self.training_images),
            "photos held out": len(self.held_out_images),
        }

    def run(self, mgap_basis: Tensor) -> Profile:
        """Run steps 1 to 7 and return the profile."""
        self.check_judge()
        completions = self.label_mentions(self.generate_completions())
        self.plain_completions = {completion.request: completion for completion, _ in completions}
        training_data = build_training_data(
            self.collector, completions, self.training_images, self.lexicon, self.self_judge
        )
        if all(fold.has_enough_examples() for fold in training_data.split_folds()):
            probe_layers = self.select_probe_layers(training_data)
            rules = FittedRules.fit(training_data, probe_layers)
            scopes = self.fit_scopes(rules)
            if has_regression(self.evidence):
                rules = replace(rules, answer_rules=None)
            fold_rules = [FittedRules.fit(fold, probe_layers) for fold in training_data.split_folds()]
            if not rules.answer_rules:
                fold_rules = [replace(fold, answer_rules=None) for fold in fold_rules]
            grid = HYPERPARAMETER_GRID if training_data.words.has_ground_truth() else UNLABELLED_GRID
            profile = self.select_profile(rules, fold_rules, scopes, grid)
            if len(self.images) < MIN_IMAGES_TO_RECOMMEND:
                profile = profile.with_metadata(recommendation=Methods())
        else:
            profile = None
            self.evidence["guard and retract"] = (
                "not fitted: the completions mention too few absent or present objects; add images"
            )
        return self.add_mgap_and_revis(profile, mgap_basis, completions)

    def check_judge(self) -> None:
        """Raise for an unusable judge before generation starts. The objects need not be in the image."""
        image_path = self.training_images[0].path
        self.labeller.judge.query_log_odds(
            [(image_path, name) for name in prompts.COMMON_OBJECTS[:MIN_ANSWER_COUNT]]
        )

    def generate_completions(self) -> list[RecordedCompletion]:
        """Step 1: return the plain model's completions for the training images."""
        requests_by_stage = {
            "Long completions": prompts.build_long_requests(self.training_images, self.custom_prompts),
            "Sampled captions": prompts.build_extra_caption_requests(self.training_images),
            "Regression prompt suite": self._build_suite_requests(self.training_images),
        }
        estimate.print_estimate(self.collector, list(requests_by_stage.values()))
        return [
            completion
            for stage, requests in requests_by_stage.items()
            for completion in self.collector.generate_plain(stage, requests)
        ]

    def label_mentions(self, completions: list[RecordedCompletion]) -> list[LabelledCompletion]:
        """Step 2: label each object mention, from ground truth where there is any, else by the judge."""
        labelled = label_completions(self.labeller, completions)
        mentions = [mention for _, mentions in labelled for mention in mentions]
        counts = Counter(mention.is_ground_truth for mention in mentions if mention.is_labelled)
        self.evidence |= {
            "things settled by labels": counts[True],
            "things model-labelled": counts[False],
            "things that the judge left unlabelled": len(mentions) - counts.total(),
        }
        return labelled

    def select_probe_layers(self, training_data: TrainingData) -> ProbeLayers:
        """Step 4: select the layer that each probe reads, by cross-validated AUC."""
        probe_layers, auc_by_layer = select_layers(training_data)
        self.diagnostics.auc_by_layer |= auc_by_layer
        self.evidence["AUC of p_absent"] = round(max(auc_by_layer[CLAIM_PROBE].values()), 3)
        return probe_layers

    def fit_scopes(self, rules: FittedRules) -> Scopes:
        """Step 4: fit the scope conditions, and validate the yes/no rules on the held-out images."""
        scopes, evidence = validate_scopes(
            self.collector,
            Scopes.fit(self.collector, self.training_images),
            rules.build_profile(self.model_info, HYPERPARAMETER_GRID[0]),
            self.held_out_images,
        )
        self.evidence |= evidence
        return scopes

    def select_profile(
        self,
        rules: FittedRules,
        fold_rules: list[FittedRules],
        scopes: Scopes,
        grid: Sequence[Hyperparameters],
    ) -> Profile:
        """Steps 5 and 6. No image is steered by probes of absence that were fitted on it.

        A held-out image gets the final `rules`, and a training image those of the other fold.
        """
        fold_by_image: dict[Path | None, int] = {
            image.path: index % FOLD_COUNT for index, image in enumerate(self.training_images)
        }

        @cache
        def build_profile(setting: Hyperparameters, fold: int | None) -> Profile:
            fitted_rules = rules if fold is None else fold_rules[fold]
            return scopes.apply(fitted_rules.build_profile(self.model_info, setting))

        def run_trial(validation_set: ValidationSet, setting: Hyperparameters) -> Trial:
            return validation_set.run_trial(
                str(setting), lambda path: build_profile(setting, fold_by_image.get(path))
            )

        ranking_set = self._create_validation_set(self._build_validation_requests())
        trials = {setting: run_trial(ranking_set, setting) for setting in grid}
        self.evidence["trials"] = [recommendation.build_evidence_row(trial) for trial in trials.values()]

        question_images = [image for image in self.held_out_images if image.complete and rules.answer_rules]
        decision_set = self._create_validation_set(
            ranking_set.long_requests,
            self._build_suite_requests(self.held_out_images),
            build_pope_questions(question_images),
        )
        finalists = recommendation.rank_settings(trials)[:MAX_FINALISTS] or [grid[0]]
        if rules.answer_rules:
            finalists.append(YES_NO_RULES_ONLY)
        return recommendation.select_recommendation(
            {setting: build_profile(setting, None) for setting in finalists},
            lambda setting: run_trial(decision_set, setting),
        )

    def add_mgap_and_revis(
        self, profile: Profile | None, mgap_basis: Tensor, completions: list[LabelledCompletion]
    ) -> Profile:
        """Step 7: return the final profile. `profile` is None if guard and retract were not fitted."""
        present_objects = group_present_objects(completions)
        # For an image without complete labels, the objects that were judged present serve as its labels.
        images = [
            image
            if image.complete
            else ImageRecord(image.path, frozenset(present_objects[image.path]), image.captions)
            for image in self.training_images
        ]
        captions = CaptionSample(self.collector, images)
        revis = fit_revis.fit_revis(self.collector, images, captions)
        self.diagnostics.auc_by_layer |= revis.auc_by_layer

        metadata = profile.metadata if profile else Metadata(model=self.model_info)
        rules = profile.rules if profile else {}
        update = {
            "mgap": fit_mgap.build_mgap_info(mgap_basis),
            "revis": revis.info,
            "evidence": {**self.evidence, **metadata.evidence},
        }
        profile = Profile(
            metadata.model_copy(update=update), mgap_basis, rules | {("revis", revis.layer): revis.rules}
        )
        profile = self.select_strengths(profile)
        alpha = profile.metadata.get_enabled()["mgap"].alpha
        self.diagnostics.ablations = fit_mgap.ablate_gates(mgap_basis, alpha, captions)
        return profile

    def select_strengths(self, profile: Profile) -> Profile:
        """Step 7: try MGAP and REVIS on the held-out images' captions and adversarial questions."""
        images = self.held_out_images[:MAX_STRENGTH_SEARCH_IMAGES]
        paths = {image.path for image in images}
        validation_set = self._create_validation_set(
            [request for request in self._build_validation_requests() if request.image_path in paths],
            questions=build_pope_questions(
                [image for image in images if image.complete], splits=("adversarial",)
            ),
        )
        return strength_search.select_strengths(profile, validation_set)

    def _create_validation_set(
        self,
        long_requests: list[GenerationRequest],
        suite_requests: Sequence[GenerationRequest] = (),
        questions: Sequence[Question] = (),
    ) -> ValidationSet:
        """Reuse `plain_completions`, and add the new set's to them."""
        validation_set = ValidationSet(
            self.collector,
            self.labeller,
            long_requests,
            ground_truth_only=all(image.complete for image in self.images),
            suite_requests=list(suite_requests),
            questions=list(questions),
            cached_completions=self.plain_completions,
        )
        self.plain_completions = validation_set.plain_completions
        return validation_set

    def _build_validation_requests(self) -> list[GenerationRequest]:
        """Return long requests for all images, half of them greedy and half sampled."""
        requests = prompts.build_long_requests(self.images, self.custom_prompts)
        if len(self.images) <= MAX_IMAGES_WITH_TWO_REQUESTS:
            return requests
        return [random.Random(pair[0].seed).choice(pair) for pair in batched(requests, 2)]

    def _build_suite_requests(self, images: list[ImageRecord]) -> list[GenerationRequest]:
        directory = self.collector.synthetic_image_directory
        return prompts.build_suite_requests(images, directory, SUITE_PROMPTS_PER_IMAGE)


def check_image_count(images: list[ImageRecord]) -> None:
    """Raise UserError for too few images. None at all is valid, and fits only MGAP."""
    if 0 < len(images) < MIN_IMAGES_TO_FIT:
        raise UserError(
            f"calibration needs at least {MIN_IMAGES_TO_FIT} images to fit and {MIN_IMAGES_TO_RECOMMEND} "
            f"to recommend any steering, and works best with hundreds; got {len(images)}"
        )


def split_images(images: list[ImageRecord]) -> tuple[list[ImageRecord], list[ImageRecord]]:
    """Return the training images and the held-out images."""
    training_images = [image for number, image in enumerate(images, 1) if number % HOLD_OUT_STRIDE]
    return training_images, images[HOLD_OUT_STRIDE - 1 :: HOLD_OUT_STRIDE]
