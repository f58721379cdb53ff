"""Collects every setting's completions from an endpoint, with requests grouped by image."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path

from tqdm import tqdm

from groundsteer.datasets.prompt_suite import PromptCase
from groundsteer.datasets.questions import Question
from groundsteer.evaluate.chat_requests import ChatRequester
from groundsteer.evaluate.client import MAX_CONCURRENT_IMAGES, Endpoint, EndpointError, run_concurrently
from groundsteer.evaluate.completions import Completion, CompletionSet
from groundsteer.evaluate.judge import compute_yes_log_odds, has_reasoning
from groundsteer.evaluate.metrics import Answer
from groundsteer.evaluate.response_types import ChatResponseJson
from groundsteer.evaluate.tasks import PLAIN, EvaluationJob, PromptGroup
from groundsteer.prompt import Prompt, PromptKind, derive_seed
from groundsteer.text.yes_no import strip_reasoning

# The number of unsteered completions that are requested again to check whether the endpoint is deterministic.
DETERMINISM_CHECK_COUNT = 12

# Sends one request and stores its result.
type PendingRequest = Callable[[], Awaitable[None]]


async def send_requests_by_image(requests_by_image: dict[Path, list[PendingRequest]], title: str) -> None:
    """Send each image's requests concurrently, with a progress bar titled `title`."""

    async def send_image_requests(requests: list[PendingRequest]) -> None:
        await run_concurrently(requests, lambda send_request: send_request())
        progress.update()

    with tqdm(
        total=len(requests_by_image), unit="image", desc=title, disable=not requests_by_image
    ) as progress:
        await run_concurrently(requests_by_image.values(), send_image_requests, MAX_CONCURRENT_IMAGES)


