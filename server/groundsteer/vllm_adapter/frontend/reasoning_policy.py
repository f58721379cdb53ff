"""Determines, for each request, whether its completion starts inside a reasoning block."""

from collections.abc import Sequence
from dataclasses import replace

from vllm.config import VllmConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.tokenizers import TokenizerLike

from groundsteer.steering.plan import SteeringPlan
from groundsteer.vllm_adapter.tokenizer import create_reasoning_parser, load_delimiters


class ReasoningPolicy:
    def __init__(self, vllm_config: VllmConfig, tokenizer: TokenizerLike | None) -> None:
        self.delimiters = load_delimiters(vllm_config)
        self.parser = None if tokenizer is None else create_reasoning_parser(vllm_config, tokenizer)
        # Some parsers treat all text before the end delimiter as reasoning, even with no start delimiter.
        self.starts_implicitly = bool(
            self.parser
            and self.parser.extract_reasoning("text", ChatCompletionRequest.model_validate({"messages": []}))[
                0
            ]
        )

    def adjust_plan(
        self, plan: SteeringPlan, prompt_token_ids: Sequence[int], reasoning_ended: bool | None
    ) -> SteeringPlan:
        """Return `plan`, adjusted so that it does not steer reasoning tokens.

        `reasoning_ended` is the parser's result for the prompt, which only the chat route computes.
        """
        if self.delimiters.end_token_ids:
            is_implicit = self.starts_implicitly and reasoning_ended is False
            return replace(plan, starts_in_reasoning=is_implicit or self.delimiters.is_open(prompt_token_ids))
        return plan.skip_for_reasoning() if self.parser and not reasoning_ended else plan
