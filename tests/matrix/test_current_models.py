"""Mistral's tokenizer and reasoning templates, through `serve` and `calibrate`."""

import json

import pytest
import torch

from calibration_artifacts import fitting
from calibration_artifacts.profile import Profile
from groundsteer.calibrate import prompts
from tests import models
from tests.reference import ReferenceModel
from tests.servers import Server, build_user_messages, run_cli
from tests.tiny import SMALL_ENGINE_FLAGS, THUMBNAILS

pytestmark = pytest.mark.matrix


def test_pixtral_is_served_and_calibrated_with_mistrals_tokenizer(tmp_path):
    model = models.save_pixtral_config(tmp_path / "pixtral")
    layers = {"guard": [1], "claim": [2], "absent": [2]}
    models.create_random_profile(model, layers).save(path := tmp_path / "p.safetensors")
    options = {"tokenizer_mode": "mistral", "config_format": "mistral", "load_format": "dummy"}
    options |= {"dtype": "float32", "max_model_len": 8192, "kv_cache_memory_bytes": 1 << 26}
    flags = [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", value)]
    steering = {"guard": {}, "retract": {}, "claims": True, "trace": True}
    with Server(model, "--profile", path, *flags) as server:
        choice = server.get_choice(
            build_user_messages("Hi", THUMBNAILS[0]), steering=steering, temperature=1, max_tokens=60, seed=0
        )
        chat = {"model": server.model, "messages": [{"role": "user", "content": "Hi"}]}
        prompt_token_ids = server.http.post("/tokenize", json=chat).json()["tokens"]
    # <s>, [INST] and [/INST] are control tokens, not text.
    assert prompt_token_ids[:2] + prompt_token_ids[-1:] == [1, 3, 4]
    tokens = [entry["token"] for entry in choice["steering"]["trace"]]
    assert len(tokens) == 60 and "".join(tokens) == choice["message"]["content"]

    THUMBNAILS[0].save(tmp_path / "cat.jpg")
    (labels := tmp_path / "labels.csv").write_text("image,objects\ncat.jpg,cat\n")
    flags = "--model", model, "--labels", labels, "--layer", 2, "--engine-args", json.dumps(options)
    run_cli("profile", "import", models.write_revis(tmp_path / "v.pt"), "-o", path, *flags)
    assert len(Profile.load(path).metadata.revis.quantiles) > 2


@pytest.mark.parametrize(
    ("kwargs", "closing"), [("{}", "</think>\n"), ('{"enable_thinking": true}', "\n</think>\n\n")]
)
def test_calibration_reads_the_state_after_reasoning_is_closed(kwargs, closing, tmp_path):
    model, path = models.save_reasoning_model(tmp_path / "model"), tmp_path / "p.safetensors"
    run_cli("calibrate", model, "-o", path, "--chat-template-kwargs", kwargs, *SMALL_ENGINE_FLAGS)
    reference = ReferenceModel(model)
    with torch.inference_mode():
        texts = [f"user: {text}assistant:<think>\n{closing}" for text in prompts.build_text_only_prompts()]
        inputs = [reference.processor(text=[text], return_tensors="pt") for text in texts]
        states = torch.stack(
            [reference.model.model(**model_inputs).last_hidden_state[0, -1] for model_inputs in inputs]
        )
    overlap = (fitting.fit_mgap_basis(states, 4) * Profile.load(path).basis[:4]).sum(1).abs()
    assert overlap.tolist() == pytest.approx([1] * 4, abs=1e-3)
