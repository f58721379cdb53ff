"""Architectures, parallelism, compilation, speculation and LoRA. Each test starts its own engine."""

import copy
import json
import time

import pytest
import safetensors.torch
import torch

from calibration_artifacts.profile import Profile
from tests import models
from tests.reference import assert_matches
from tests.servers import (
    HAS_GPU,
    STOCK_VLLM_COMMAND,
    Server,
    StartError,
    assert_counted,
    build_user_messages,
    map_concurrently,
    run_cli,
    wait_until,
)
from tests.tiny import ALL_METHODS, SMALL_ENGINE_FLAGS, TEXTS, THUMBNAILS, TinyModel

pytestmark = pytest.mark.matrix
IMAGES_ONLY = "--limit-mm-per-prompt", {"image": 2, "video": 0}
SHARED_CORES_ENV = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
# On a CPU, vLLM requires a NUMA node for each data-parallel rank.
SIMULATED_NUMA_ENV = {"VLLM_CPU_SIM_MULTI_NUMA": "1", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}


def check_profile_swap(tiny_model, server, directory):
    updated = copy.copy(tiny_model)
    updated.profiles = {
        "middle": models.create_random_profile(tiny_model.model, {"revis": [2], "guard": [1]}, seed=7)
    }
    updated.profiles["middle"].save(directory / "middle.safetensors")
    # Each request reaches one of the API processes.
    wait_until(
        lambda: all(server.get_profiles()["middle"] == updated.profiles["middle"].digest for _ in range(30))
    )
    updated.check_mixed_batch(server, 8)


@pytest.mark.parametrize("architecture", [name for name in models.ARCHITECTURES if name != "smolvlm"])
def test_architecture_matches_transformers(architecture, tmp_path):
    tiny_model = TinyModel(tmp_path, architecture)
    with tiny_model.create_server(*IMAGES_ONLY) as server:
        tiny_model.check_mixed_batch(server, 12)
        # The random profile retracts nothing on this one. Qwen2.5-VL covers rollbacks with M-RoPE.
        if architecture != "qwen3-vl":
            tiny_model.check_retractions(server)


def test_preempted_request_resumes_after_its_image_left_shared_memory(tiny_model):
    flags = "--distributed-executor-backend", "mp", "--mm-processor-cache-type", "shm"
    flags += "--mm-processor-cache-gb", "0.0005", "--mm-shm-cache-max-object-size-mb", "1"
    flags += "--num-gpu-blocks-override", "16", "--max-model-len", "160"

    def request_caption(index):
        # Later images arrive while earlier requests are preempted.
        time.sleep(index / 10)
        messages = build_user_messages(TEXTS[0], THUMBNAILS[0].rotate(index))
        return server.get_choice(messages, max_tokens=100, ignore_eos=True)

    with tiny_model.create_server(*flags, env=SHARED_CORES_ENV) as server:
        assert all(len(choice["token_ids"]) == 100 for choice in map_concurrently(request_caption, range(24)))
        assert server.get_metric("vllm:num_preemptions_total")


@pytest.mark.parametrize("architecture", [name for name in models.TEXT_ONLY if name != "qwen3.5"])
def test_text_model_matches_transformers(architecture, tmp_path):
    tiny_model = TinyModel(tmp_path, architecture)
    with tiny_model.create_server() as server:
        tiny_model.check_mixed_batch(server, 12)


@pytest.mark.parametrize(
    "flag", ["--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size"]
)
def test_parallel_workers_match_one(flag, tmp_path):
    """Data parallelism also starts two API processes, whose metrics must add up."""
    tiny_model = TinyModel(tmp_path, "llava-1.5")
    (profile_directory := tmp_path / "watched").mkdir()
    flags = flag, "2", "--max-num-batched-tokens", "48", "--profile-dir", profile_directory
    with tiny_model.create_server(
        *flags, env=SIMULATED_NUMA_ENV if "data" in flag else SHARED_CORES_ENV
    ) as server:
        assert_counted(server, lambda: tiny_model.check_mixed_batch(server, 24))
        tiny_model.check_retractions(server)
        assert server.get_metric("groundsteer_expected_activation_rate", profile="middle") == 0.9
        check_profile_swap(tiny_model, server, profile_directory)


