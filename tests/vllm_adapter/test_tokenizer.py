"""Token texts on tokenizers other than byte-level BPE, through vLLM's own tokenizer classes."""

import random
import shutil
from importlib.resources import files

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast
from vllm import SamplingParams
from vllm.tokenizers import get_tokenizer

from groundsteer.steering.reasoning import ReasoningDelimiters
from groundsteer.steering.vocabulary import Vocabulary, decode_vocabulary
from groundsteer.vllm_adapter.tokenizer import TokenTextDecoder
from steering_kernels import layout

MISTRAL_FILES = {
    "tekken.json": "tekken_240911.json",
    "tokenizer.model.v3": "mistral_instruct_tokenizer_240323.model.v3",
}


@pytest.mark.parametrize("file_name", MISTRAL_FILES)
def test_mistral_tokenizers_give_token_texts_and_groups(file_name, tmp_path):
    shutil.copy(files("mistral_common") / "data" / MISTRAL_FILES[file_name], tmp_path / file_name)
    tokenizer = get_tokenizer(str(tmp_path), tokenizer_mode="mistral")
    text = "A dog and a cat."
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    texts = TokenTextDecoder(tokenizer, token_ids, SamplingParams(stop=["and"]))(
        [*token_ids, tokenizer.eos_token_id]
    )
    assert "".join(texts).strip() == text and texts[1] == " dog"

    vocabulary = Vocabulary(decode_vocabulary(tokenizer, 32768))
    assert (vocabulary.token_texts[token_ids[1]], vocabulary.groups[token_ids[1]]) == (" dog", layout.WORDS)
    assert (
        vocabulary.period_token_id == token_ids[-1] and vocabulary.token_texts[tokenizer.eos_token_id] == ""
    )
    assert not ReasoningDelimiters.from_tokenizer(tokenizer).is_open(token_ids)


def test_invalid_byte_sequences_do_not_raise():
    tokens = ["<unk>", "▁and", "<0x0A>", "<0xF0>", "<0x9F>", "<0x98>", "<0x80>"]
    backend = Tokenizer(
        models.BPE({token: index for index, token in enumerate(tokens)}, [], byte_fallback=True)
    )
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer, rng = PreTrainedTokenizerFast(tokenizer_object=backend), random.Random(0)
    for token_ids in ([2, 3, 4], *(rng.choices(range(1, 7), k=8) for _ in range(50))):
        assert TokenTextDecoder(tokenizer, [1], SamplingParams())([*token_ids, 1])[-1].endswith(" and")
