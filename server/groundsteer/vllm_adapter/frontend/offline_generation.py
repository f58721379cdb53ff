"""Generates for `LLM`: vLLM's offline prompts and outputs, with the server's steering and reports."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from PIL.Image import Image
from starlette.datastructures import State
from vllm import CompletionOutput, RequestOutput, SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.inputs import EngineInput
from vllm.lora.request import LoRARequest
from vllm.renderers import ChatParams
from vllm.renderers.chat_utils import ChatTemplateContentFormatOption
from vllm.renderers.inputs.preprocess import parse_model_prompt
from vllm.sampling_params import RequestOutputKind

from groundsteer.api.resolver import ResolvedSteering
from groundsteer.api.steering_report import SteeringReport, is_answer_replaced
from groundsteer.verification.answer import Answer
from groundsteer.vllm_adapter.frontend.report_builder import ReportBuilder
from groundsteer.vllm_adapter.frontend.request_context import RequestContext, activate_context


@dataclass
class SteeredCompletionOutput(CompletionOutput):
    # The server's report for this choice, or None if it is unsteered.
    steering: SteeringReport | None = None


class ChatTemplateOptions(ChatCompletionRequest):
    """A request without messages, and with the content format, which the chat route does not accept."""

    chat_template_content_format: ChatTemplateContentFormatOption = "auto"

    def build_chat_params(self) -> ChatParams:
        params = super().build_chat_params()
        return replace(params, chat_template_content_format=self.chat_template_content_format)


class RenderedPrompt(NamedTuple):
    engine_input: EngineInput
    # The arguments of `engine.generate` that describe the prompt's reasoning state.
    reasoning_arguments: Mapping[str, Any]


@dataclass
class OfflineRequest:
    request_id: str
    params: SamplingParams
    steering: ResolvedSteering
    lora_request: LoRARequest | None
    priority: int


async def render_conversation(
    state: State,
    messages: list[Any],
    request: ChatTemplateOptions,
    tools: list[dict[str, Any]] | None,
    tokenization_kwargs: Mapping[str, Any],
) -> RenderedPrompt:
    """Render `messages` as the chat route does."""
    handler = state.openai_serving_chat
    tok_params = request.build_tok_params(handler.model_config).with_kwargs(**tokenization_kwargs)
    _, (engine_input,) = await handler.online_renderer.preprocess_chat(
        request, messages, tools, tok_params=tok_params
    )
    template_kwargs = handler._effective_chat_template_kwargs(request)
    parser = handler.parser_cls and handler._make_parser(request, handler.renderer.tokenizer, template_kwargs)
    token_ids = engine_input.get("prompt_token_ids")
    return RenderedPrompt(
        engine_input, handler._engine_reasoning_kwargs(request, parser, template_kwargs, token_ids)
    )


async def render_prompt(
    state: State,
    prompt: Any,
    tokenization_kwargs: Mapping[str, Any],
    mm_processor_kwargs: dict[str, Any] | None,
) -> RenderedPrompt:
    """Render a prompt of `vllm.LLM.generate`, to which no chat template is applied."""
    engine = state.engine_client
    (engine_input,) = await engine.renderer.render_cmpl_async(
        [parse_model_prompt(engine.model_config, prompt)],
        engine.renderer.default_cmpl_tok_params.with_kwargs(**tokenization_kwargs),
        prompt_extras=None if mm_processor_kwargs is None else {"mm_processor_kwargs": mm_processor_kwargs},
    )
    return RenderedPrompt(engine_input, {})


def _find_default_adapter(state: State, engine_input: Mapping[str, Any]) -> LoRARequest | None:
    """Return the adapter of `default_mm_loras` for the prompt's modality, if exactly one applies."""
    placeholders = engine_input.get("mm_placeholders", {})
    adapters = [
        adapter
        for name, adapter in state.openai_serving_models.lora_requests.items()
        if placeholders.get(name)
    ]
    return adapters[0] if len(adapters) == 1 else None


async def _add_report(
    completion: CompletionOutput, builder: ReportBuilder, params: SamplingParams
) -> SteeredCompletionOutput:
    answer = Answer(completion.text)
    report, edited = await builder.finish_choice(completion.index, completion.text, answer)
    output = SteeredCompletionOutput(**vars(completion), steering=report or None)
    if edited != answer:
        # As in a response, the fields that describe the generated tokens would reveal what was removed.
        output.text, output.token_ids = edited.content, []
        if is_answer_replaced(report):
            output.finish_reason, output.stop_reason = "stop", None
    # Scoring may have enabled logprobs that the caller did not request.
    if edited != answer or params.num_logprobs is None:
        output.logprobs = output.cumulative_logprob = None
    return output


async def generate_output(
    state: State,
    request: OfflineRequest,
    render: Callable[[], Awaitable[RenderedPrompt]],
    images: Sequence[Image],
) -> RequestOutput:
    """Return the finished output for the prompt of `render`, with a report on each completion.

    `images` are those that the prompt has as objects. The media connector observes the ones with a URL.
    """
    params = request.params.clone()
    params.output_kind = RequestOutputKind.FINAL_ONLY
    with activate_context(context := RequestContext(request.steering)):
        for image in images:
            await context.check_image(image)
        engine_input, reasoning_arguments = await render()
        stream = state.engine_client.generate(
            engine_input,
            params,
            request.request_id,
            lora_request=request.lora_request or _find_default_adapter(state, engine_input),
            priority=request.priority,
            **reasoning_arguments,
        )
        async with aclosing(stream):
            (output,) = [output async for output in stream]
        builder = ReportBuilder(params.n)
        output.outputs = [await _add_report(completion, builder, params) for completion in output.outputs]
    return output
