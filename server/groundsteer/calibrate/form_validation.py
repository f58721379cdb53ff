"""Validates guard's yes/no rules separately on each question form that was not in the training data."""

from collections.abc import Mapping

from calibration_artifacts.profile import Profile
from calibration_artifacts.settings import Steering
from groundsteer.calibrate.collector import Collector
from groundsteer.calibrate.fit_scope import Scopes, has_answer_rules
from groundsteer.calibrate.recommendation import format_change
from groundsteer.calibrate.validation import MAX_ANSWER_TOKENS
from groundsteer.datasets.images import ImageRecord
from groundsteer.datasets.question_forms import FormSplit, build_form_questions
from groundsteer.evaluate.metrics import Answer, score_errors
from groundsteer.vllm_adapter.offline_engine import GenerationRequest

EVIDENCE_KEY = "question forms"
VERDICT_KEY = "yes/no rules"
MORE_ERRORS = "more errors"


def compare_forms(plain: list[Answer], steered: list[Answer]) -> list[dict[str, str]]:
    """Return one row of evidence for each form. `plain` and `steered` answer the same questions."""
    rows = []
    for form in dict.fromkeys(answer.question.task for answer in plain):
        plain_answers = [answer for answer in plain if answer.question.task == form]
        steered_answers = [answer for answer in steered if answer.question.task == form]
        plain_errors, steered_errors = score_errors(plain_answers), score_errors(steered_answers)
        changed_count = sum(old.text != new.text for old, new in zip(plain_answers, steered_answers))
        rows.append(
            {
                "form": form,
                "questions": str(len(plain_answers)),
                "changed answers": str(changed_count),
                "wrong answers in 100": format_change(plain_errors, steered_errors),
                "verdict": MORE_ERRORS
                if steered_errors.compute_difference(plain_errors).low > 0
                else "no clear harm",
            }
        )
    return rows


def has_regression(evidence: Mapping[str, object]) -> bool:
    """Whether `evidence` records that the yes/no rules failed validation."""
    return evidence.get(VERDICT_KEY, "on") != "on"


def validate_scopes(
    collector: Collector, scopes: Scopes, profile: Profile, images: list[ImageRecord]
) -> tuple[Scopes, dict[str, object]]:
    """Return the scopes to use and the evidence.

    A regression on any form disables the yes/no rules. Without labelled images, the profile's earlier
    verdict stands.
    """
    questions = build_form_questions([image for image in images if image.complete], FormSplit.VALIDATION)
    if not (questions and has_answer_rules(profile)):
        return scopes.disable_answer_rules() if has_regression(profile.metadata.evidence) else scopes, {}
    requests = [
        GenerationRequest(question.path, question.build_prompt(MAX_ANSWER_TOKENS)) for question in questions
    ]
    guard = Steering.model_validate({"guard": {}})
    plain, steered = (
        [Answer(question, completion.text) for question, completion in zip(questions, completions)]
        for completions in (
            collector.generate_plain("Question forms, plain", requests),
            collector.generate_steered("Question forms, steered", requests, scopes.apply(profile), guard),
        )
    )
    rows = compare_forms(plain, steered)
    if regressed_forms := [row["form"] for row in rows if row["verdict"] == MORE_ERRORS]:
        reason = f"off, because of more errors on: {', '.join(regressed_forms)}"
        return scopes.disable_answer_rules(), {EVIDENCE_KEY: rows, VERDICT_KEY: reason}
    return scopes, {EVIDENCE_KEY: rows, VERDICT_KEY: "on"}
