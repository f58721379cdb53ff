"""`groundsteer.LLM` gives the server's replies and reports. One run of a script makes every call."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import transformers
from PIL import Image
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.servers import FULL_FLOAT32_ENV, assert_json_close, build_user_messages
from tests.tiny import ALL_METHODS, THUMBNAILS

SCRIPT_PATH = Path(__file__).parents[1] / "llm_script.py"
QUESTION = "What color is the dog?"
MESSAGES = build_user_messages(QUESTION, THUMBNAILS[0])
GREEDY = {"temperature": 0, "max_tokens": 12}
STEERING_VALUES = [
    None,
    False,
    ALL_METHODS | {"trace": True},
    {"profile": "ends", "vector": {"alpha": 3}},
    {"claims": True, "verify": True},
]
REMOVE_ALL = {"fields": True, "abstain": {"threshold": 0.0}}
LIST_SCHEMA = {"type": "array", "items": {"enum": ["dog", "cup"]}, "maxItems": 3}
JSON_STEERING_VALUES = [{"fields": True, "verify": True}, REMOVE_ALL]
BLANK_IMAGE, TEXT_QUESTION = Image.new("RGB", (96, 64), "white"), "What does the text say?"
# vLLM would put this on white, and the server chooses a background that contrasts with it.
TRANSPARENT_IMAGE = Image.new("RGBA", (96, 64))
TRANSPARENT_IMAGE.paste("white", (20, 20, 60, 50))
INVALID_CALLS = {
    "SettingsError: steering.guard.alpha": {"steering": {"guard": {"alpha": 99}}},
    "SettingsError: steering.profile": {"steering": [True, {"profile": "other"}]},
    "`steering` has 3 items for 2 prompts": {"steering": [True] * 3},
    "`sampling_params` takes SamplingParams, not dict": {"sampling_params": GREEDY},
    "conversation 0 is not a list of messages": {"messages": "Hello"},
    "prompt at index 1": {"messages": [MESSAGES, build_user_messages("one two " * 600)]},
    "is reserved": {"sampling_params": SamplingParams(extra_args={"groundsteer": {}})},
}


def build_pil_messages(image, text=QUESTION):
    parts = [{"type": "image_pil", "image_pil": image}, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


def run_llm_script(path, engine_args, calls):
    path.write_bytes(pickle.dumps((engine_args, calls)))
    command = ["env", *map("=".join, FULL_FLOAT32_ENV.items()), sys.executable, SCRIPT_PATH, path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, start_new_session=True)
    output = result.stdout + result.stderr
    assert result.returncode == 0 and not re.search("Traceback|force killing", output), output[-5000:]
    return pickle.loads(path.read_bytes())


@pytest.fixture(scope="module")
def list_params(tiny_model):
    """Sampling parameters under which a list ends only at its `maxItems`."""
    vocabulary = transformers.AutoTokenizer.from_pretrained(tiny_model.model).get_vocab()
    logit_bias = {id_: -100 for text, id_ in vocabulary.items() if "]" in text}
    return {"temperature": 0, "max_tokens": 80, "logit_bias": logit_bias}


@pytest.fixture(scope="module")
def results(tiny_model, list_params, tmp_path_factory):
    engine_args = {
        "model": tiny_model.model,
        "profile": tiny_model.paths,
        "max_concurrency": 4,
        "dtype": "float32",
        "max_model_len": 512,
        "gpu_memory_utilization": 0.01,
        "kv_cache_memory_bytes": 64 << 20,
        "structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True},
    }
    greedy, grammar = SamplingParams(**GREEDY), StructuredOutputsParams(json=LIST_SCHEMA)
    template = transformers.AutoProcessor.from_pretrained(tiny_model.model).apply_chat_template
    parts = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    prompt = {
        "prompt": template([{"role": "user", "content": parts}], add_generation_prompt=True),
        "multi_modal_data": {"image": THUMBNAILS[0]},
    }
    chat_calls = {
        "each": {"messages": [MESSAGES] * len(STEERING_VALUES), "steering": STEERING_VALUES},
        "json": {
            "messages": [MESSAGES] * 2,
            "sampling_params": SamplingParams(**list_params, structured_outputs=grammar),
            "steering": JSON_STEERING_VALUES,
        },
        "pil": {"messages": build_pil_messages(TRANSPARENT_IMAGE), "steering": {"trace": True}},
        "blank": {"messages": build_pil_messages(BLANK_IMAGE, TEXT_QUESTION), "steering": REMOVE_ALL},
        "samples": {
            "messages": MESSAGES,
            "sampling_params": SamplingParams(n=3, seed=1, max_tokens=6, logprobs=0),
            "steering": {"trace": True},
        },
    } | {name: {"messages": [MESSAGES] * 2} | arguments for name, arguments in INVALID_CALLS.items()}
    calls = {
        name: ("chat", {"sampling_params": greedy} | arguments) for name, arguments in chat_calls.items()
    }
    calls["generate"] = (
        "generate",
        {
            "prompts": [prompt, "Hello"],
            "sampling_params": greedy,
            "steering": STEERING_VALUES[2],
            "tokenization_kwargs": {"add_special_tokens": False},
        },
    )
    return run_llm_script(tmp_path_factory.mktemp("llm") / "calls.pickle", engine_args, calls)


def assert_same_choice(completion, choice):
    assert (completion.text, completion.finish_reason) == (
        choice["message"]["content"],
        choice["finish_reason"],
    )
    assert list(completion.token_ids) == (choice["token_ids"] or [])
    assert_json_close(completion.steering, choice.get("steering"))


def test_each_conversation_gets_the_servers_reply_and_report(server, results):
    for output, steering in zip(results["each"], STEERING_VALUES, strict=True):
        (completion,) = output.outputs
        assert_same_choice(completion, server.get_choice(MESSAGES, steering=steering, **GREEDY))
        assert completion.logprobs is completion.routed_experts is None


def test_abstain_replaces_an_answer_about_the_text_of_a_blank_image(server, results):
    choice = server.get_choice(build_user_messages(TEXT_QUESTION, BLANK_IMAGE), steering=REMOVE_ALL, **GREEDY)
    assert_same_choice(completion := results["blank"][0].outputs[0], choice)
    assert completion.text == "No text is visible in the image."


def test_fields_are_scored_and_removed_as_on_the_server(server, results, list_params):
    for output, steering in zip(results["json"], JSON_STEERING_VALUES, strict=True):
        choice = server.get_choice(
            MESSAGES, steering=steering, structured_outputs={"json": LIST_SCHEMA}, **list_params
        )
        assert_same_choice(output.outputs[0], choice)
    scored, edited = (output.outputs[0] for output in results["json"])
    assert scored.steering["fields"] and edited.text == "[]"


def test_a_pil_image_is_converted_like_an_uploaded_file(server, results):
    messages = build_user_messages(QUESTION, TRANSPARENT_IMAGE)
    (output,) = results["pil"]
    assert_same_choice(output.outputs[0], server.get_choice(messages, steering={"trace": True}, **GREEDY))


def test_each_sample_has_a_report_and_logprobs(results):
    completions = results["samples"][0].outputs
    assert len({completion.text for completion in completions}) == 3
    for completion in completions:
        assert "".join(entry["token"] for entry in completion.steering["trace"]) == completion.text
        assert len(completion.logprobs) == len(completion.token_ids)


def test_generate_steers_prompts_with_and_without_an_image(server, results):
    with_image, without_image = (output.outputs[0] for output in results["generate"])
    assert_same_choice(with_image, server.get_choice(MESSAGES, steering=STEERING_VALUES[2], **GREEDY))
    body = {"prompt": "Hello", "add_special_tokens": False, "steering": STEERING_VALUES[2], **GREEDY}
    (choice,) = server.http.post("/v1/completions", json=body).json()["choices"]
    assert_json_close([without_image.text, without_image.steering], [choice["text"], choice["steering"]])


@pytest.mark.parametrize("expected_message", INVALID_CALLS)
def test_an_invalid_call_names_its_cause(results, expected_message):
    assert expected_message in results[expected_message]


def test_the_engine_exits_with_the_script(results):
    assert results["engine_pids"] and not any(map(psutil.pid_exists, results["engine_pids"]))


def test_importing_the_package_does_not_import_torch():
    code = "import sys, groundsteer; sys.exit('torch' in sys.modules or hasattr(groundsteer, 'Other'))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
