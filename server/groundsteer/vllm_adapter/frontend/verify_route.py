"""`POST /v1/steering/verify`: scores an existing assistant turn in one prefill, with no generation."""

import json
from dataclasses import replace
from typing import Any, Literal, cast

import numpy as np
from fastapi import APIRouter, Depends, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, JsonValue
from starlette.datastructures import State
from vllm import SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.utils.api_utils import validate_json_request, with_cancellation
from vllm.exceptions import VLLMValidationError
from vllm.inputs import MultiModalInput

from calibration_artifacts.settings import Steering
from groundsteer.api import metrics
from groundsteer.api.resolver import VERIFY_ROUTE
from groundsteer.api.steering_report import ChoiceReporter, ReportedPrompt, SteeringReport
from groundsteer.steering.claims import ABSENT_COLUMN, CLAIM_COLUMN
from groundsteer.steering.outputs import SteeredChoice, SteeredRequest
from groundsteer.steering.plan import SteeringPlan
from groundsteer.steering.reasoning import REASONING_OFF
from groundsteer.text.json_spans import parse_json_documents
from groundsteer.text.yes_no import strip_reasoning
from groundsteer.verification.answer import Answer, ToolCall, read_message_text
from groundsteer.verification.signals import TokenTable
from groundsteer.vllm_adapter.frontend import request_context
from groundsteer.vllm_adapter.frontend.query_client import QueryClient, QuerySession
from groundsteer.vllm_adapter.frontend.query_template import get_image_ranges
from groundsteer.vllm_adapter.tokenizer import TokenTextDecoder

router = APIRouter()


class VerifyRequest(BaseModel):
    """Other fields of a chat completion request are accepted and ignored."""

    model_config = ConfigDict(extra="ignore")

    model: str | None = None
    messages: list[dict[str, JsonValue]] = Field(
        min_length=2, description="A chat with an image, whose last message is the assistant turn to score."
    )
    steering: Steering | bool | None = Field(
        default=None, description="By default, `fields` if the turn has JSON or a tool call, else `claims`."
    )
    cache_salt: str | None = None
    mm_processor_kwargs: dict[str, JsonValue] | None = None


class VerifyResponse(SteeringReport):
    object: Literal["steering.verification"]
    model: str
    usage: dict[str, int]


def _read_answer(message: dict[str, Any]) -> Answer:
    if message.get("role") != "assistant":
        raise VLLMValidationError(
            "The last message must be the assistant turn to score.", parameter="messages"
        )
    try:
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        tool_calls = tuple(
            ToolCall(
                function["name"],
                arguments
                if isinstance(arguments := function["arguments"], str)
                else json.dumps(arguments, ensure_ascii=False),
            )
            for function in functions
        )
    except (KeyError, TypeError):
        error_message = (
            "Each of the last message's `tool_calls` needs `function.name` and `function.arguments`."
        )
        raise VLLMValidationError(error_message, parameter="messages") from None
    return Answer(read_message_text(message.get("content")), tool_calls)


def _select_reports(plan: SteeringPlan, body: VerifyRequest, answer: Answer) -> SteeringPlan:
    """The resolver enables both reports if the request names neither. Keep the one that suits `answer`."""
    if isinstance(body.steering, Steering) and (body.steering.claims or body.steering.fields):
        return plan
    assert plan.scoring
    has_json = bool(answer.tool_calls or parse_json_documents(answer.content))
    return replace(plan, claims=not has_json, scoring=replace(plan.scoring, reports_fields=has_json))


def _find_answer_tokens(prompt: MultiModalInput, text: str, queries: QueryClient) -> tuple[int, list[str]]:
    """Return the index in `prompt` of the first token of `text`, and the texts of its tokens."""
    token_ids, last_image = prompt["prompt_token_ids"], get_image_ranges(prompt)[-1]
    offset = last_image.offset + last_image.length
    tokenizer = queries.renderer.renderer.get_tokenizer()
    params = SamplingParams(skip_special_tokens=False, spaces_between_special_tokens=False)
    token_texts = TokenTextDecoder(tokenizer, token_ids[:offset], params)(token_ids[offset:])
    table = TokenTable(token_texts, (), ())
    if (start := table.text.rfind(text)) < 0:
        error_message = (
            "The model's chat template or tokenizer alters the last message, so it cannot be scored."
        )
        raise VLLMValidationError(error_message, parameter="messages")
    tokens = table.find_tokens(start, start + len(text))
    return offset + tokens.start, token_texts[tokens]