@pytest.mark.parametrize(
    ("architecture", "flags"),
    [
        ("glm4-moe", ()),
        ("qwen3", ("--worker-extension-cls", "tests.matrix.deferred_all_reduce.DeferredAllReduceExtension")),
    ],
    ids=["a shared expert", "a deferred all-reduce"],
)
def test_tensor_parallelism_is_exact_with(architecture, flags, tmp_path):
    tiny_model = TinyModel(tmp_path, architecture)
    with tiny_model.create_server("--tensor-parallel-size", "2", *flags, env=SHARED_CORES_ENV) as server:
        tiny_model.check_mixed_batch(server, 12)


def test_parallel_workers_record_the_states_that_one_does(tiny_model, tmp_path, monkeypatch):
    (pairs := tmp_path / "pairs.csv").write_text("positive,negative\nBe happy.,Be sad.\n")
    for name, value in SHARED_CORES_ENV.items():
        monkeypatch.setenv(name, value)

    def train_vectors(workers):
        flag, options = SMALL_ENGINE_FLAGS
        engine = json.dumps(json.loads(options) | {"tensor_parallel_size": workers})
        output = tmp_path / f"{workers}.safetensors"
        run_cli("profile", "train", tiny_model.model, "--pairs", pairs, "-o", output, flag, engine)
        return {key: rules.steering_vectors for key, rules in Profile.load(output).rules.items()}

    torch.testing.assert_close(train_vectors(2), train_vectors(1), atol=0.02, rtol=0.02)


def test_ngram_speculation_matches_plain_decoding(tiny_model):
    speculation = {
        "method": "ngram",
        "num_speculative_tokens": 3,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 3,
    }
    with tiny_model.create_server("--speculative-config", speculation, "--max-num-seqs", "4") as server:
        # A large constant steering vector makes the model repeat itself, so that drafts are accepted.
        repeating = {"mgap": ALL_METHODS["mgap"]} | {
            "vector": {"alpha": 1.0},
            "revis": {"alpha": 10.0, "threshold": -1.0},
        }
        assert_counted(
            server,
            lambda: [
                tiny_model.check(server, TEXTS[2], [], "ends", repeating, 24),
                *tiny_model.check_mixed_batch(server, 3, (6, 10)),
            ],
        )
        tiny_model.check_retractions(server, 6)
        assert (
            0
            < server.get_metric("vllm:spec_decode_num_accepted_tokens_total")
            < server.get_metric("vllm:spec_decode_num_draft_tokens_total")
        )


def test_compiled_matches_eager_over_a_cache_left_by_others(tiny_model, tmp_path):
    env = {"VLLM_CACHE_ROOT": str(tmp_path)}
    with Server(
        tiny_model.model,
        "--kv-cache-memory-bytes",
        "64M",
        "--max-model-len",
        "512",
        "--max-num-seqs",
        "128",
        command=STOCK_VLLM_COMMAND,
        env=env,
    ) as stock:
        tiny_model.check(stock, TEXTS[0], [], "middle", {}, 4)
    (profile_directory := tmp_path / "watched").mkdir()
    with tiny_model.create_server(
        "--no-enforce-eager", "--profile-dir", profile_directory, env=env
    ) as server:
        tiny_model.check_mixed_batch(server, 12)
        check_profile_swap(tiny_model, server, profile_directory)
    # The same file names, with other layers inside.
    other = TinyModel.__new__(TinyModel)
    vars(other).update(
        vars(tiny_model),
        profiles={"middle": models.create_random_profile(tiny_model.model, {"guard": [0]}, seed=5)},
        paths=[tmp_path / "middle.safetensors"],
    )
    other.profiles["middle"].save(other.paths[0])
    with other.create_server("--no-enforce-eager", env=env) as server:
        other.check_mixed_batch(server, 6)
        assert "enforce_eager=False" in server.log


