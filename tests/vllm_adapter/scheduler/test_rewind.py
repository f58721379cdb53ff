"""The cost of a rollback in vLLM's scheduler, for each kind of KV cache. A script replaces the model."""

from collections import deque

import pytest
import torch
from vllm import EngineArgs, SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, MambaSpec
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from groundsteer.steering.request_args import PLUGIN_KEY, RetractionPolicy, SteeringArgs
from groundsteer.vllm_adapter.scheduler.scheduler import create_scheduler
from groundsteer.vllm_adapter.worker.model_runner import SteeredOutput
from steering_kernels import layout
from tests.steering.test_retraction import DELIMITERS, VOCABULARY, create_gate_values

TEXTS = VOCABULARY.token_texts
PROMPT = [TEXTS.index("A")] * 300
WINDOW, BLOCK_SIZE, RECURRENT_BLOCK_SIZE = 128, 16, 128
# Output positions of a noun. With the prompt, 83, 211 and 339 are the last of a recurrent block.
POSITIONS = (83, 86, 102, 211, 339, 403, 803)
SENTENCE = [" There", " is", " a", " dog", " near", " a", " rug", "."]


@pytest.fixture(scope="module")
def config(tiny_model):
    return EngineArgs(
        str(tiny_model.model), max_model_len=2048, max_num_batched_tokens=2048, language_model_only=True
    ).create_engine_config()


def create_test_scheduler(config, cache, is_async):
    block_size = RECURRENT_BLOCK_SIZE if cache == "recurrent" else BLOCK_SIZE
    config.scheduler_config.async_scheduling = is_async
    config.cache_config.enable_prefix_caching = cache != "uncached"
    config.cache_config.block_size, config.cache_config.num_gpu_blocks = block_size, 400
    spec = AttentionSpec(block_size=block_size, num_kv_heads=1, head_size=8, dtype=torch.float32)
    layers = [FullAttentionManager.layer_config(spec)]
    if cache == "window":
        layers.append(SlidingWindowManager.layer_config(spec, sliding_window=WINDOW))
    if cache == "recurrent":
        state_spec = MambaSpec(block_size=block_size, shapes=((8,),), dtypes=(torch.float32,))
        layers.append(MambaManager.layer_config(state_spec, enable_prefix_caching=True))
    groups = [KVCacheGroup.from_layers({str(index): layer}) for index, layer in enumerate(layers)]
    scheduler = create_scheduler(
        config,
        kv_cache_config=KVCacheConfig(400, [], groups, config.cache_config.prefix_cache_retention_interval),
        structured_output_manager=StructuredOutputManager(config),
        block_size=block_size,
    )
    scheduler.vocabulary, scheduler.delimiters = VOCABULARY, DELIMITERS
    return scheduler


