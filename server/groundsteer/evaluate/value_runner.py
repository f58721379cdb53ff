"""Collects the scored replies of the value tasks, without and with verification queries."""

from collections import defaultdict
from functools import partial
from pathlib import Path

from groundsteer.evaluate.chat_requests import ChatRequester
from groundsteer.evaluate.client import Endpoint, EndpointError
from groundsteer.evaluate.response_types import ChatResponseJson
from groundsteer.evaluate.runner import PendingRequest, send_requests_by_image
from groundsteer.evaluate.scored_values import ScoredReply, parse_scored_reply
from groundsteer.evaluate.tasks import EvaluationJob
from groundsteer.evaluate.value_tasks import ValueCase, ValueTask

# The names of the settings without and with verification queries.
DEFAULT_SETTING, VERIFY_SETTING = "default", "verify"
# Naming a method disables the profile's default methods, and this one removes nothing.
_UNSTEERED = {"abstain": {"threshold": 1}}

# Keyed by task, then setting. The replies are in the order of the task's cases.
type ScoredReplies = dict[ValueTask, dict[str, list[ScoredReply]]]


class ValueRunner:
    """Sends the requests of `job.value_cases` to `endpoint`, which must already be entered."""

    def __init__(self, endpoint: Endpoint, job: EvaluationJob) -> None:
        self._url, self._job, self._requester = endpoint.url, job, ChatRequester(endpoint, job)
        self._replies: dict[tuple[ValueTask, ValueCase, str], ScoredReply] = {}
        # The tasks for which `verify` changes how the server computes its scores.
        self._tasks_with_optional_queries: set[ValueTask] = set()

    async def _request_case(self, task: ValueTask, case: ValueCase, verify: bool) -> ChatResponseJson:
        steering = {"fields" if task.is_json else "claims": True, **_UNSTEERED}
        needs_answer = task is not ValueTask.PREMISES
        fields = {
            "steering": steering | {"verify": True} if verify else steering,
            "logprobs": needs_answer,
            **case.prompt.build_request_fields(),
        }
        return await self._requester.request_completion(case.path, case.prompt, fields, needs_answer)

    async def _collect_replies(self, task: ValueTask, case: ValueCase) -> None:
        response = verified_response = await self._request_case(task, case, verify=False)
        if (report := response["choices"][0].get("steering")) is None:
            raise EndpointError(
                f"{self._url} returned no `steering` report: the task `{task}` needs a groundsteer server"
            )
        # Queries always run for premises, and for a server whose scores are not calibrated.
        if report.get("calibrated") and task is not ValueTask.PREMISES:
            self._tasks_with_optional_queries.add(task)
            verified_response = await self._request_case(task, case, verify=True)
        for setting, setting_response in ((DEFAULT_SETTING, response), (VERIFY_SETTING, verified_response)):
            self._replies[task, case, setting] = parse_scored_reply(
                task, case, setting_response, self._job.lexicon
            )

    async def run(self) -> ScoredReplies:
        """Send all requests. A task for which queries always run has only VERIFY_SETTING."""
        requests_by_image: dict[Path, list[PendingRequest]] = defaultdict(list)
        for task, cases in self._job.value_cases.items():
            for case in cases:
                requests_by_image[case.path].append(partial(self._collect_replies, task, case))
        await send_requests_by_image(requests_by_image, "Scoring values")
        return {
            task: {
                setting: [self._replies[task, case, setting] for case in cases]
                for setting in (DEFAULT_SETTING, VERIFY_SETTING)
                if setting == VERIFY_SETTING or task in self._tasks_with_optional_queries
            }
            for task, cases in self._job.value_cases.items()
        }
