"""Adding scope conditions to a profile, and reporting each question form."""

from dataclasses import replace
from pathlib import Path

import torch

from calibration_artifacts.profile import SHIPPED_PROFILE_DIRECTORY, Profile, Rules
from groundsteer.calibrate.fit_guard import compute_fired_mask
from groundsteer.calibrate.fit_scope import Scopes, get_answer_rule_mask
from groundsteer.calibrate.form_validation import compare_forms, validate_scopes
from groundsteer.datasets.questions import Question
from groundsteer.evaluate.metrics import Answer


def test_disabling_the_question_scope_affects_only_the_answer_rules():
    profile = Profile.load(SHIPPED_PROFILE_DIRECTORY / "SmolVLM-256M-Instruct.safetensors")
    always_true = dict.fromkeys(range(30), (torch.zeros(576), 9.0))
    unscoped = Scopes(always_true, always_true).apply(profile)
    scoped = Scopes(always_true, always_true).disable_answer_rules().apply(profile)
    hidden_states, answer_rule_count = torch.randn(4000, 576, generator=torch.Generator().manual_seed(0)), 0
    for key, rules in profile.rules.items():
        mask = get_answer_rule_mask(rules)
        answer_rule_count += int(mask.sum())
        assert scoped.rules[key].condition_weights.shape == rules.condition_weights.shape
        assert torch.equal(scoped.rules[key].steering_vectors, rules.steering_vectors)
        assert torch.equal(
            compute_fired_mask(scoped.rules[key], hidden_states),
            compute_fired_mask(unscoped.rules[key], hidden_states) & ~mask,
        )
    assert answer_rule_count == 2


def test_lacks_scopes_detects_a_profile_with_one_condition_per_rule():
    for path in SHIPPED_PROFILE_DIRECTORY.glob("*.safetensors"):
        profile = Profile.load(path)
        truncated_rules = {
            key: Rules(rules.condition_weights[:, :1], rules.offsets[:, :1], rules.steering_vectors)
            for key, rules in profile.rules.items()
        }
        assert replace(profile, rules=truncated_rules).lacks_scopes and not profile.lacks_scopes


def test_a_gain_on_one_form_does_not_hide_a_regression_on_another():
    def build_answers(error_counts):
        return [
            Answer(
                Question(Path(str(index)), "?", "no", form, is_form=True),
                "Yes." if index < error_count else "No.",
            )
            for form, error_count in error_counts.items()
            for index in range(40)
        ]

    plain = build_answers({"English": 30, "Spanish": 2})
    steered = build_answers({"English": 2, "Spanish": 12})
    rows = compare_forms(plain, steered)
    assert [(row["form"], row["changed answers"], row["verdict"]) for row in rows] == [
        ("English", "28", "no clear harm"),
        ("Spanish", "10", "more errors"),
    ]
    assert rows[0]["wrong answers in 100"].startswith("plain 75.0, steered 5.0, -93% [")


def test_rescoping_without_labels_keeps_the_earlier_verdict_on_the_answer_rules():
    profile = Profile.load(SHIPPED_PROFILE_DIRECTORY / "SmolVLM-256M-Instruct.safetensors")
    always_true = {0: (torch.zeros(576), 9.0)}
    for verdict, expected in (("on", True), ("off, because of more errors on: count", False)):
        validated = profile.with_metadata(evidence={"yes/no rules": verdict})
        scopes, _ = validate_scopes(None, Scopes(always_true, always_true), validated, [])
        assert (scopes.existence_question[0][1] > 0) == expected
