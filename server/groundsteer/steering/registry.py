"""The loaded profiles by name, and the resolution of a `steering` object into a plan."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self, TypedDict

from calibration_artifacts.profile import GateInfo, Profile, ProfileError
from calibration_artifacts.settings import (
    DEFAULT_ABSTAIN_THRESHOLD,
    GateSettings,
    MgapSettings,
    RetractSettings,
    Steering,
    StrictModel,
    VectorSettings,
)
from groundsteer.steering.plan import (
    ALPHA_COLUMNS,
    MAX_LAMBDA,
    READ_ONLY_THRESHOLD,
    ScoringOptions,
    SettingsError,
    SteeringPlan,
    build_read_only_row,
)
from groundsteer.steering.request_args import RetractionPolicy
from steering_kernels import layout
from steering_kernels.methods import CLAIM, FIELD, HINDSIGHT, RESIDUAL_STREAM_METHODS, Action, select_methods

_UNGATED_METHODS = select_methods(Action.CONSTANT_ADD)


class _ProfileListing(TypedDict):
    # [name, path, digest] for each start-up profile.
    profiles: Sequence[Sequence[str]]


def _get_or_default[T](value: T | None, default: T) -> T:
    return default if value is None else value


class _ResolvedParams(NamedTuple):
    params_row: list[float]
    retraction_policy: RetractionPolicy | None

    @property
    def is_read_only(self) -> bool:
        return not any(self.params_row[column] for column in ALPHA_COLUMNS) and not (
            self.retraction_policy and self.retraction_policy.retries
        )


@dataclass
class ProfileRegistry:
    """The loaded profiles, by name. The first is the default."""

    profiles: dict[str, Profile]

    @classmethod
    def from_config(cls, plugin_config: _ProfileListing) -> Self:
        """Load the profiles that groundsteer's entry in vLLM's `additional_config` lists."""
        profiles = {}
        for name, path, digest in plugin_config["profiles"]:
            profiles[name] = Profile.load(Path(path))
            if profiles[name].digest != digest:
                raise ProfileError(f"Profile {path} differs between the server's processes")
        return cls(profiles)

    def find_profile(self, steering: Steering) -> tuple[str, Profile]:
        """Return the name and profile that `steering` selects, or raise SettingsError."""
        if not self.profiles:
            raise SettingsError("steering", "this server has no profile; `groundsteer calibrate` fits one")
        name = steering.profile
        if name is None or (name == "default" and name not in self.profiles):
            name = next(iter(self.profiles))
        if name not in self.profiles:
            raise SettingsError("steering.profile", f"no such profile; loaded: {', '.join(self.profiles)}")
        return name, self.profiles[name]

    def build_plan(self, steering: Steering, has_image: bool) -> SteeringPlan | None:
        """Resolve `steering` against its profile's defaults. Return None if the request is unsteered."""
        if steering.verify and not steering.needs_scoring:
            raise SettingsError(
                "steering.verify", "it applies to `claims`, `fields` or `abstain`; add one of them"
            )
        if not (self.profiles or steering.needs_profile):
            scoring, row = _build_scoring_options(steering, None), tuple(build_read_only_row())
            return SteeringPlan(
                None, (), row, claims=bool(steering.claims), has_image=has_image, scoring=scoring
            )
        name, profile = self.find_profile(steering)
        if steering.hindsight and not profile.get_layers(HINDSIGHT):
            raise SettingsError("steering.hindsight", f"profile {name} does not have it; `calibrate` fits it")
        recommended = profile.recommended.get_enabled()
        if not has_image:
            # Only a control vector applies to a request without an image.
            recommended = {
                method: settings for method, settings in recommended.items() if method in _UNGATED_METHODS
            }
        methods = steering.get_enabled() or ({} if steering.abstain else recommended)
        scoring = _build_scoring_options(steering, profile)
        if not (methods or scoring or steering.hindsight or steering.trace):
            return None
        params = self._resolve_params(name, methods)
        is_recommended = params == self._resolve_params(name, recommended)
        is_read_only = params.is_read_only and not steering.abstain
        settings_label = "watch" if is_read_only else "default" if is_recommended else "custom"
        if steering.hindsight:
            params.params_row[layout.get_threshold_column(HINDSIGHT)] = READ_ONLY_THRESHOLD
        if scoring and scoring.scores_fields and profile.get_layers(FIELD):
            params.params_row[layout.get_threshold_column(FIELD)] = READ_ONLY_THRESHOLD
        plan = SteeringPlan(
            name,
            tuple(methods),
            tuple(params.params_row),
            profile.digest,
            _compute_cache_key(profile, params.params_row),
            settings_label,
            trace=bool(steering.trace or steering.hindsight),
            hindsight=bool(steering.hindsight),
            claims=bool(steering.claims),
            retraction_policy=params.retraction_policy,
            has_image=has_image,
            scoring=scoring,
        )
        reads_claim_probes = scoring and scoring.has_claim_probes and has_image
        return plan.with_claims() if reads_claim_probes or params.retraction_policy else plan

    def _resolve_params(self, name: str, methods: Mapping[str, StrictModel]) -> _ResolvedParams:
        profile, row, policy = self.profiles[name], build_read_only_row(), None
        for method, requested in methods.items():
            defaults = getattr(profile.metadata, method)
            if defaults is None:
                available = ", ".join(profile.metadata.methods)
                raise SettingsError(
                    f"steering.{method}", f"profile {name} does not have it; it has {available}"
                )
            if error := profile.find_unsupported_setting(method, requested):
                raise SettingsError(f"steering.{method}.{error.setting}", error.reason)
            if isinstance(requested, RetractSettings):
                threshold = _get_or_default(requested.threshold, defaults.threshold)
                policy = RetractionPolicy(threshold, _get_or_default(requested.retries, defaults.retries))
            elif isinstance(requested, MgapSettings):
                row[layout.MGAP_ALPHA] = _get_or_default(requested.alpha, defaults.alpha)
                row[layout.MGAP_LAMBDA] = min(
                    _get_or_default(requested.lambda_, defaults.lambda_), MAX_LAMBDA
                )
                row[layout.RANK_STOP] = _get_or_default(requested.rank, defaults.rank)
            else:
                assert isinstance(requested, VectorSettings)
                row[layout.get_alpha_column(method)] = _get_or_default(requested.alpha, defaults.alpha)
                row[layout.get_threshold_column(method)] = _resolve_threshold(requested, defaults)
        return _ResolvedParams(row, policy)


