"""Builds the steering reports of the current HTTP request's choices."""

from pydantic import BaseModel

from groundsteer.api.steering_report import ChoiceReporter, SteeringReport
from groundsteer.verification.answer import Answer
from groundsteer.vllm_adapter.frontend import request_context


def attach_report(target: BaseModel, report: SteeringReport) -> None:
    """Add `report`, unless it is empty, to the extra fields of `target`."""
    assert target.model_extra is not None
    if report:
        target.model_extra["steering"] = report


class ReportBuilder:
    """The indices of a request's choices continue across its prompts."""

    def __init__(self, choices_per_prompt: int | None, hides_reasoning: bool = False) -> None:
        self.hides_reasoning = hides_reasoning
        context = request_context.current_context.get()
        self.prompts = context.reported_prompts if context else []
        self.choices_per_prompt = choices_per_prompt or 1
        self.reporters: dict[int, ChoiceReporter] = {}

    def __bool__(self) -> bool:
        return any(self.prompts)

    @property
    def is_incremental(self) -> bool:
        """Whether every streamed chunk may carry a report, rather than only a choice's last."""
        return any(prompt and prompt.request.plan.has_incremental_report for prompt in self.prompts)

    @property
    def is_scored(self) -> bool:
        return any(prompt and prompt.request.plan.scoring for prompt in self.prompts)

    @property
    def may_edit(self) -> bool:
        return any(prompt and prompt.request.plan.may_edit_answer for prompt in self.prompts)

    def _get_reporter(self, index: int) -> ChoiceReporter | None:
        prompt_index, sample_index = divmod(index, self.choices_per_prompt)
        if index not in self.reporters and (prompt := self.prompts[prompt_index]):
            self.reporters[index] = ChoiceReporter(prompt, sample_index, self.hides_reasoning)
        return self.reporters.get(index)

    def build_chunk_report(self, index: int, added_content: str | None) -> SteeringReport:
        """Return the report of a streamed chunk of choice `index`, other than its last."""
        reporter = self._get_reporter(index)
        return reporter.build_report(added_content, finished=False) if reporter else {}

    async def finish_choice(
        self, index: int, added_content: str | None, answer: Answer
    ) -> tuple[SteeringReport, Answer]:
        """Return the last report of choice `index`, and its whole `answer` as `abstain` leaves it."""
        reporter = self._get_reporter(index)
        return await reporter.finish(added_content, answer) if reporter else ({}, answer)
