"""The fields of endpoint responses that evaluation reads.

Endpoints differ in which fields they send, so these types are not validated at run time.
"""

from typing import NotRequired, TypedDict

from pydantic import JsonValue


class TopLogprobJson(TypedDict):
    token: str
    logprob: float


class TokenLogprobsJson(TypedDict):
    token: str
    logprob: float
    top_logprobs: NotRequired[list[TopLogprobJson] | None]


class LogprobsJson(TypedDict, total=False):
    content: list[TokenLogprobsJson] | None


class FunctionCallJson(TypedDict):
    arguments: str


class ToolCallJson(TypedDict):
    function: FunctionCallJson


class MessageJson(TypedDict, total=False):
    content: str | None
    reasoning: str | None
    reasoning_content: str | None
    tool_calls: list[ToolCallJson] | None


class TraceEntryJson(TypedDict):
    """One generated token. An entry also has a key for each method, whose object may have a `risk`."""

    token: str
    previous_risk: NotRequired[float | None]


class ClaimJson(TypedDict):
    text: str
    start: int
    end: int
    p_absent: float | None


class FieldJson(TypedDict):
    pointer: str
    p_error: float | None


class PremiseJson(TypedDict):
    text: str
    p_absent: float | None


class MethodReportJson(TypedDict, total=False):
    retractions: int


class SteeringReportJson(TypedDict, total=False):
    trace: list[TraceEntryJson] | None
    claims: list[ClaimJson] | None
    fields: list[FieldJson] | None
    premises: list[PremiseJson] | None
    calibrated: bool
    methods: dict[str, MethodReportJson]


class ChoiceJson(TypedDict):
    message: MessageJson
    finish_reason: NotRequired[str | None]
    logprobs: NotRequired[LogprobsJson | None]
    steering: NotRequired[SteeringReportJson | None]


class UsageJson(TypedDict, total=False):
    prompt_tokens: int
    completion_tokens: int


class ChatResponseJson(TypedDict):
    choices: list[ChoiceJson]
    usage: NotRequired[UsageJson | None]
    system_fingerprint: NotRequired[str | None]
    # vLLM's extension: for each prompt token, a mapping from token ID to its logprob.
    prompt_logprobs: NotRequired[list[dict[str, TopLogprobJson]] | None]


# An element of the `data` list of /models or /steering/profiles.
type ListingEntry = dict[str, JsonValue]