class ScriptedWorker:
    """Generates `script`, or " bowl" in place of a banned token."""

    def __init__(self, scheduler, script):
        self.scheduler, self.script = scheduler, [TEXTS.index(text) for text in script]
        self.token_ids, self.block_ids, self.constraint = [], [], None
        # The tokens that were computed between a rollback and the next sampled token.
        self.num_recomputed_tokens = 0

    def execute_step(self, step):
        constraint, cached = getattr(step, "rewinds", {}).get("0"), step.scheduled_cached_reqs
        for request in step.scheduled_new_reqs:
            self.token_ids, self.block_ids = (
                list(request.prefill_token_ids),
                list(map(list, request.block_ids)),
            )
            start, constraint = (
                request.num_computed_tokens,
                request.sampling_params.extra_args[PLUGIN_KEY].rollback,
            )
        if cached.req_ids:
            start = cached.num_computed_tokens[0]
            for block_ids, new_ids in zip(self.block_ids, cached.new_block_ids[0] or ()):
                block_ids += new_ids
        if constraint:
            del self.token_ids[constraint.num_tokens :]
            self.constraint = constraint
        end = start + step.num_scheduled_tokens["0"]
        self.check_blocks(start, end)
        self.num_recomputed_tokens += end - start if self.constraint else 0
        sampled_ids = []
        if end == len(self.token_ids):
            sampled_ids = [TEXTS.index(" bowl") if self.constraint else self.script[end - len(PROMPT)]]
            self.constraint = None
        gate_values = create_gate_values(TEXTS[self.token_ids[end - 1]])[None]
        self.token_ids += sampled_ids
        return SteeredOutput(
            req_ids=["0"],
            sampled_token_ids=[sampled_ids],
            gate_values=gate_values,
            gate_value_offsets={"0": 0},
        )

    def check_blocks(self, start, end):
        """Positions `start` to `end` read only blocks that the request holds, and rewrite no hashed one."""
        for manager, block_ids in zip(
            self.scheduler.kv_cache_manager.coordinator.single_type_managers, self.block_ids
        ):
            if not isinstance(manager, MambaManager):
                first_position = (
                    max(0, start - WINDOW + 1) if isinstance(manager, SlidingWindowManager) else 0
                )
                indices = slice(first_position // manager.block_size, (end - 1) // manager.block_size + 1)
                assert [block.block_id for block in manager.req_to_blocks["0"][indices]] == block_ids[indices]
                assert 0 not in block_ids[indices]
                if self.constraint and self.scheduler.can_rewind:
                    assert not any(
                        block.block_hash
                        for block in manager.req_to_blocks["0"][start // manager.block_size :]
                    )


def generate_with_one_retraction(scheduler, position):
    """Retract the word at `position`, check the delivered text, and return the request and the worker."""
    script = (SENTENCE * 200)[: position + 40]
    script[position] = " vase"
    steering = SteeringArgs(tuple(layout.create_disabled_row()), "", None, RetractionPolicy(0.5, 1), False)
    params = SamplingParams(max_tokens=position + 30, extra_args={PLUGIN_KEY: steering})
    init_none_hash(sha256)
    hasher = get_request_block_hasher(scheduler.hash_block_size, sha256, 0)
    is_cached = scheduler.cache_config.enable_prefix_caching
    scheduler.add_request(
        request := Request("0", PROMPT, params, None, block_hasher=hasher if is_cached else None)
    )
    worker, in_flight, delivered_ids = ScriptedWorker(scheduler, script), deque(), []
    while not request.is_finished():
        if (step := scheduler.schedule()).total_num_scheduled_tokens:
            in_flight.append((step, worker.execute_step(step)))
        if (
            len(in_flight) > scheduler.scheduler_config.async_scheduling
            or not step.total_num_scheduled_tokens
        ):
            for batch in scheduler.update_from_output(*in_flight.popleft()).values():
                delivered_ids += [token_id for output in batch.outputs for token_id in output.new_token_ids]
    script[position] = " bowl"
    assert [TEXTS[token_id] for token_id in delivered_ids] == script[: position + 30]
    return request, worker


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("cache", ["full", "window", "uncached"])
def test_attention_cache_recomputes_one_token(config, cache, is_async):
    for position in POSITIONS:
        scheduler = create_test_scheduler(config, cache, is_async)
        request, worker = generate_with_one_retraction(scheduler, position)
        assert (worker.num_recomputed_tokens, request.num_preemptions) == (1, 0)
        assert not (scheduler.rewind_limits or scheduler.unsent_rewinds or scheduler.output_buffers)


@pytest.mark.parametrize("is_async", [False, True])
def test_recurrent_state_recomputes_at_most_one_block(config, is_async):
    for position in POSITIONS:
        _, worker = generate_with_one_retraction(
            create_test_scheduler(config, "recurrent", is_async), position
        )
        assert worker.num_recomputed_tokens == (len(PROMPT) + position - 1) % RECURRENT_BLOCK_SIZE + 1


@pytest.mark.parametrize("is_async", [False, True])
def test_finished_request_leaves_all_its_full_blocks_in_the_prefix_cache(config, is_async):
    scheduler = create_test_scheduler(config, "full", is_async)
    request, _ = generate_with_one_retraction(scheduler, 83)
    next_turn = Request(
        "1", [*request.all_token_ids, 0], SamplingParams(), None, block_hasher=request._block_hasher
    )
    num_cached_tokens = scheduler.kv_cache_manager.get_computed_blocks(next_turn)[1]
    assert num_cached_tokens == (request.num_tokens - 1) // BLOCK_SIZE * BLOCK_SIZE
