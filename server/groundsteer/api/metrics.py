"""The Prometheus metrics. Label values come from the loaded profiles, never from a client."""

from itertools import product

import numpy as np
from prometheus_client import Counter, Gauge, Histogram

from groundsteer.api.scoring_report import ScoredAnswer
from groundsteer.steering.claims import FLAG_THRESHOLD, find_claims
from groundsteer.steering.outputs import SteeredChoice
from groundsteer.steering.plan import NO_PROFILE_LABEL, SteeringPlan
from groundsteer.steering.registry import ProfileRegistry
from groundsteer.steering.rollout import Arm
from groundsteer.text.degeneration import is_collapsed
from steering_kernels import layout
from steering_kernels.methods import CLAIM, METHODS, Action

METHOD_LABELS = ("profile", "method", "settings")
# The values of the `settings` label.
SETTINGS_KINDS = ("default", "custom", "watch")


def _build_symmetric_buckets(*bounds: float) -> list[float]:
    return sorted({0.0, *bounds, *(-bound for bound in bounds)})


REQUESTS = Counter("groundsteer_requests", "Generation requests, steered or not.", ["steered"])
EVALUATED_TOKENS = Counter(
    "groundsteer_tokens", "Generated tokens on which a method's gate was evaluated.", METHOD_LABELS
)
ACTIVE_TOKENS = Counter(
    "groundsteer_gate_active_tokens", "Generated tokens on which a method's gate was active.", METHOD_LABELS
)
COMPLETION_LABELS = ("profile", "settings")
CLAIMS = Counter(
    "groundsteer_claims",
    "Object mentions in completions that assert presence in the image.",
    COMPLETION_LABELS,
)
FLAGGED_CLAIMS = Counter(
    "groundsteer_flagged_claims", "Returned claims with a p_absent above 0.5.", COMPLETION_LABELS
)
RETRACTIONS = Counter("groundsteer_retractions", "Words and sentences retracted.", COMPLETION_LABELS)
FIELDS = Counter("groundsteer_fields", "Scored JSON values, removed ones included.", ["profile"])
FLAGGED_FIELDS = Counter("groundsteer_flagged_fields", "JSON values with a p_error above 0.5.", ["profile"])
PREMISES = Counter("groundsteer_premises", "Scored premises of questions.", ["profile"])
FLAGGED_PREMISES = Counter("groundsteer_flagged_premises", "Premises with a p_absent above 0.5.", ["profile"])
QUERIES = Counter("groundsteer_verification_queries", "Verification queries answered.", ["profile"])
ABSTENTION_OUTCOMES = ("removed", "kept", "premise")
ABSTENTIONS = Counter(
    "groundsteer_abstentions",
    "Values that abstain removed or had to keep, and answers that it replaced for a false premise.",
    ["profile", "outcome"],
)
EXPECTED_ACTIVATION_RATE = Gauge(
    "groundsteer_expected_activation_rate",
    "Fraction of tokens on which the gate was active in calibration, at the profile's settings.",
    METHOD_LABELS[:2],
    multiprocess_mode="max",
)
RISK = Histogram(
    "groundsteer_risk",
    "The gate's risk score per token.",
    METHOD_LABELS,
    buckets=_build_symmetric_buckets(0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1),
)
ENTROPY = Histogram(
    "groundsteer_entropy_nats",
    "Entropy per token, before MGAP.",
    METHOD_LABELS,
    buckets=(0.05, 0.1, 0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 9),
)
BETA = Histogram(
    "groundsteer_beta",
    "MGAP's strength per token.",
    METHOD_LABELS,
    buckets=_build_symmetric_buckets(0.01, 0.03, 0.1, 0.2, 0.5, 1, 3, 10),
)
REQUEST_ACTIVATION_RATE = Histogram(
    "groundsteer_request_activation_rate",
    "Fraction of a choice's tokens on which the gate was active.",
    METHOD_LABELS,
    buckets=(0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 0.99, 1),
)
REFUSED_FILES = Gauge(
    "groundsteer_profile_file_refused",
    "1 while a file in --profile-dir cannot be used.",
    ["profile"],
    multiprocess_mode="max",
)
# The two arms of --steer-share. They count finished completions of requests that use the server default.
ARM_COMPLETIONS = Counter(
    "groundsteer_arm_replies", "Completions, by finish reason.", ["arm", "finish_reason"]
)
ARM_COLLAPSED_COMPLETIONS = Counter(
    "groundsteer_arm_collapsed_replies", "Completions with no word other than yes or no.", ["arm"]
)
ARM_FLAGGED_CLAIMS = Counter("groundsteer_arm_flagged_claims", "Claims with a p_absent above 0.5.", ["arm"])
ARM_COMPLETION_TOKENS = Histogram(
    "groundsteer_arm_reply_tokens",
    "Tokens per completion.",
    ["arm"],
    buckets=[2**power for power in range(13)],
)
ARM_COMPLETION_SECONDS = Histogram(
    "groundsteer_arm_reply_seconds",
    "Seconds from parsing a request to its completion's last token.",
    ["arm"],
    buckets=(0.1, 0.25, 0.5, 1, 2, 3, 5, 8, 12, 20, 30, 60, 120, 300),
)


