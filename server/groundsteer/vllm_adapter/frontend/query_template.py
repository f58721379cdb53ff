"""Builds verification prompts from a request's processed images, without fetching or decoding them again."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Self, cast

from PIL import Image
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.inputs import MultiModalInput
from vllm.multimodal.inputs import PlaceholderRange
from vllm.renderers.online_renderer import OnlineRenderer

from groundsteer.steering.reasoning import REASONING_OFF, ReasoningDelimiters
from groundsteer.vllm_adapter.tokenizer import close_reasoning


def get_image_ranges(prompt: MultiModalInput) -> Sequence[PlaceholderRange]:
    return prompt["mm_placeholders"]["image"]


def _find_common_prefix(first: list[int], second: list[int]) -> list[int]:
    return [token_id for token_id, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second))]


async def _render_text_segments(renderer: OnlineRenderer, num_images: int, text: str) -> list[list[int]]:
    """Render a user message with images, and return the token ids before, between and after them."""
    Image.new("RGB", (64, 64)).save(buffer := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}} for _ in range(num_images)]
    request = ChatCompletionRequest.model_validate(
        {
            "messages": [{"role": "user", "content": [*content, {"type": "text", "text": text}]}],
            "max_tokens": 1,
            # vLLM rejects template variables for Mistral's tokenizers.
            "chat_template_kwargs": None if renderer.renderer.is_mistral_tokenizer else REASONING_OFF,
        }
    )
    rendered = await renderer.render_chat(request, skip_mm_cache=True)
    if isinstance(rendered, ErrorResponse):
        raise ValueError(rendered.error.message)
    prompt = cast(MultiModalInput, rendered[1][0])
    token_ids, ranges = prompt["prompt_token_ids"], get_image_ranges(prompt)
    starts = [0, *(image.offset + image.length for image in ranges)]
    ends = [*(image.offset for image in ranges), len(token_ids)]
    return [token_ids[start:end] for start, end in zip(starts, ends)]


@dataclass(frozen=True)
class QueryTemplate:
    """The chat template's token ids around the images and the text of a single user message.

    A query has no system prompt or history, which could change the format of its answer. It shares the
    request's cached prefix if that starts with the image, and else the prefix of the other queries.
    """

    before_images: list[int]
    between_images: list[int]
    before_text: list[int]
    after_text: list[int]

    @classmethod
    async def render(cls, renderer: OnlineRenderer, delimiters: ReasoningDelimiters, max_images: int) -> Self:
        """Find the parts by rendering two messages whose texts differ."""
        before_images, tail = await _render_text_segments(renderer, 1, "Is")
        _, *separators, other_tail = await _render_text_segments(renderer, min(2, max_images), "Does")
        before_text = _find_common_prefix(tail, other_tail)
        after_text = _find_common_prefix(tail[::-1], other_tail[::-1])[::-1]
        tokenizer = renderer.renderer.get_tokenizer()
        if delimiters.is_open(after_text):
            after_text = close_reasoning(after_text, delimiters, tokenizer)
        return cls(before_images, separators[0] if separators else [], before_text, after_text)

    def build_prompt(self, source: MultiModalInput, text_token_ids: list[int]) -> MultiModalInput:
        """Return a prompt with the images of `source`, followed by `text_token_ids`."""
        token_ids, ranges = list(self.before_images), list[PlaceholderRange]()
        for image in get_image_ranges(source):
            token_ids += self.between_images if ranges else []
            ranges.append(replace(image, offset=len(token_ids)))
            token_ids += source["prompt_token_ids"][image.offset : image.offset + image.length]
        prompt = source.copy()
        prompt.pop("prompt", None)
        prompt["prompt_token_ids"] = token_ids + self.before_text + text_token_ids + self.after_text
        prompt["mm_placeholders"] = {"image": ranges}
        return prompt
