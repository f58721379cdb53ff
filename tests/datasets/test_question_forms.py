"""Yes/no questions other than single-turn English existence questions."""

from pathlib import Path

import pytest

from groundsteer.datasets.images import ImageRecord
from groundsteer.datasets.question_forms import FormSplit, build_form_questions, build_out_of_scope_questions
from groundsteer.datasets.questions import Question

X_CENTERS = [{"dog": [0.1], "chair": [0.2, 0.8]}, {"cat": [0.9]}, {"car": [0.5], "kite": [0.2]}]
IMAGES = [
    ImageRecord(Path(f"{i}.jpg"), frozenset(X_CENTERS[i % 3]), x_centers=X_CENTERS[i % 3]) for i in range(60)
]


@pytest.mark.parametrize("split", [FormSplit.VALIDATION, FormSplit.TEST])
def test_held_out_split_has_at_least_ten_forms_with_both_answers(split):
    questions = build_form_questions(IMAGES, split)
    forms = {question.task for question in questions}
    assert len(forms) >= 10 and len({(question.task, question.answer) for question in questions}) == 2 * len(
        forms
    )
    fit_questions = {(question.turns, question.text) for question in build_out_of_scope_questions(IMAGES)}
    assert not fit_questions & {(question.turns, question.text) for question in questions}
    assert not any(
        "{" in str(question.build_prompt(1).build_messages(None)[-1]["content"][0]["text"])
        for question in questions
    )


def test_expected_answers_match_the_labels():
    for question in build_form_questions(IMAGES, FormSplit.TEST):
        x_centers = X_CENTERS[int(question.path.stem) % 3].get(question.subject, [])
        expected = {
            "negated existence": not x_centers,
            "implied negation": not x_centers,
            "count": len(x_centers) > 1,
            "position": x_centers[:1] < [0.5],
        }.get(question.task, bool(x_centers))
        assert question.answer == ("yes" if expected else "no")


def test_answer_is_parsed_in_the_language_of_the_question():
    question = next(
        question for question in build_form_questions(IMAGES, FormSplit.TEST) if question.task == "Spanish"
    )
    expected_answers = {" Sí, hay uno.": True, "Yes.": True, "No hay.": False, "Silla.": None, "": None}
    assert {
        completion: question.parse_answer(completion) for completion in expected_answers
    } == expected_answers


@pytest.mark.parametrize("answer", ["yes", "no"])
def test_empty_completion_is_never_correct(answer):
    assert not Question(Path(), "Is there a dog?", answer, "random").is_correct(" ")