def initialize_series(registry: ProfileRegistry, previous_registry: ProfileRegistry) -> None:
    """Export `registry`'s counters at zero, so that `rate()` sees their first increase.

    Also replace the expected activation rates of `previous_registry` with those of `registry`.
    """
    for arm in Arm:
        for finish_reason in ("stop", "length"):
            ARM_COMPLETIONS.labels(arm, finish_reason)
        for metric in (
            ARM_COLLAPSED_COMPLETIONS,
            ARM_FLAGGED_CLAIMS,
            ARM_COMPLETION_TOKENS,
            ARM_COMPLETION_SECONDS,
        ):
            metric.labels(arm)
    for name, profile in previous_registry.profiles.items():
        for method in profile.metadata.expected_rates:
            # A series cannot be removed in multiprocess mode.
            EXPECTED_ACTIVATION_RATE.labels(name, method).set(np.nan)
    for steered in ("true", "false"):
        REQUESTS.labels(steered)
    for name in registry.profiles or [NO_PROFILE_LABEL]:
        for counter in (FIELDS, FLAGGED_FIELDS, PREMISES, FLAGGED_PREMISES, QUERIES):
            counter.labels(name)
        for outcome in ABSTENTION_OUTCOMES:
            ABSTENTIONS.labels(name, outcome)
    for name, profile in registry.profiles.items():
        for method, kind in product(profile.metadata.methods, SETTINGS_KINDS):
            EVALUATED_TOKENS.labels(name, method, kind)
            ACTIVE_TOKENS.labels(name, method, kind)
        for counter, kind in product(
            (CLAIMS, FLAGGED_CLAIMS, RETRACTIONS), SETTINGS_KINDS if profile.get_layers(CLAIM) else ()
        ):
            counter.labels(name, kind)
        for method, rate in profile.metadata.expected_rates.items():
            EXPECTED_ACTIVATION_RATE.labels(name, method).set(rate)


def _observe_finite_values(histogram: Histogram, values: np.ndarray) -> None:
    # One NaN or infinity, from an overflow in one request, would corrupt the histogram's sum until restart.
    for value in values[np.isfinite(values)].tolist():
        histogram.observe(value)


def record_scores(plan: SteeringPlan, scored: ScoredAnswer) -> None:
    """Record the fields, premises and abstentions of a scored answer."""
    label, abstain = plan.profile_label, scored.abstain
    fields = [*scored.fields, *(abstain["removed"] if abstain else ())]
    series = [
        (FIELDS.labels(label), FLAGGED_FIELDS.labels(label), [field["p_error"] for field in fields]),
        (
            PREMISES.labels(label),
            FLAGGED_PREMISES.labels(label),
            [entry["p_absent"] for entry in scored.premises],
        ),
    ]
    # `record_choice` counts those that the probes alone score during generation.
    if plan.claims and not (plan.streams_claims and plan.retraction_policy):
        labels = label, plan.settings_label
        series.append(
            (
                CLAIMS.labels(*labels),
                FLAGGED_CLAIMS.labels(*labels),
                [claim["p_absent"] for claim in scored.claims],
            )
        )
    for total, flagged, scores in series:
        total.inc(sum(score is not None for score in scores))
        flagged.inc(sum((score or 0) > FLAG_THRESHOLD for score in scores))
    if abstain:
        counts = len(abstain["removed"]), len(abstain["kept"]), "premise" in abstain
        for outcome, count in zip(ABSTENTION_OUTCOMES, counts):
            ABSTENTIONS.labels(label, outcome).inc(count)


def record_choice(plan: SteeringPlan, choice: SteeredChoice, arm: Arm | None, elapsed_seconds: float) -> None:
    """Record a finished or aborted choice. `elapsed_seconds` counts from the parsing of its request."""
    if not (gate_rows := choice.get_gate_values()):
        return
    gate_values = np.array(gate_rows, np.float32)
    for method in plan.methods:
        labels = plan.profile, method, plan.settings_label
        active_count = sum(plan.get_active_mask(method, gate_rows))
        EVALUATED_TOKENS.labels(*labels).inc(len(gate_values))
        ACTIVE_TOKENS.labels(*labels).inc(active_count)
        REQUEST_ACTIVATION_RATE.labels(*labels).observe(active_count / len(gate_values))
        if METHODS[method].action is Action.PROJECT:
            _observe_finite_values(ENTROPY.labels(*labels), gate_values[:, layout.ENTROPY])
            _observe_finite_values(BETA.labels(*labels), gate_values[:, layout.BETA])
        elif METHODS[method].has_rules:
            _observe_finite_values(RISK.labels(*labels), gate_values[:, layout.get_risk_column(method)])
    flagged_count = 0
    if plan.retraction_policy:
        claims = [
            claim
            for claim in find_claims(choice.get_token_texts(), gate_rows)
            if claim.end <= len(choice.text)
        ]
        flagged_count = sum(claim.p_absent > FLAG_THRESHOLD for claim in claims)
        # `record_scores` counts the claims that are scored after generation.
        if not plan.claims or plan.streams_claims or arm is Arm.PLAIN:
            CLAIMS.labels(plan.profile, plan.settings_label).inc(len(claims))
            FLAGGED_CLAIMS.labels(plan.profile, plan.settings_label).inc(flagged_count)
        RETRACTIONS.labels(plan.profile, plan.settings_label).inc(
            float(gate_values[:, layout.RETRACTIONS].sum())
        )
    if arm and choice.finish_reason:
        ARM_COMPLETIONS.labels(arm, choice.finish_reason).inc()
        ARM_COLLAPSED_COMPLETIONS.labels(arm).inc(is_collapsed(choice.text))
        ARM_FLAGGED_CLAIMS.labels(arm).inc(flagged_count)
        ARM_COMPLETION_TOKENS.labels(arm).observe(len(gate_values))
        ARM_COMPLETION_SECONDS.labels(arm).observe(elapsed_seconds)
