"""Resolves a request's steering from its `steering` field, else its model alias, else the server default."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from pydantic import JsonValue

from calibration_artifacts.profile import Profile
from calibration_artifacts.settings import Steering
from groundsteer.api.aliases import PLAIN, WATCH, Alias
from groundsteer.steering.plan import SettingsError, SteeringPlan, parse_steering
from groundsteer.steering.registry import ProfileRegistry
from groundsteer.steering.request_args import PLUGIN_KEY
from groundsteer.steering.rollout import Arm, Rollout
from groundsteer.verification.answer import PromptContext, read_prompt_contexts
from steering_kernels.methods import CLAIM

VERIFY_ROUTE = "/v1/steering/verify"
_VERIFY_SETTINGS = frozenset({"profile", "claims", "fields", "verify"})
STEERED_ROUTES = frozenset(
    {
        "/v1/chat/completions",
        "/v1/chat/completions/batch",
        "/v1/completions",
        "/v1/responses",
        "/v1/messages",
        "/invocations",
    }
)


@dataclass(frozen=True)
class ResolvedSteering:
    """One plan for a prompt with an image and one for a prompt without. A plan of None is unsteered.

    Both are needed, because whether a prompt has an image is known only after vLLM renders it.
    """

    with_image: SteeringPlan | None = None
    without_image: SteeringPlan | None = None
    profile: Profile | None = None
    # The rollout arm, if the request uses the server default.
    arm: Arm | None = None
    # One for each conversation in the request, if its answers are scored.
    prompt_contexts: Sequence[PromptContext] = (PromptContext(),)

    @classmethod
    def from_settings(cls, steering: Steering | None, registry: ProfileRegistry) -> Self:
        """Build both plans. Raise SettingsError if `registry` cannot run `steering`."""
        if steering is None:
            return cls()
        return cls(
            with_image=registry.build_plan(steering, True),
            without_image=registry.build_plan(steering, False),
            profile=registry.find_profile(steering)[1] if registry.profiles else None,
        )

    def map_plans(self, transform: Callable[[SteeringPlan], SteeringPlan]) -> Self:
        """Return a copy with `transform` applied to each plan that is not None."""
        return replace(
            self,
            with_image=self.with_image and transform(self.with_image),
            without_image=self.without_image and transform(self.without_image),
        )


def _reject_nested_steering(body: dict[str, JsonValue]) -> None:
    extra_args = body.get("vllm_xargs")
    if isinstance(extra_args, dict) and (PLUGIN_KEY in extra_args or "steering" in extra_args):
        raise SettingsError("vllm_xargs", "steering settings go in the top-level `steering` field")
    for parent_key in ("extra_body", "sampling_params"):
        if isinstance(parent := body.get(parent_key), dict) and "steering" in parent:
            raise SettingsError(f"{parent_key}.steering", "`steering` goes at the top level of the body")


def _get_unsupported_reason(route: str, body: dict[str, JsonValue]) -> str | None:
    # /invocations also dispatches to scoring routes, which generate no tokens.
    is_scoring = route == "/invocations" and not ("messages" in body or "prompt" in body)
    if route not in STEERED_ROUTES or is_scoring:
        return "this route cannot steer; use /v1/chat/completions"
    return "beam search cannot be steered" if body.get("use_beam_search") else None


def _resolve_default(steering: Steering | None, registry: ProfileRegistry) -> ResolvedSteering:
    """Fall back to no steering if the default's profile is missing, which is not a client error."""
    try:
        return ResolvedSteering.from_settings(steering, registry)
    except SettingsError:
        return ResolvedSteering()


def _resolve_watch_alias(rollout: Rollout, registry: ProfileRegistry) -> ResolvedSteering:
    """Evaluate the default's gates without steering, and report claims if the profile has claim probes."""
    steering = rollout.default if _resolve_default(rollout.default, registry).profile else None
    steering = steering or Steering()
    has_claim_probes = bool(registry.find_profile(steering)[1].get_layers(CLAIM))
    steering = steering.model_copy(update={"claims": steering.claims or has_claim_probes})
    return ResolvedSteering.from_settings(steering, registry).map_plans(SteeringPlan.as_read_only)


def _resolve_rollout(
    body: dict[str, JsonValue], rollout: Rollout, registry: ProfileRegistry
) -> ResolvedSteering:
    resolved = replace(_resolve_default(rollout.default, registry), arm=rollout.assign_arm(body))
    if rollout.steered_fraction < 1 and resolved.profile and resolved.profile.get_layers(CLAIM):
        resolved = resolved.map_plans(SteeringPlan.with_claims)
    return resolved.map_plans(SteeringPlan.as_read_only) if resolved.arm is Arm.PLAIN else resolved


def _resolve_verification(
    body: dict[str, JsonValue], alias: Alias | None, registry: ProfileRegistry
) -> ResolvedSteering:
    """Resolve the settings of VERIFY_ROUTE. If it names neither report, the route chooses one."""
    steering = parse_steering(body.get("steering", True))
    if steering is None or steering.model_dump(exclude_none=True).keys() - _VERIFY_SETTINGS:
        raise SettingsError(
            "steering", f"this route generates nothing, and takes only {', '.join(sorted(_VERIFY_SETTINGS))}"
        )
    update: dict[str, object] = {} if steering.claims or steering.fields else {"claims": True, "fields": True}
    update["profile"] = steering.profile or (alias and alias.profile)
    return ResolvedSteering.from_settings(steering.model_copy(update=update), registry).map_plans(
        lambda plan: replace(plan, methods=(), retraction_policy=None, settings_label="watch")
    )


def resolve_steering(
    route: str, body: dict[str, JsonValue], alias: Alias | None, rollout: Rollout, registry: ProfileRegistry
) -> ResolvedSteering:
    """Return the plans for a request `body`. Raise SettingsError if it cannot run exactly as specified."""
    _reject_nested_steering(body)
    if route == VERIFY_ROUTE:
        resolved = _resolve_verification(body, alias, registry)
    else:
        resolved = _resolve_generation(route, body, alias, rollout, registry)
    if resolved.with_image and resolved.with_image.scoring:
        return replace(resolved, prompt_contexts=read_prompt_contexts(body))
    return resolved


def _resolve_generation(
    route: str, body: dict[str, JsonValue], alias: Alias | None, rollout: Rollout, registry: ProfileRegistry
) -> ResolvedSteering:
    requested, unsupported_reason = body.get("steering"), _get_unsupported_reason(route, body)
    if requested is False or (unsupported_reason and requested is None):
        return ResolvedSteering()
    if unsupported_reason:
        raise SettingsError("steering", unsupported_reason)
    if requested is not None or (alias and alias.profile):
        steering = parse_steering(True if requested is None else requested)
        if steering and alias and steering.profile is None:
            steering = steering.model_copy(update={"profile": alias.profile})
        resolved = ResolvedSteering.from_settings(steering, registry)
    elif alias:
        assert alias.variant in (PLAIN, WATCH)
        resolved = _resolve_watch_alias(rollout, registry) if alias.variant == WATCH else ResolvedSteering()
    else:
        resolved = _resolve_rollout(body, rollout, registry)
    has_tools = body.get("tools") and body.get("tool_choice") not in ("none", {"type": "none"})
    return resolved.map_plans(lambda plan: plan.skip_retraction("tools")) if has_tools else resolved
