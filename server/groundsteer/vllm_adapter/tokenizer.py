"""Token texts, the vocabulary and the reasoning delimiters, from vLLM's tokenizer."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, cast

from vllm import SamplingParams
from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer, IncrementalDetokenizer

from groundsteer.steering.reasoning import ReasoningDelimiters
from groundsteer.steering.vocabulary import Vocabulary, decode_vocabulary

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.reasoning import ReasoningParser
    from vllm.tokenizers import TokenizerLike
    from vllm.v1.engine import EngineCoreRequest


class TokenTextDecoder:
    """Runs vLLM's detokenizer, so that the token texts concatenate to the completion on every tokenizer.

    A character that spans several tokens belongs to the last of them. A skipped token's text is empty.
    """

    def __init__(
        self, tokenizer: "TokenizerLike | None", prompt_token_ids: list[int] | None, params: SamplingParams
    ) -> None:
        # Omit the stop strings, which would truncate the text.
        text_params = SimpleNamespace(
            stop=None,
            min_tokens=0,
            include_stop_str_in_output=False,
            skip_special_tokens=params.skip_special_tokens,
            spaces_between_special_tokens=params.spaces_between_special_tokens,
        )
        request = SimpleNamespace(
            request_id="token texts",
            sampling_params=text_params,
            prompt_token_ids=prompt_token_ids or [],
            prompt_embeds=None,
        )
        detokenizer = IncrementalDetokenizer.from_new_request(tokenizer, cast("EngineCoreRequest", request))
        assert isinstance(detokenizer, BaseIncrementalDetokenizer)
        self._detokenizer = detokenizer

    def __call__(self, token_ids: list[int]) -> list[str]:
        """Return the text that each of the completion's next `token_ids` adds."""
        texts = []
        for token_id in token_ids:
            self._detokenizer.update([token_id], stop_terminated=False)
            texts.append(self._detokenizer.output_text)
            self._detokenizer.output_text = ""
        return texts


def create_reasoning_parser(
    vllm_config: "VllmConfig", tokenizer: "TokenizerLike"
) -> "ReasoningParser | None":
    """Return vLLM's parser for --reasoning-parser, or None without that flag."""
    from vllm.reasoning import ReasoningParserManager

    name = vllm_config.structured_outputs_config.reasoning_parser
    return ReasoningParserManager.get_reasoning_parser(name)(tokenizer) if name else None


def load_delimiters(vllm_config: "VllmConfig") -> ReasoningDelimiters:
    """Return the model's reasoning delimiters, which are empty if it has no tokenizer."""
    from vllm.tokenizers import cached_tokenizer_from_config

    if not (tokenizer := cached_tokenizer_from_config(vllm_config.model_config)):
        return ReasoningDelimiters()
    return ReasoningDelimiters.from_tokenizer(tokenizer, create_reasoning_parser(vllm_config, tokenizer))


def load_vocabulary(model_config: "ModelConfig") -> Vocabulary:
    """Decode every token of the model's vocabulary. The texts are cached for each tokenizer."""
    from vllm.tokenizers import cached_tokenizer_from_config

    return Vocabulary(
        decode_vocabulary(cached_tokenizer_from_config(model_config), model_config.get_vocab_size())
    )


def close_reasoning(
    token_ids: list[int], delimiters: ReasoningDelimiters, tokenizer: "TokenizerLike"
) -> list[int]:
    """Return `token_ids`, whose last turn opens a reasoning block, with that block closed."""
    start = 1 + max(index for index, id_ in enumerate(token_ids) if id_ in delimiters.start_token_ids)
    # The block's text is encoded again, because adjacent newlines merge into one token.
    block_text = f"{tokenizer.decode(token_ids[start:])}\n{delimiters.end_text}\n\n"
    return token_ids[:start] + tokenizer.encode(block_text, add_special_tokens=False)