async def _prefill_answer(
    prompt: MultiModalInput, request: SteeredRequest, text: str, queries: QueryClient, **arguments: Any
) -> SteeredChoice:
    """Return a choice with the logprobs and gate values that generating `text` would have given."""
    start, token_texts = _find_answer_tokens(prompt, text, queries) if text else (0, [])
    choice = SteeredChoice([], lambda: lambda token_ids: token_texts[: len(token_ids)], finish_reason="stop")
    if not token_texts:
        return choice
    client, token_ids = queries.client, prompt["prompt_token_ids"]
    # `prompt_logprob_start` also stops the prefix cache from skipping the positions that are scored.
    params = SamplingParams(
        max_tokens=1,
        temperature=0,
        detokenize=False,
        prompt_logprobs=0,
        prompt_logprob_start=start - 1,
        skip_reading_prefix_cache=False,
    )
    prefill = SteeredRequest(request.plan.build_prefill_plan(len(token_ids) - start))
    output = await client.generate_final_output(prefill, prompt, params, "verify", **arguments)
    rows, end = np.array(prefill.choices[0].gate_value_chunks[0]), start + len(token_texts)
    # As in generation, the claim probes describe the hidden state at the token itself.
    rows[:-1, [CLAIM_COLUMN, ABSENT_COLUMN]] = rows[1:, [CLAIM_COLUMN, ABSENT_COLUMN]]
    choice.tokens, choice.text = token_ids[start:end], "".join(token_texts)
    # The row after the last token is the state at that token, which the field probe reads.
    choice.gate_value_chunks.append(rows[: len(token_texts) + 1])
    if client.has_logprobs and output.prompt_logprobs:
        entries = output.prompt_logprobs[start:end]
        choice.logprobs = [
            entry[token_id].logprob for token_id, entry in zip(choice.tokens, entries) if entry
        ]
    return choice


async def _verify_answer(body: VerifyRequest, state: State) -> VerifyResponse | ErrorResponse:
    context, handler, queries = (
        request_context.current_context.get(),
        state.openai_serving_chat,
        state.query_client,
    )
    assert context and context.steering.with_image
    answer = _read_answer(body.messages[-1])
    # A template may drop tool calls or reasoning, so only the text to be scored is rendered.
    texts = strip_reasoning(answer.content), *(call.arguments.strip() for call in answer.tool_calls)
    text = "\n".join(filter(None, texts))
    chat_request = ChatCompletionRequest.model_validate(
        body.model_dump(exclude={"steering"}, exclude_none=True)
        | {
            "messages": [
                *body.messages[:-1],
                {"role": "assistant", "content": [{"type": "text", "text": text}]},
            ],
            "add_generation_prompt": not text,
            "continue_final_message": handler.renderer.is_mistral_tokenizer and bool(text),
            "max_tokens": 1,
            "chat_template_kwargs": None if handler.renderer.is_mistral_tokenizer else REASONING_OFF,
        }
    )
    if isinstance(rendered := await handler.render_chat_request(chat_request), ErrorResponse):
        return rendered
    prompt = cast(MultiModalInput, rendered[1][0])
    if not prompt.get("mm_placeholders", {}).get("image"):
        raise VLLMValidationError(
            "`messages` has no image to check the last turn against.", parameter="messages"
        )
    plan, profile = _select_reports(context.steering.with_image, body, answer), context.steering.profile
    arguments = {"lora_request": handler._maybe_get_adapters(chat_request, supports_default_mm_loras=True)}
    request = SteeredRequest(plan)
    metrics.REQUESTS.labels("false").inc()
    async with state.profile_manager.pin_profile(profile):
        request.choices[0] = await _prefill_answer(prompt, request, text, queries, **arguments)
    session = QuerySession(queries, prompt, plan, profile, arguments, context.query_semaphore)
    reporter = ChoiceReporter(ReportedPrompt(request, context.build_prompt_context(), session.run_queries), 0)
    report, _ = await reporter.finish(answer.content, answer)
    del report["methods"]
    report["tokens"] = len(request.choices[0].tokens)
    num_tokens = len(prompt["prompt_token_ids"])
    return {
        "object": "steering.verification",
        "model": handler.models.model_name(arguments["lora_request"]),
        **report,
        "usage": {"prompt_tokens": num_tokens, "completion_tokens": 0, "total_tokens": num_tokens},
    }


@router.post(
    VERIFY_ROUTE,
    summary="Score the claims or JSON fields of an existing assistant turn",
    dependencies=[Depends(validate_json_request)],
    responses={200: {"model": VerifyResponse}, 400: {"model": ErrorResponse}},
)
@with_cancellation
async def verify_answer(body: VerifyRequest, raw_request: Request) -> JSONResponse:
    response = await _verify_answer(body, raw_request.app.state)
    if isinstance(response, ErrorResponse):
        return JSONResponse(response.model_dump(), response.error.code)
    return JSONResponse(response)
