"""Checks sampling parameters that vLLM would check too late, or on the event loop."""

import asyncio

from vllm import RequestOutput, SamplingParams
from vllm.config import ModelConfig, StructuredOutputsConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RequestOutputKind
from vllm.tokenizers import TokenizerLike
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.worker.gpu.sample import logit_bias

# A response is built on the event loop, and a small request can ask for any number of these.
MAX_PROMPT_LOGPROBS = 262_144
# Logprobs and trace entries in a response that is not streamed: 2,048 tokens with 20 alternatives each.
MAX_UNSTREAMED_ENTRIES = 43_008
# The attribute that `check_grammar` sets on a `StructuredOutputsParams` that it has validated.
_VALIDATED_FLAG = "_checked"
_validate_grammar = SamplingParams._validate_structured_outputs


def check_token_list_sizes(params: SamplingParams, processor: InputProcessor) -> None:
    """Reject token lists that would overflow the sampler's fixed-size buffers and crash the engine."""
    stop_token_ids: set[int] = set()
    if params.min_tokens:
        params_with_eos = params.clone()
        params_with_eos.update_from_generation_config(
            processor.generation_config_fields, processor.renderer.get_eos_token_id()
        )
        stop_token_ids = params_with_eos.all_stop_token_ids
    for field, num_tokens, limit in (
        ("logit_bias", len(params.logit_bias or ()), logit_bias.MAX_NUM_LOGIT_BIAS_TOKENS),
        ("allowed_token_ids", len(params.allowed_token_ids or ()), logit_bias.MAX_NUM_ALLOWED_TOKEN_IDS),
        ("stop_token_ids", len(stop_token_ids), logit_bias.MAX_NUM_STOP_TOKEN_IDS),
    ):
        if num_tokens > limit:
            message = f"`{field}` has {num_tokens:,} tokens; at most {limit:,} are allowed."
            raise VLLMValidationError(message, parameter=field)


def count_prompt_logprobs(params: SamplingParams, num_prompt_tokens: int, previous_count: int) -> int:
    """Add one prompt's logprobs to the request's `previous_count`, and enforce `MAX_PROMPT_LOGPROBS`."""
    if params.prompt_logprobs is None:
        return previous_count
    count = previous_count + num_prompt_tokens * (params.prompt_logprobs + 1) * params.n
    if count > MAX_PROMPT_LOGPROBS:
        message = f"The response would have over {MAX_PROMPT_LOGPROBS:,} prompt logprobs. Request fewer."
        raise VLLMValidationError(message, parameter="prompt_logprobs")
    return count


def count_unstreamed_entries(
    params: SamplingParams, output: RequestOutput, has_trace: bool, previous_count: int
) -> int:
    """Add a finished output's logprobs and trace entries to `previous_count`, and enforce their limit.

    This counts the generated tokens, because clients set `max_tokens` far higher than they need.
    """
    if params.output_kind is RequestOutputKind.DELTA:
        return previous_count
    entries_per_token = has_trace + (0 if params.logprobs is None else params.logprobs + 1)
    count = previous_count + entries_per_token * sum(len(choice.token_ids) for choice in output.outputs)
    if count > MAX_UNSTREAMED_ENTRIES:
        message = f"The response has over {MAX_UNSTREAMED_ENTRIES:,} logprobs and trace entries. Stream it."
        raise VLLMValidationError(message, parameter="stream")
    return count


async def check_grammar(params: SamplingParams, processor: InputProcessor) -> None:
    """Validate `params.structured_outputs` on a thread, because a short schema can take seconds to parse."""
    if (grammar := params.structured_outputs) and not getattr(grammar, _VALIDATED_FLAG, False):
        configs = processor.model_config, processor.structured_outputs_config
        await asyncio.to_thread(_validate_grammar, params, *configs, processor.tokenizer)
        setattr(grammar, _VALIDATED_FLAG, True)


def _validate_grammar_once(
    self: SamplingParams,
    model_config: ModelConfig,
    structured_outputs_config: StructuredOutputsConfig | None,
    tokenizer: TokenizerLike | None,
) -> None:
    if not getattr(self.structured_outputs, _VALIDATED_FLAG, False):
        _validate_grammar(self, model_config, structured_outputs_config, tokenizer)


def patch_grammar_validation() -> None:
    """Skip vLLM's validation, which runs on the event loop, after `check_grammar` has done it."""
    SamplingParams._validate_structured_outputs = _validate_grammar_once  # type: ignore[method-assign]
