"""Steps of several tokens, as with speculative decoding, and requests that vLLM ends with an error."""

import random

import numpy as np
import pytest
from vllm import SamplingParams
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.outputs import LogprobsLists, SamplingMaskLists

from groundsteer.steering.deferred_retraction import StepValues
from groundsteer.steering.retraction import MAX_UNCOMMITTED_TOKENS
from groundsteer.vllm_adapter.scheduler.output_buffer import OutputBuffer
from tests.steering.test_deferred_retraction import TEXTS, create_controller
from tests.steering.test_retraction import create_gate_values


@pytest.mark.parametrize("seed", range(30))
def test_each_token_is_delivered_within_the_limit_with_its_rows(seed):
    rng = random.Random(seed)
    sentence = [" There", " is", *[" a", " dog", " and"] * rng.randrange(30), " a", " rug", "."]
    token_ids = np.array([TEXTS.index(text) for text in (sentence * 60)[:300]])
    buffer, delivered = OutputBuffer(create_controller(999), SamplingParams()), []
    ends = [*range(1, len(token_ids), rng.randrange(1, 7)), len(token_ids)]
    for start, end in zip([0, *ends], ends):
        step_ids = token_ids[start:end]
        step = StepValues(np.array([create_gate_values("") for _ in step_ids]))
        for row, token_id in enumerate(step_ids.tolist()):
            assert buffer.retraction.add_token(token_id, step, row, is_last=False) is None
        output = EngineCoreOutput(
            "0",
            step_ids.tolist(),
            finish_reason=FinishReason.ERROR if end == len(token_ids) else None,
            new_sampling_mask=SamplingMaskLists(step_ids, np.arange(len(step_ids) + 1)),
        )
        delivered += buffer.add_output(output, LogprobsLists(step_ids[:, None], -step_ids[:, None], step_ids))
        assert end - buffer.num_delivered_tokens <= MAX_UNCOMMITTED_TOKENS
    assert [token_id for output, _ in delivered for token_id in output.new_token_ids] == token_ids.tolist()
    assert sum(len(output.routed_experts) for output, _ in delivered[1:]) == len(token_ids)
    assert delivered[-1].output.finish_reason is FinishReason.ERROR
    for output, logprobs in delivered:
        assert [row.logprob_token_ids.item() for row in logprobs] == output.new_token_ids
        assert output.new_sampling_mask.token_ids.tolist() == output.new_token_ids
