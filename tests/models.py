"""Tiny random-weight models of real architectures, and profiles made up for any model."""

import json
import shutil
from importlib.resources import files

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from calibration_artifacts.profile import (
    GateInfo,
    Metadata,
    MgapInfo,
    ModelInfo,
    Profile,
    RetractInfo,
    Rules,
    VectorInfo,
)
from calibration_artifacts.settings import Methods

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WIDTH, DEPTH = 64, 4


def template(image):
    return (
        "{% for m in messages %}{{ m['role'] }}: {% if m['content'] is string %}{{ m['content'] }}{% else %}"
        "{% for part in m['content'] %}{% if part['type'] == 'text' %}{{ part['text'] }}{% else %}"
        + image
        + "{% endif %}"
        "{% endfor %}{% endif %}\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )


def tokenizer_with(**special):
    backend = hf.AutoTokenizer.from_pretrained(SMOLVLM).backend_tokenizer
    backend.add_special_tokens(list(special.values()))
    ends = {"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>", "pad_token": "<|im_end|>"}
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=special, **ends)
    return tokenizer, {name: tokenizer.convert_tokens_to_ids(token) for name, token in special.items()}


def text(**more):
    shape = {"hidden_size": WIDTH, "intermediate_size": 128, "num_hidden_layers": DEPTH, "head_dim": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    tokens = {"vocab_size": 49303, "bos_token_id": 1, "eos_token_id": 49279, "pad_token_id": 2}
    return shape | heads | tokens | {"max_position_embeddings": 2048, "tie_word_embeddings": False} | more


VISION = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 2,
    "image_size": 64,
    "patch_size": 16,
}


def smolvlm():
    edge = {"longest_edge": 64}
    processor = hf.AutoProcessor.from_pretrained(SMOLVLM, size=edge, max_image_size=edge, image_seq_len=4)
    config = hf.Idefics3Config(
        text_config=text(model_type="llama"),
        vision_config=VISION,
        scale_factor=2,
        image_token_id=49190,
        pad_token_id=2,
    )
    return config, processor


def llava(next=False):
    tokenizer, ids = tokenizer_with(image_token="<image>")
    sizes = {"size": {"shortest_edge": 64}, "crop_size": {"height": 64, "width": 64}}
    grid = {"image_grid_pinpoints": [[64, 128], [128, 64], [128, 128]]} if next else {}
    images = (hf.LlavaNextImageProcessor if next else hf.CLIPImageProcessor)(**sizes, **grid)
    processor = (hf.LlavaNextProcessor if next else hf.LlavaProcessor)(
        images,
        tokenizer,
        patch_size=16,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template("<image>"),
    )
    config = (hf.LlavaNextConfig if next else hf.LlavaConfig)(
        text_config=text(model_type="llama"),
        vision_config=VISION | {"model_type": "clip_vision_model"},
        image_token_index=ids["image_token"],
        **grid,
    )
    return config, processor


def qwen(third=False):
    tokenizer, ids = tokenizer_with(
        image_token="<|image_pad|>",
        video_token="<|video_pad|>",
        vision_start_token="<|vision_start|>",
        vision_end_token="<|vision_end|>",
    )
    sizes = {"size": {"shortest_edge": 64 * 64, "longest_edge": 160 * 160}, "patch_size": 16 if third else 14}
    videos = (hf.Qwen3VLVideoProcessor if third else hf.Qwen2VLVideoProcessor)(**sizes)
    processor = (hf.Qwen3VLProcessor if third else hf.Qwen2_5_VLProcessor)(
        hf.Qwen2VLImageProcessor(**sizes),
        tokenizer,
        videos,
        chat_template=template("<|vision_start|><|image_pad|><|vision_end|>"),
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]} | (
        {"mrope_interleaved": True} if third else {}
    )
    vision = {
        "depth": 3,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_heads": 2,
        "out_hidden_size": WIDTH,
    }
    vision |= (
        {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 64}
        if third
        else {"fullatt_block_indexes": [2]}
    )
    token_ids = {f"{name}_id": value for name, value in ids.items()}
    config = (hf.Qwen3VLConfig if third else hf.Qwen2_5_VLConfig)(
        text_config=text(rope_parameters=rope), vision_config=vision, **token_ids
    )
    return config, processor