def _build_scoring_options(steering: Steering, profile: Profile | None) -> ScoringOptions | None:
    if not steering.needs_scoring:
        return None
    return ScoringOptions(
        reports_fields=bool(steering.fields),
        verify=steering.verify,
        abstain_threshold=_get_or_default(steering.abstain.threshold, DEFAULT_ABSTAIN_THRESHOLD)
        if steering.abstain
        else None,
        has_claim_probes=bool(profile and profile.get_layers(CLAIM)),
        combiners=profile.metadata.combiners if profile else {},
    )


def _resolve_threshold(requested: VectorSettings, defaults: GateInfo) -> float:
    if not isinstance(requested, GateSettings):
        return layout.UNSET
    if requested.quantile is not None:
        return defaults.get_threshold(requested.quantile)
    return _get_or_default(requested.threshold, defaults.threshold)


def _compute_cache_key(profile: Profile, row: list[float]) -> str | None:
    # No layer reads the last layer's output, so a steering vector added there does not change the KV cache.
    last_layer = profile.metadata.model.num_layers - 1
    cache_settings = [
        (method, row[layout.get_alpha_column(method)], row[layout.get_threshold_column(method)])
        for method in sorted(RESIDUAL_STREAM_METHODS)
        if row[layout.get_alpha_column(method)] and profile.get_layers(method)[0] < last_layer
    ]
    if not cache_settings:
        return None
    return hashlib.sha256(repr((profile.digest, cache_settings)).encode()).hexdigest()
