"""Renders assistant messages as the OpenAI and Anthropic APIs define them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from vllm.renderers import ChatParams
from vllm.renderers.chat_utils import ChatCompletionMessageParam, ConversationMessage
from vllm.renderers.hf import HfRenderer
from vllm.renderers.inputs import DictPrompt

if TYPE_CHECKING:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest


class EmptyContentMixin(HfRenderer):
    """Gives a message without content, such as a tool call, an empty text part.

    vLLM passes the chat template an empty list, and templates such as SmolVLM's index the first part.
    """

    async def render_messages_async(
        self, messages: list[ChatCompletionMessageParam], params: ChatParams
    ) -> tuple[list[ConversationMessage], DictPrompt]:
        filled = [message if message.get("content") else {**message, "content": ""} for message in messages]
        return await super().render_messages_async(cast(list[ChatCompletionMessageParam], filled), params)


def _add_prefill[**P](
    convert_request: "Callable[P, ChatCompletionRequest]",
) -> "Callable[P, ChatCompletionRequest]":
    def convert_with_prefill(*args: P.args, **kwargs: P.kwargs) -> "ChatCompletionRequest":
        request = convert_request(*args, **kwargs)
        last_message = request.messages[-1] if request.messages else None
        if last_message and last_message.get("role") == "assistant" and not last_message.get("tool_calls"):
            if last_message.get("content"):
                request.continue_final_message, request.add_generation_prompt = True, False
            elif len(request.messages) > 1:
                # Continuing an empty message is the same as starting one.
                request.messages.pop()
        return request

    return convert_with_prefill


def patch_anthropic_prefill() -> None:
    """Continue a final assistant message on /v1/messages, where vLLM would start a new one."""
    # Imported here because the engine's processes load this module too, and need no HTTP handlers.
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages

    convert_request = _add_prefill(AnthropicServingMessages.to_chat_completion_request)
    AnthropicServingMessages.to_chat_completion_request = staticmethod(convert_request)  # type: ignore[method-assign]
