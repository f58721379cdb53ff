"""Mutation tests: each safeguard is removed from a copy of the source, and its test must then fail."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

SOURCE = Path("server/groundsteer")


class Mutation(NamedTuple):
    source_file: str
    original: str
    replacement: str
    test_file: str
    # For `pytest -k`.
    keyword: str


MUTATIONS = {
    "cache key": Mutation(
        "vllm_adapter/scheduler/scheduler.py",
        "steering and steering.cache_key",
        "False",
        "vllm_adapter/worker/test_exactness.py",
        "generated_blocks",
    ),
    "prompt length in the key": Mutation(
        "vllm_adapter/scheduler/scheduler.py",
        "{cache_key}:{prompt_length}",
        "{cache_key}",
        "vllm_adapter/worker/test_model_runner.py",
        "longer_prompt",
    ),
    "shared prompt blocks": Mutation(
        "vllm_adapter/scheduler/scheduler.py",
        "(prompt_length - 1) // block_size",
        "0",
        "vllm_adapter/worker/test_exactness.py",
        "share_the_prompt",
    ),
    "steering after preemption": Mutation(
        "vllm_adapter/worker/model_runner.py",
        "request.prompt_len - 1",
        "len(request.prefill_token_ids) - 1",
        "vllm_adapter/worker/test_exactness.py",
        "preemption",
    ),
    "slot reset": Mutation(
        "vllm_adapter/worker/model_runner.py",
        "self.host_request_params[slot] = row",
        "self.host_request_params[slot] = row if steering else self.host_request_params[slot]",
        "vllm_adapter/worker/test_exactness.py",
        "hundreds",
    ),
    "slots after an abort": Mutation(
        "vllm_adapter/worker/model_runner.py",
        "steering = get_steering_args(request.sampling_params)",
        "if not (steering := get_steering_args(request.sampling_params)) "
        "and self.req_states.req_id_to_index[request.req_id] in self.methods_by_slot: continue",
        "vllm_adapter/worker/test_exactness.py",
        "aborts",
    ),
    "gate values matched to tokens": Mutation(
        "vllm_adapter/scheduler/scheduler.py",
        "start + len(output.new_token_ids)",
        "start + 2",
        "vllm_adapter/worker/test_exactness.py",
        "hundreds",
    ),
    "image cache after a rejected request": Mutation(
        "vllm_adapter/patches/__init__.py",
        "mm_cache.patch_sender_cache_factory()",
        "pass",
        "vllm_adapter/frontend/test_middleware.py",
        "does_not_corrupt",
    ),
    "chunked prefill": Mutation(
        "vllm_adapter/worker/model_runner.py",
        "request.prompt_len - 1",
        "request.prompt_len - 2",
        "vllm_adapter/worker/test_exactness.py",
        "last_chunk",
    ),
    "a report for each of n": Mutation(
        "steering/outputs.py",
        "self.choices[output.index]",
        "self.choices[0]",
        "vllm_adapter/worker/test_exactness.py",
        "n_samples",
    ),
    "compile cache key": Mutation(
        "vllm_adapter/config.py",
        'capacity.model_dump(mode="json")',
        "{}",
        "vllm_adapter/worker/test_model_runner.py",
        "compile_caches",
    ),
    "second product for LoRA": Mutation(
        "vllm_adapter/worker/lm_head.py",
        " and vllm_config.lora_config is None",
        "",
        "matrix/test_matrix.py",
        "lora and qwen",
    ),
    "second product for FP8": Mutation(
        "vllm_adapter/worker/lm_head.py",
        "return unquantized and",
        "return",
        "matrix/test_matrix.py",
        "fp8 and activations",
    ),
    "unsupported configurations": Mutation(
        "vllm_adapter/worker/model_runner.py",
        "compatibility.check_config(self.vllm_config)",
        "pass",
        "vllm_adapter/worker/test_model_runner.py",
        "cannot_be_exact",
    ),
    "self-test": Mutation(
        "vllm_adapter/frontend/plugin.py",
        "await self_test.run_self_test(client, registry)",
        "pass",
        "vllm_adapter/worker/test_model_runner.py",
        "reach_the_logits",
    ),
    "usage statistics": Mutation(
        "vllm_adapter/config.py",
        '"VLLM_NO_USAGE_STATS", "1"',
        '"VLLM_NO_USAGE_STATS", "0"',
        "vllm_adapter/frontend/test_middleware.py",
        "usage",
    ),
    "body limit": Mutation(
        "vllm_adapter/frontend/middleware.py",
        "body_bytes > self.max_body_bytes",
        "False",
        "vllm_adapter/frontend/test_middleware.py",
        "past_a_limit",
    ),
    "image limit": Mutation(
        "vllm_adapter/launcher.py",
        '{"image": 16}',
        '{"image": 99}',
        "vllm_adapter/frontend/test_middleware.py",
        "past_a_limit",
    ),
    "bodies in memory": Mutation(
        "vllm_adapter/frontend/middleware.py",
        "body_bytes\n            and self.total",
        "False\n            and self.total",
        "vllm_adapter/frontend/test_middleware.py",
        "slow_uploads",
    ),
    "Retry-After": Mutation(
        "vllm_adapter/frontend/middleware.py",
        'message["status"] == 503',
        "False",
        "vllm_adapter/frontend/test_middleware.py",
        "full_queue",
    ),
    "drain": Mutation(
        "vllm_adapter/launcher.py",
        '"shutdown_timeout": 120',
        '"shutdown_timeout": 0',
        "vllm_adapter/frontend/test_middleware.py",
        "sigterm",
    ),
    "dummy runs": Mutation(
        "vllm_adapter/worker/model_runner.py",
        "if dummy_run:",
        "if False:",
        "vllm_adapter/worker/test_model_runner.py",
        "buffers_stay",
    ),
    "beam search": Mutation(
        "api/resolver.py", 'body.get("use_beam_search")', "False", "api/test_routes.py", "bypass"
    ),
    "API key": Mutation(
        "vllm_adapter/frontend/middleware.py",
        "self._check_api_key(headers)",
        "pass",
        "vllm_adapter/frontend/test_middleware.py",
        "key_guards",
    ),
    "private addresses": Mutation(
        "vllm_adapter/patches/media.py",
        "not attempt.is_host_allowed and",
        "False and",
        "vllm_adapter/frontend/test_middleware.py",
        "resolves_to",
    ),
    "public routes buffer no body": Mutation(
        "vllm_adapter/frontend/middleware.py",
        "return await self.app(scope, receive, send_with_retry_after)",
        "scope['headers'] = [(b'authorization', b'Bearer secret')]",
        "vllm_adapter/frontend/test_middleware.py",
        "without_the_key",
    ),
    "URLs in the log": Mutation(
        "vllm_adapter/patches/media.py",
        "except (ValueError, NotImplementedError, EOFError) as error:",
        "except EOFError as error:",
        "vllm_adapter/frontend/test_middleware.py",
        "no_trace_in_the_log",
    ),
    "cached images are copied": Mutation(
        "vllm_adapter/image_io.py",
        "decoded.media.copy()",
        "decoded.media",
        "vllm_adapter/test_image_io.py",
        "equals_uncached",
    ),
    "media UUIDs": Mutation(
        "vllm_adapter/patches/renderers.py",
        "TokenizationLimitMixin, MediaUuidMixin, ",
        "TokenizationLimitMixin, ",
        "vllm_adapter/frontend/test_isolation.py",
        "no_uuid_exposes",
    ),
    "counts in a body": Mutation(
        "vllm_adapter/frontend/middleware.py",
        "json_counter.add_chunk(chunk)",
        "pass",
        "vllm_adapter/frontend/test_body_limits.py",
        "before_it_ends",
    ),
    "sampler tables": Mutation(
        "vllm_adapter/patches/sampling.py",
        "num_tokens > limit",
        "False",
        "vllm_adapter/frontend/test_body_limits.py",
        "sampler",
    ),
    "16-bit images": Mutation(
        "image_codecs.py",
        'image.mode.startswith("I")',
        "False",
        "vllm_adapter/frontend/test_middleware.py",
        "common_image_formats",
    ),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_mutation_matches_the_source_and_selects_a_test(name):
    """This runs in CI, so a rename that outdates a mutation fails at once."""
    mutation = MUTATIONS[name]
    assert (SOURCE / mutation.source_file).read_text().count(mutation.original) == 1
    test_names = re.findall(r"def (test_\w+)", Path("tests", mutation.test_file).read_text())
    assert any(mutation.keyword.split()[0] in test_name for test_name in test_names)


@pytest.mark.matrix
@pytest.mark.parametrize("name", MUTATIONS)
def test_mutation_is_detected(name, tmp_path):
    """The selected tests pass on the unmutated source in their own suite."""
    mutation = MUTATIONS[name]
    path = shutil.copytree(SOURCE, tmp_path / "groundsteer") / mutation.source_file
    path.write_text(path.read_text().replace(mutation.original, mutation.replacement))
    options = "-qx", "-p", "no:cacheprovider", "-m", "", "-k", mutation.keyword
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, f"tests/{mutation.test_file}"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert "1 failed" in result.stdout, result.stdout[-2000:]
