"""Tokenizes no more text than fits the model's context: a tokenizer needs 130 MB for each megabyte."""

from collections.abc import Awaitable, Callable

from vllm.exceptions import VLLMValidationError
from vllm.inputs import TextPrompt, TokensPrompt
from vllm.renderers import BaseRenderer, TokenizeParams
from vllm.renderers.chat_utils import PROMPT_EMBEDS_PLACEHOLDER_TOKEN
from vllm.renderers.hf import HfRenderer
from vllm.tokenizers import TokenizerLike
from vllm.utils.async_utils import make_async

# In characters.
CHUNK_SIZE = 32768
# An upper bound on the tokens that splitting a word at a chunk boundary can add.
MAX_BOUNDARY_TOKENS = 16

type TemplateFunction = Callable[..., Awaitable[str | list[int]]]


def trim_text(tokenizer: TokenizerLike, text: str, max_tokens: int, keep_suffix: bool) -> str:
    """Return a prefix or suffix of `text` that has more than `max_tokens` tokens, or else all of `text`."""
    # Counting is a second tokenization pass, so it is skipped for text of typical length.
    if len(text) <= 4 * max_tokens + CHUNK_SIZE:
        return text
    num_tokens = 0
    for length in range(CHUNK_SIZE, len(text) - CHUNK_SIZE, CHUNK_SIZE):
        start = len(text) - length if keep_suffix else length - CHUNK_SIZE
        chunk = text[start : start + CHUNK_SIZE]
        num_tokens += len(tokenizer.encode(chunk, add_special_tokens=False)) - MAX_BOUNDARY_TOKENS
        if num_tokens > max_tokens:
            # One extra chunk keeps the boundary far from every token that survives truncation.
            return text[-length - CHUNK_SIZE :] if keep_suffix else text[: length + CHUNK_SIZE]
    return text


class TokenizationLimitMixin(BaseRenderer):
    """Trims over-long text before it is tokenized."""

    def _tokenize_prompt(self, prompt: TextPrompt, params: TokenizeParams) -> TokensPrompt:
        if params.max_input_tokens is None:
            return super()._tokenize_prompt(prompt, params)
        tokenizer, text = self.get_tokenizer(), prompt["prompt"]
        keep_suffix = (params.truncation_side or tokenizer.truncation_side) == "left"
        # vLLM then truncates or rejects the trimmed text, as it would the full text.
        trimmed = trim_text(tokenizer, text, params.max_input_tokens, keep_suffix)
        tokenized = super()._tokenize_prompt(prompt | {"prompt": trimmed}, params)
        return self._apply_prompt_char_offset(tokenized, len(text) - len(trimmed) if keep_suffix else 0)

    # A property, because vLLM's renderers assign this attribute in `__init__`, which would shadow a method.
    @property
    def _apply_chat_template_async(self) -> TemplateFunction:
        return self._apply_template_within_limit

    @_apply_chat_template_async.setter
    def _apply_chat_template_async(self, function: TemplateFunction) -> None:
        self._apply_base_template = function

    async def _apply_template_within_limit(self, *args: object, **kwargs: object) -> str | list[int]:
        """Render to text first: with prompt embeddings enabled, vLLM tokenizes before its length checks."""
        if not isinstance(self, HfRenderer):
            # Other renderers emit control tokens directly, which would not survive a round trip through text.
            return await self._apply_base_template(*args, **kwargs)
        tokenize = kwargs.pop("tokenize", True)
        text = await self._apply_base_template(*args, tokenize=False, **kwargs)
        if not tokenize or not isinstance(text, str) or PROMPT_EMBEDS_PLACEHOLDER_TOKEN not in text:
            return text
        limit = self.model_config.max_model_len
        if await make_async(trim_text, self._executor)(self.get_tokenizer(), text, limit, False) != text:
            message = f"The text is over the model's {limit:,} tokens. Shorten it to send it with embeddings."
            raise VLLMValidationError(message, parameter="messages")
        return await self._apply_base_template(*args, tokenize=True, **kwargs)
