"""Models of a real shape with no weights, for `--load-format dummy`."""

import json
from itertools import product
from string import ascii_lowercase
from typing import NamedTuple

import transformers as hf

from tests import models


class ModelShape(NamedTuple):
    name: str
    model: str
    profile: str
    flags: tuple[str, ...]


def _fill_vocabulary(path, size):
    """Add synthetic words, so that every token is decoded, streamed and re-ranked as a real one would be."""
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    words = ("Ġzq" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))
    vocabulary |= dict(zip(words, range(len(vocabulary), size)))
    path.write_text(json.dumps(tokenizer))


def _save_profile(model, hidden_size, num_layers, path):
    """As many gates, at the same fractions of the layer count, as calibration fits."""
    early, middle, late = (round(fraction * (num_layers - 1)) for fraction in (0.62, 0.72, 0.86))
    layers = {"claim": [early], "absent": [early], "guard": sorted({middle, late}), "revis": [num_layers - 1]}
    models.create_random_profile(model, layers, hidden_size, num_layers).save(path)
    return str(path)


def build_qwen_shape(directory, is_small):
    config, processor = models.build_qwen()
    if not is_small:
        rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
        layers = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
        heads = {"num_attention_heads": 28, "num_key_value_heads": 4, "head_dim": 128}
        config = hf.Qwen2_5_VLConfig(
            text_config=models.build_text_config(**layers, **heads, vocab_size=152064, rope_parameters=rope),
            vision_config={"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584},
            **{
                name: value
                for name, value in vars(config).items()
                if name.startswith(("image_", "vi")) and name.endswith("token_id")
            },
        )
        processor.image_processor.size["longest_edge"] = 1024 * 1024
    config.architectures, config.tie_word_embeddings = ["Qwen2_5_VLForConditionalGeneration"], False
    model, text = directory / "qwen", config.text_config
    config.save_pretrained(model)
    processor.save_pretrained(model)
    _fill_vocabulary(model / "tokenizer.json", text.vocab_size)
    profile = _save_profile(model, text.hidden_size, text.num_hidden_layers, directory / "qwen.safetensors")
    name = "A tiny Qwen2.5-VL" if is_small else "Qwen2.5-VL-7B"
    return ModelShape(name, str(model), profile, ("--kv-cache-memory-bytes", "64M" if is_small else "6G"))


def build_smolvlm_shape(directory):
    profile = _save_profile(models.SMOLVLM, 576, 30, directory / "smolvlm.safetensors")
    return ModelShape("SmolVLM-256M", models.SMOLVLM, profile, ("--kv-cache-memory-bytes", "3G"))
