"""GPU-only failure modes checked on a CPU, nonlinear LM heads, and errors at start-up."""

import json
import os
import subprocess
import sys
from functools import reduce

import pytest
import torch

from calibration_artifacts.errors import UserError
from groundsteer.steering.capacity import BufferCapacity
from groundsteer.vllm_adapter.config import build_engine_args
from groundsteer.vllm_adapter.worker.compatibility import check_config
from groundsteer.vllm_adapter.worker.lm_head import MgapHead
from steering_kernels import layout
from tests import models
from tests.request_params import create_disabled_params, create_token_state
from tests.servers import Server, StartError


@pytest.fixture(scope="module")
def config(tiny_model):
    from vllm import EngineArgs

    speculative_config = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    return EngineArgs(
        str(tiny_model.model), enforce_eager=True, speculative_config=speculative_config
    ).create_engine_config()


def test_buffers_stay_at_fixed_addresses_and_no_step_syncs_or_runs_the_interpreter(tiny_model, tmp_path):
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.engine_inspection", tiny_model.model, tiny_model.paths[0], tmp_path],
        text=True,
    )
    assert json.loads(next(line for line in output.splitlines() if line.startswith("{"))) == {
        "patched": True,
        "interpreted": [],
        "host_reads": [],
        "buffer_sets": 2,  # one for each steered layer
        "ops_by_method": {
            "mgap": ["init_token_state", "mgap"],
            "guard": ["gated_add", "init_token_state", "rerank"],
        },
        "steered_tokens_before_dummy_run": True,
        "steered_tokens_after_dummy_run": False,
        "used_slots": 0,
    }


def test_the_kernels_compile_for_sm80_and_sm90_without_spilling():
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    rows = json.loads(
        subprocess.check_output([sys.executable, "-m", "benchmarks.compiled", "--json"], env=env)
    )
    assert len(rows) == 10
    assert all(row["spilled_bytes"] == 0 and row["shared_bytes"] <= 48 << 10 for row in rows)
    assert all("128" in row["loads_by_bits"] for row in rows if row["kernel"] != "init_token_state_kernel")


def test_the_same_tokens_with_a_longer_prompt_share_no_steered_block():
    """A request that resumes after preemption looks up its generated blocks too."""
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.request import Request

    from groundsteer.vllm_adapter.scheduler.scheduler import salt_block_hashes

    def compute_block_hashes(prompt_length):
        hasher = get_request_block_hasher(16, sha256)
        request = Request("r", list(range(prompt_length)), SamplingParams(), None, block_hasher=hasher)
        salt_block_hashes(request, "settings", 16)
        request.append_output_token_ids(list(range(prompt_length, 48)))
        return request.block_hashes

    init_none_hash(sha256)
    assert [first == second for first, second in zip(compute_block_hashes(20), compute_block_hashes(25))] == [
        True,
        False,
        False,
    ]


def quantize_rows_to_int8(hidden_states):
    scale = hidden_states.abs().amax(1, keepdim=True).clamp_min(1e-9) / 127
    return (hidden_states / scale).round() * scale


@pytest.mark.parametrize(
    ("project", "may_be_linear", "expected_num_calls"),
    [
        (lambda h, w: (h @ w + 1) * 0.25, True, 0),
        (lambda h, w: 30 * torch.tanh(h @ w / 30), True, 1),
        (lambda h, w: quantize_rows_to_int8(h) @ w, False, 1),
    ],
    ids=["biased and scaled", "soft-capped", "activation-quantized"],
)
def test_only_a_nonlinear_lm_head_is_run_a_second_time(project, may_be_linear, expected_num_calls):
    torch.manual_seed(0)
    weight, hidden_states = torch.randn(32, 99), torch.randn(3, 32)
    basis, calls = torch.linalg.qr(torch.randn(32, 4)).Q.T.contiguous(), []
    head = MgapHead(lambda h: calls.append(1) or project(h, weight), basis, torch.float32, may_be_linear)
    request_params, token_state = create_disabled_params(1), create_token_state([0, -1, 0])
    request_params[0, layout.MGAP_ALPHA :] = torch.tensor([3, 1, 0, 4])
    calls.clear()
    logits = head(project(hidden_states, weight), hidden_states, token_state, request_params)
    beta = token_state[:, layout.BETA, None] * torch.tensor([[1], [0], [1]])
    assert len(calls) == expected_num_calls and beta.sum() > 0
    torch.testing.assert_close(
        logits, project(hidden_states - beta * hidden_states @ basis.T @ basis, weight), atol=1e-4, rtol=1e-4
    )


def test_start_up_fails_when_steering_does_not_reach_the_logits(tiny_model, tmp_path):
    models.create_random_profile(tiny_model.model, {"guard": [1]}, size=0).save(
        path := tmp_path / "inert.safetensors"
    )
    with (
        pytest.raises(
            StartError, match=r"guard of profile inert held open, the logits did not change in prefill"
        ),
        tiny_model.create_server("--profile", path),
    ):
        pass


def test_configuration_that_cannot_be_exact_is_rejected_by_name(tiny_model):
    with (
        pytest.raises(StartError, match="--kv-sharing-fast-prefill cannot be used with steering"),
        tiny_model.create_server("--kv-sharing-fast-prefill"),
    ):
        pass


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("--enable-dbo", {"parallel_config.enable_dbo": True}),
        ("--ubatch-size", {"parallel_config.ubatch_size": 2}),
        (
            "Sequence parallelism",
            {
                "parallel_config.enable_expert_parallel": True,
                "parallel_config.tensor_parallel_size": 2,
                "parallel_config.data_parallel_size": 2,
            },
        ),
        ("--prefill-context-parallel-size", {"parallel_config.prefill_context_parallel_size": 2}),
        ("--enable-batch-sharded-sampling", {"parallel_config.enable_batch_sharded_sampling": True}),
        ("Adaptive verification", {"speculative_config.enable_adaptive_verification": True}),
        ("--kv-transfer-config", {"kv_transfer_config": "a connector"}),
        ("--enable-return-routed-experts", {"aux_output_config.enable_return_routed_experts": True}),
        ("A pooling", {"model_config.runner_type": "pooling"}),
    ],
)
def test_each_unsupported_feature_is_detected_in_vllm_config(config, monkeypatch, name, settings):
    """The fields are set after construction, because vLLM rejects most of them on a CPU."""
    check_config(config)
    for path, value in settings.items():
        *parents, field = path.split(".")
        monkeypatch.setattr(reduce(getattr, parents, config), field, value)
    with pytest.raises(UserError, match=f"{name}.* cannot be used with steering"):
        check_config(config)


def test_compile_caches_are_keyed_by_buffer_capacity(tiny_model, config, monkeypatch):
    keys = {repr(config.compile_factors())}
    for profile in tiny_model.profiles.values():
        engine_args = build_engine_args({}, BufferCapacity.from_profiles([profile]))
        monkeypatch.setattr(config, "additional_config", engine_args["additional_config"])
        keys.add(repr(config.compile_factors()))
    assert len(keys) == 3


def test_profile_for_another_model_is_rejected_at_start_up(tiny_model):
    with (
        pytest.raises(StartError, match=r"middle\.safetensors: it fits .*tiny \(hidden size 64"),
        Server(models.SMOLVLM, "--profile", tiny_model.paths[0]),
    ):
        pass