def internvl(language):
    tokenizer, ids = tokenizer_with(
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    size = {"height": 64, "width": 64}
    processor = hf.InternVLProcessor(
        hf.GotOcr2ImageProcessor(size=size, crop_to_patches=True, max_patches=2),
        tokenizer,
        hf.InternVLVideoProcessor(size=size),
        image_seq_length=4,
        chat_template=template("<IMG_CONTEXT>"),
    )
    vision = VISION | {"image_size": [64, 64], "patch_size": [16, 16]}
    config = hf.InternVLConfig(
        text_config=text(model_type=language),
        vision_config=vision,
        image_token_id=ids["context_image_token"],
        image_seq_length=4,
    )
    return config, processor


def gemma3():
    tokenizer, ids = tokenizer_with(
        boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>"
    )
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    images = hf.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    processor = hf.Gemma3Processor(
        images, tokenizer, image_seq_length=4, chat_template=template("<start_of_image>")
    )
    layers = {
        "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "query_pre_attn_scalar": 32,
    }
    indices = {f"{name}_index": value for name, value in ids.items()}
    return hf.Gemma3Config(
        text_config=text(**layers, tie_word_embeddings=True),
        vision_config=VISION,
        mm_tokens_per_image=4,
        **indices,
    ), processor


ARCHITECTURES = {
    "smolvlm": smolvlm,
    "llava-1.5": llava,
    "llava-next": lambda: llava(next=True),
    "qwen2.5-vl": qwen,
    "qwen3-vl": lambda: qwen(third=True),
    "internvl3": lambda: internvl("qwen2"),
    "internvl3.5": lambda: internvl("qwen3"),
    "gemma3": gemma3,
}
WINDOWS = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"] * 2}
TEXT_ONLY = {
    "llama": lambda: hf.LlamaConfig(**text()),
    # Its window is left wide: vLLM takes it to be one token longer than transformers does.
    "cohere2": lambda: hf.Cohere2Config(**text(logit_scale=1.0, tie_word_embeddings=True)),
    "qwen3": lambda: hf.Qwen3Config(**text()),
    # Routed experts beside a shared one, as in GLM-4.5V.
    "glm4-moe": lambda: hf.Glm4MoeConfig(
        **text(n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=64, first_k_dense_replace=1)
    ),
    # These two have recurrent layers between those that attend.
    "lfm2": lambda: hf.Lfm2Config(
        **text(layer_types=["conv", "full_attention"] * 2, tie_word_embeddings=True),
        block_auto_adjust_ff_dim=False,
        block_dim=WIDTH,
        conv_dim=WIDTH,
    ),
    "qwen3.5": lambda: hf.Qwen3_5TextConfig(
        **text(layer_types=["linear_attention", "full_attention"] * 2),
        linear_num_key_heads=2,
        linear_num_value_heads=2,
    ),
    "gemma4": lambda: hf.Gemma4TextConfig(
        **text(**WINDOWS, global_head_dim=32, hidden_size_per_layer_input=0, tie_word_embeddings=True)
    ),
}


def save_tiny(architecture, folder):
    if architecture in TEXT_ONLY:
        kind, config, (processor, _) = hf.AutoModelForCausalLM, TEXT_ONLY[architecture](), tokenizer_with()
        processor.chat_template = template("")
    else:
        kind, (config, processor) = hf.AutoModelForImageTextToText, ARCHITECTURES[architecture]()
        config.tie_word_embeddings = architecture == "gemma3"
    torch.manual_seed(0)
    model = kind.from_config(config, dtype=torch.float32)
    for weight in model.parameters():
        if weight.ndim > 1:
            # Large enough that attention is sharp and a wrong KV cache shows.
            weight.data.normal_(std=1.5 / weight[0].numel() ** 0.5)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    if architecture.startswith(("llava", "gemma3")):
        # The published checkpoints, which vLLM follows, keep a level that transformers has since dropped.
        weights = load_file(path := folder / "model.safetensors")
        save_file(
            {k.replace("vision_tower.", "vision_tower.vision_model."): v.clone() for k, v in weights.items()},
            path,
        )
    return folder


# A random model would otherwise name thousands of things, and never end a reply.
SMALL_VOCABULARY = (
    " dog cat table chair cup bowl tree car bench lamp"
    " a an the this that its their on in with and or of near under over behind beside at by from to into"
    " is are was has have very also it they there which while but as large small wooden yes no Yes No,."
    "<end_of_utterance>"
)


def save_small_vocabulary_model(directory):
    model = save_tiny("smolvlm", directory)
    weights = {name: value.clone() for name, value in load_file(model / "model.safetensors").items()}
    tokenizer, head = hf.AutoTokenizer.from_pretrained(model), weights["lm_head.weight"]
    # No layer reads or writes coordinate 0 of the hidden state, so the head's column 0 acts as a bias.
    for name, weight in weights.items():
        if "text_model.layers" in name and weight.ndim == 2:
            weight.select(0 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1, 0).zero_()
    weights["model.text_model.embed_tokens.weight"][:, 0] = 2
    head[:, 0] = 0
    head[tokenizer.encode(SMALL_VOCABULARY, add_special_tokens=False), 0] = 30
    # Yes and no are always likely enough for the model to be its own judge.
    answer_ids = tokenizer.encode(" yes no Yes No", add_special_tokens=False)
    head[answer_ids, 0], head[tokenizer.eos_token_id, 0] = 34, 24
    head[answer_ids, 1:] /= 4
    save_file(weights, model / "model.safetensors")
    return model


def save_reasoning_model(directory):
    """Qwen3-VL with Qwen3's delimiters. Its template opens reasoning, unless `enable_thinking` is false."""
    model = save_tiny("qwen3-vl", directory)
    processor = hf.AutoProcessor.from_pretrained(model)
    processor.tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    opening = "<think>\n{% if enable_thinking is false %}</think>\n{% endif %}"
    processor.chat_template += "{% if add_generation_prompt %}" + opening + "{% endif %}"
    processor.save_pretrained(model)
    return model


def save_pixtral_config(directory):
    """Pixtral in Mistral's own format, with its real tokenizer, for `--load-format dummy`."""
    directory.mkdir()
    shutil.copy(files("mistral_common") / "data" / "tekken_240911.json", directory / "tekken.json")
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {
        "num_channels": 3,
        "image_size": 1024,
        "patch_size": 16,
        "rope_theta": 1e4,
        "image_token_id": 10,
    }
    params = {
        "dim": WIDTH,
        "n_layers": DEPTH,
        "head_dim": 32,
        "hidden_dim": 128,
        "n_heads": 2,
        "n_kv_heads": 2,
    }
    params |= {"rope_theta": 1e6, "norm_eps": 1e-5, "vocab_size": 131072, "max_position_embeddings": 8192}
    (directory / "params.json").write_text(json.dumps(params | {"vision_encoder": vision}))
    return directory


def made_up_profile(
    model, layers, width=WIDTH, depth=DEPTH, size=3.0, seed=0, recommendation=None, preprocessing=None
):
    """Random directions. `layers` maps each gated method to the layers that it steers."""
    torch.manual_seed(seed)

    def directions(*shape):
        return torch.nn.functional.normalize(torch.randn(*shape, width), dim=-1)

    makers = {
        "revis": lambda: Rules.revis(directions() * size),
        "guard": lambda: Rules(
            directions(2, 2), torch.tensor([[0.0, 0.05], [0.02, 0.1]]), directions(2) * size
        ),
        "hindsight": lambda: Rules(directions(1, 2), torch.zeros(1, 2), torch.zeros(1, width)),
        "claim": lambda: Rules(directions(1, 1), torch.zeros(1, 1), torch.zeros(1, width)),
        "absent": lambda: Rules(directions(1, 1), torch.zeros(1, 1), torch.zeros(1, width)),
        "vector": lambda: Rules.always(directions() * size / 2),
    }
    gate = GateInfo(alpha=1.0, threshold=0.0, quantiles=[-0.2, 0.0, 0.4])
    defaults = {"revis": gate, "guard": gate, "vector": VectorInfo()}
    metadata = Metadata(
        model=ModelInfo(name=str(model), width=width, depth=depth, preprocessing=preprocessing or {}),
        mgap=MgapInfo(rank=8),
        **{method: info for method, info in defaults.items() if method in layers},
        retract=RetractInfo() if "claim" in layers else None,
        recommendation=Methods.model_validate(recommendation or {}),
        expected_rates={"mgap": 0.9},
    )
    rules = {(method, layer): makers[method]() for method, places in layers.items() for layer in places}
    return Profile(metadata, torch.linalg.qr(torch.randn(width, 20)).Q.T.contiguous(), rules)


def random_settings(rng, profile):
    """Some of the profile's methods, with every value given."""
    makers = {
        "mgap": lambda: {
            "alpha": rng.uniform(-3, 3),
            "lambda": rng.uniform(0, 0.3),
            "rank": rng.randint(1, 20),
        },
        "revis": lambda: {"alpha": rng.uniform(-3, 3), "threshold": rng.uniform(-0.1, 0.1)},
        "guard": lambda: {"alpha": rng.uniform(-3, 3), "threshold": rng.uniform(-0.1, 0.1)},
        "vector": lambda: {"alpha": rng.uniform(-3, 3)},
    }
    methods = [method for method in profile.metadata.methods if method in makers]
    return {method: makers[method]() for method in rng.sample(methods, rng.randint(1, len(methods)))}


def write_revis(path, keys=5, width=64):
    torch.save(
        {
            key: {"visual": torch.full((width,), float(key)), "truth": torch.zeros(width)}
            for key in range(keys)
        },
        path,
    )
    return path