@pytest.mark.parametrize(
    ("architecture", "targets"), [("smolvlm", ["q_proj", "down_proj"]), ("qwen2.5-vl", ["lm_head"])]
)
def test_lora_matches_merged_weights(architecture, targets, tmp_path):
    tiny_model, adapter, weights = TinyModel(tmp_path, architecture), tmp_path / "adapter", {}
    base = tiny_model.generate_expected(TEXTS[0], THUMBNAILS[:1], "middle", ALL_METHODS, 8)
    # A steering vector was fitted on the base model, and is projected through its head.
    tiny_model.reference.head = copy.deepcopy(tiny_model.reference.head)
    for name, module in tiny_model.reference.model.named_modules():
        if "vision" not in name and name.endswith(tuple(targets)):
            down, up = torch.randn(8, module.in_features) / 8, torch.randn(module.out_features, 8) / 4
            weights |= {
                f"base_model.model.{name}.lora_A.weight": down,
                f"base_model.model.{name}.lora_B.weight": up,
            }
            module.weight.data += up @ down
    adapter.mkdir()
    safetensors.torch.save_file(weights, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": targets})
    )
    flags = "--enable-lora", "--enable-lora-embedding-modules", "--lora-modules", f"tuned={adapter}"
    with tiny_model.create_server(*flags, *IMAGES_ONLY) as server:
        tuned = tiny_model.check(server, TEXTS[0], THUMBNAILS[:1], "middle", ALL_METHODS, 8, model="tuned")
        assert_matches(
            tiny_model.request_choice(server, TEXTS[0], THUMBNAILS[:1], "middle", ALL_METHODS, 8), base
        )
        assert tuned["token_ids"] != [step["id"] for step in base]
        plain = server.get_choice(
            build_user_messages(TEXTS[0], THUMBNAILS[0]), model="tuned:plain", ignore_eos=True
        )
        assert_matches(plain, tiny_model.generate_expected(TEXTS[0], THUMBNAILS[:1], "middle", {}, 8))


@pytest.mark.parametrize("activations", [False, True], ids=["weights", "weights and activations"])
def test_an_fp8_head_matches_transformers_with_the_same_rounding(activations, tmp_path):
    def quantize_rows(values):
        scale = values.abs().amax(-1, keepdim=True) / 448
        return (values / scale).to(torch.float8_e4m3fn), scale

    def round_to_fp8(values):
        quantized, scale = quantize_rows(values)
        return quantized.float() * scale

    tiny_model = TinyModel(tmp_path)
    head, path = tiny_model.reference.model.lm_head, tiny_model.model / "model.safetensors"
    weights = {name: value.clone() for name, value in safetensors.torch.load_file(path).items()}
    weights["lm_head.weight"], weights["lm_head.weight_scale"] = quantize_rows(head.weight.data)
    head.weight.data = round_to_fp8(head.weight.data)
    scheme = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {"targets": ["re:.*lm_head"], "weights": scheme | {"strategy": "channel"}}
    if activations:
        group["input_activations"] = scheme | {"strategy": "token", "dynamic": True}
        head.forward = lambda states: round_to_fp8(states) @ head.weight.T
    safetensors.torch.save_file(weights, path)
    config = json.loads((tiny_model.model / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"head": group},
        "ignore": ["re:.*model.*"],
    }
    (tiny_model.model / "config.json").write_text(json.dumps(config))
    with tiny_model.create_server() as server:
        tiny_model.check_mixed_batch(server, 8, (2, 8))


@pytest.mark.skipif(not HAS_GPU, reason="its recurrent layers need compiled kernels")
def test_qwen35_stays_close_to_transformers_in_bfloat16(tmp_path):
    """Its kernels take no float32, so only the first token is compared."""
    tiny_model = TinyModel(tmp_path, "qwen3.5")
    with tiny_model.create_server(
        "--dtype", "bfloat16", "--gdn-prefill-backend", "triton", "--max-num-seqs", "8"
    ) as server:
        for text in TEXTS:
            choice = tiny_model.request_choice(server, text, [], "middle", ALL_METHODS, 1)
            (step,), (expected,) = (
                choice["steering"]["trace"],
                tiny_model.generate_expected(text, [], "middle", ALL_METHODS, 1),
            )
            for method in ("revis", "guard"):
                assert step[method]["risk"] == pytest.approx(expected[method]["risk"], abs=0.03)


def test_bfloat16_stays_close_to_float32(tiny_model):
    with tiny_model.create_server("--dtype", "bfloat16") as server:
        choice = server.get_choice(
            build_user_messages(TEXTS[0]), steering=ALL_METHODS | {"trace": True}, max_tokens=1
        )
    assert choice["steering"]["trace"][0]["revis"] == pytest.approx(
        tiny_model.generate_expected(TEXTS[0], [], "middle", ALL_METHODS, 1)[0]["revis"], abs=0.03
    )


@pytest.mark.parametrize("flags", [["--grpc"], ["--scheduler-cls", "other.Scheduler"]])
def test_front_ends_and_classes_that_would_skip_steering_are_refused(tiny_model, flags):
    with pytest.raises(StartError, match="cannot be used with steering"), tiny_model.create_server(*flags):
        pass
