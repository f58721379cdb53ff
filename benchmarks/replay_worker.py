"""A `--worker-extension-cls` for `benchmarks.host_cost`. Importing it instruments the engine process.

The model then generates `CAPTION`, with the claim probe values of a typical one. The processor time of the
forward pass, the LM head and the sampler, which a GPU would take over, is added up in a shared file.
"""

import os
import time
from functools import wraps

import numpy as np
import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.sampler import Sampler

from groundsteer.steering.claims import ABSENT_COLUMN, CLAIM_COLUMN
from groundsteer.vllm_adapter.tokenizer import load_vocabulary
from steering_kernels import layout

CAPTION = (
    " The image shows a kitchen with white walls and a wooden floor. In the middle of the room there is a"
    " long table, which is covered with a red cloth. A man in a blue shirt is standing next to the table, and"
    " he is holding a plate in his left hand. There is a small vase on the shelf behind him. A large window"
    " on the right side lets in plenty of light, so the room looks bright and warm. A dog is lying under the"
    " table, and it appears to be asleep. The overall mood of the scene is calm, and the colors are soft and"
    " natural. Nothing in the picture suggests where it was taken, or when."
)
OBJECTS = "kitchen walls floor room table cloth man shirt plate hand vase bowl shelf window dog".split()
# One retraction in each caption replaces the first by the second.
ABSENT_OBJECT, REPLACEMENT = " vase", " bowl"

model_seconds = np.memmap(os.environ["MODEL_SECONDS_FILE"], np.float64, "r+", shape=1)
load_model, call_sampler = GPUModelRunner.load_model, Sampler.__call__


def count_as_model_time(function):
    @wraps(function)
    def timed_function(*args, **kwargs):
        start = time.thread_time()
        result = function(*args, **kwargs)
        model_seconds[0] += time.thread_time() - start
        return result

    return timed_function


def load_replayed_model(runner, *args, **kwargs):
    from vllm.tokenizers import cached_tokenizer_from_config

    load_model(runner, *args, **kwargs)
    token_texts = load_vocabulary(runner.model_config).token_texts
    tokenizer = cached_tokenizer_from_config(runner.model_config)
    script = torch.tensor(tokenizer.encode(CAPTION * 2, add_special_tokens=False))
    object_ids = torch.tensor([token_texts.index(f" {name}") for name in OBJECTS])
    absent_id, replacement_id = map(token_texts.index, (ABSENT_OBJECT, REPLACEMENT))

    def sample_script(sampler, logits, batch, *args, **kwargs):
        prompt_lengths = torch.from_numpy(runner.req_states.prompt_len.np[batch.idx_mapping_np])
        positions = (batch.positions[batch.logits_indices] + 1 - prompt_lengths).clamp(0, len(script) - 1)
        rows = torch.arange(len(logits))
        logits[rows, script[positions]] += 100
        logits[rows, replacement_id] += 50 * (script[positions] == absent_id)
        if step := getattr(runner, "sampling_step", None):
            input_ids, token_state = batch.input_ids[batch.logits_indices], step.token_state
            token_state[:, CLAIM_COLUMN] = torch.where(torch.isin(input_ids, object_ids), 1, -1)
            token_state[:, ABSENT_COLUMN] = torch.where(input_ids == absent_id, 0.3, -0.3)
            token_state[:, layout.RETRY_GAP] = 0
        return call_sampler(sampler, logits, batch, *args, **kwargs)

    Sampler.__call__ = sample_script
    runner.model.forward = count_as_model_time(runner.model.forward)


GPUModelRunner.load_model = load_replayed_model
GPUModelRunner.sample = count_as_model_time(GPUModelRunner.sample)


class ReplayExtension:
    pass