class EvaluationRunner:
    """Sends the requests of `job` to `endpoint`, which must already be entered."""

    def __init__(self, endpoint: Endpoint, job: EvaluationJob) -> None:
        self.endpoint, self.job = endpoint, job
        self.completions = {setting: CompletionSet() for setting in job.settings}
        # The second unsteered run. None if the endpoint is deterministic, or no setting needs it.
        self.control: CompletionSet | None = None
        self._supports_tools = True
        self._requester = ChatRequester(endpoint, job)

    def _build_steering_fields(self, setting: str, include_report: bool) -> dict[str, object]:
        """With `include_report`, also request the trace and, if the profile supports them, claims."""
        value = self.job.settings[setting]
        if value is False:
            return self.endpoint.unsteered_fields
        steering = {} if value is True else value
        if include_report:
            profiles = self.endpoint.profiles or [{}]
            profile = next(
                (entry for entry in profiles if entry.get("id") == steering.get("profile")), profiles[0]
            )
            steering = {"trace": True, **({"claims": True} if profile.get("claims") else {}), **steering}
        return {"steering": steering}

    async def _request_completion(
        self,
        setting: str,
        image_path: Path,
        prompt: Prompt,
        extra_fields: Mapping[str, object],
        include_report: bool = False,
    ) -> ChatResponseJson:
        fields = {**extra_fields, **self._build_steering_fields(setting, include_report)}
        response = await self._requester.request_completion(image_path, prompt, fields)
        is_steering_ignored = self.endpoint.profiles is None and "steering" not in response["choices"][0]
        if is_steering_ignored and self.job.settings[setting] is not False:
            raise EndpointError(
                f"{self.endpoint.url} ignored the `steering` field of setting {setting}: "
                "it is not a groundsteer server"
            )
        return response

    async def _request_case(
        self, setting: str, case: PromptCase, include_report: bool, seed_offset: int = 0
    ) -> ChatResponseJson:
        async def send_request(tool_parser: bool) -> ChatResponseJson:
            fields: dict[str, object] = {"logprobs": True} if include_report else {}
            fields["seed"] = derive_seed(case.path, case.prompt.text) + seed_offset
            fields.update(case.prompt.build_request_fields(tool_parser=tool_parser))
            return await self._request_completion(setting, case.path, case.prompt, fields, include_report)

        if case.prompt.tool and self._supports_tools:
            try:
                return await send_request(tool_parser=True)
            except EndpointError as error:
                if not error.is_invalid_request:
                    raise
                self._supports_tools = False
        return await send_request(tool_parser=False)

    async def _collect_completion(self, setting: str, group: PromptGroup, case: PromptCase) -> None:
        # Risks, claims and token boundaries are scored only against labels.
        has_labels = group is PromptGroup.CAPTIONS and case.path in self.job.labelled_images
        response = await self._request_case(setting, case, include_report=has_labels)
        completion = Completion.from_response(response)
        if group is PromptGroup.CAPTIONS and self.job.log_loss and (usage := response.get("usage")):
            completion.log_loss = await self._measure_log_loss(case, completion.text, usage["prompt_tokens"])
        self.completions[setting].by_case[case] = completion

    async def _measure_log_loss(self, case: PromptCase, text: str, prompt_token_count: int) -> float | None:
        """Return the unsteered model's loss on `text` in nats per token. Needs vLLM's `prompt_logprobs`."""
        fields = {
            "max_tokens": 1,
            "prompt_logprobs": 0,
            **self.endpoint.unsteered_fields,
            **self._requester.template_fields,
        }
        try:
            response = await self.endpoint.complete_chat(
                case.path, case.prompt, fields, assistant_prefix=text.strip() or "."
            )
        except EndpointError as error:
            if error.is_invalid_request:
                return None
            raise
        losses = [
            -next(iter(entry.values()))["logprob"]
            for entry in (response.get("prompt_logprobs") or [])[prompt_token_count:]
        ]
        return sum(losses) / len(losses) if losses else None

    async def _collect_answer(self, setting: str, questions: list[Question]) -> None:
        """Send one request for `questions`, which all have the same image and prompt."""
        first = questions[0]
        fields = {"logprobs": True, "top_logprobs": 10} if setting == PLAIN else {}
        prompt = first.build_prompt(8 if first.answer in ("yes", "no") else 20, PromptKind.SHORT_QUESTION)
        choice = (await self._request_completion(setting, first.path, prompt, fields))["choices"][0]
        text = strip_reasoning(choice["message"].get("content") or "")
        yes_log_odds = None if has_reasoning(choice) else compute_yes_log_odds(choice)
        for question in questions:
            self.completions[setting].by_question[question] = Answer(question, text, yes_log_odds)

    def _group_requests_by_image(self) -> dict[Path, list[PendingRequest]]:
        # POPE's three splits share their questions about present objects, so deduplicate them.
        questions_by_input: dict[tuple[Path, Prompt], list[Question]] = defaultdict(list)
        for question in self.job.questions:
            questions_by_input[question.path, question.build_prompt(1)].append(question)
        requests: dict[Path, list[PendingRequest]] = defaultdict(list)
        for setting in self.job.settings:
            for group, cases in self.job.cases.items():
                for case in cases:
                    requests[case.path].append(partial(self._collect_completion, setting, group, case))
            for (image_path, _), questions in questions_by_input.items():
                requests[image_path].append(partial(self._collect_answer, setting, questions))
        return requests

    async def _repeat_unsteered(self, cases: list[PromptCase], title: str) -> CompletionSet:
        """Request `cases` again with another seed, which also bypasses the first run's cached responses."""
        repeated = CompletionSet()

        async def collect_completion(case: PromptCase) -> None:
            response = await self._request_case(PLAIN, case, include_report=False, seed_offset=1)
            repeated.by_case[case] = Completion.from_response(response)

        requests: dict[Path, list[PendingRequest]] = defaultdict(list)
        for case in cases:
            requests[case.path].append(partial(collect_completion, case))
        await send_requests_by_image(requests, title)
        return repeated

    async def _is_deterministic(self) -> bool:
        """Repeat the longest completions, which are the most likely to diverge, in a different batch."""
        unsteered = self.completions[PLAIN].by_case
        cases = sorted(self.job.all_cases, key=lambda case: -len(unsteered[case].text))
        repeated = await self._repeat_unsteered(cases[:DETERMINISM_CHECK_COUNT], "Checking determinism")
        return all(completion.text == unsteered[case].text for case, completion in repeated.by_case.items())

    async def run(self) -> dict[str, CompletionSet]:
        """Send all requests, and return the completions keyed by setting name."""
        await send_requests_by_image(self._group_requests_by_image(), "Evaluating")
        answers = self.completions[PLAIN].by_question.values()
        if answers and not any(answer.text for answer in answers):
            raise EndpointError(
                f"All {len(answers)} answers of {self.endpoint.model} were empty. For a reasoning model, "
                "disable reasoning with --chat-template-kwargs."
            )
        if self.job.allows_control and self.job.steered and not await self._is_deterministic():
            self.control = await self._repeat_unsteered(self.job.all_cases, "Plain control")
        return self.completions
