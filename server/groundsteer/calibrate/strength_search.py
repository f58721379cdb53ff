"""Step 7: selects the default strengths of MGAP and REVIS by their effect on held-out images."""

from collections.abc import Iterator

from calibration_artifacts.profile import GateInfo, MgapInfo, Profile
from calibration_artifacts.settings import Methods
from groundsteer.calibrate import recommendation
from groundsteer.calibrate.fit_revis import PAPER_ALPHA, PAPER_QUANTILE
from groundsteer.calibrate.validation import Trial, ValidationSet

EVIDENCE_KEY = "MGAP and REVIS"
# Both are in decreasing order of strength.
MGAP_ALPHAS = (1.0, 0.5, 0.25, 0.1)
REVIS_ALPHAS_AND_QUANTILES = (
    (PAPER_ALPHA, 0.0),
    (PAPER_ALPHA / 2, 0.0),
    (PAPER_ALPHA, PAPER_QUANTILE),
    (PAPER_ALPHA / 4, PAPER_QUANTILE),
)


def _list_candidates(profile: Profile, method: str) -> Iterator[tuple[str, MgapInfo | GateInfo]]:
    """Yield the name and the default settings of each candidate."""
    info = profile.metadata.get_enabled()[method]
    if isinstance(info, MgapInfo):
        for alpha in MGAP_ALPHAS:
            yield f"MGAP alpha {alpha:g}", info.model_copy(update={"alpha": alpha})
    else:
        for alpha, quantile in REVIS_ALPHAS_AND_QUANTILES:
            settings = {"alpha": alpha, "threshold": info.get_threshold(quantile)}
            yield f"REVIS alpha {alpha:g}, quantile {quantile:g}", info.model_copy(update=settings)


def _run_trial(validation_set: ValidationSet, name: str, profile: Profile, method: str) -> Trial:
    candidate = profile.with_metadata(recommendation=Methods.model_validate({method: {}}))
    return validation_set.run_trial(name, lambda _path: candidate)


def _is_acceptable(trial: Trial) -> bool:
    """Settings without a significant gain must meet the stricter limit on recall."""
    is_harmless = recommendation.preserves_recall(trial) and not recommendation.find_regressions(trial)
    return is_harmless or recommendation.is_improvement(trial)


def select_strengths(profile: Profile, validation_set: ValidationSet) -> Profile:
    """Give each method its strongest settings that help or are harmless, or else its weakest."""
    rows, rates = [], dict(profile.metadata.expected_rates)
    for method in ("mgap", "revis"):
        for name, info in _list_candidates(profile, method):
            profile = profile.with_metadata(**{method: info})
            trial = _run_trial(validation_set, name, profile, method)
            rows.append(recommendation.build_evidence_row(trial))
            rates |= trial.activation_rates
            if _is_acceptable(trial):
                break
    evidence = profile.metadata.evidence | {EVIDENCE_KEY: rows}
    return profile.with_metadata(expected_rates=rates, evidence=evidence)
