"""Copies the gate values of every token of a scored prompt to the host, not only those of the last."""

from collections.abc import Container

import numpy as np
from torch import Tensor
from vllm.v1.worker.gpu.async_utils import async_copy_to_np
from vllm.v1.worker.gpu.input_batch import InputBatch

from steering_kernels import layout

# By request id: the position of this step's chunk of the prompt, and the chunk's gate values.
type PromptGateValues = dict[str, tuple[int, np.ndarray]]


def copy_prompt_gate_values(
    slots: Container[int], batch: InputBatch, token_state: Tensor
) -> PromptGateValues:
    """Start an asynchronous copy for each request in `batch` whose slot is one of `slots`."""
    chunks = {}
    for index, slot in enumerate(batch.idx_mapping_np.tolist()):
        if slot in slots:
            start, end = batch.query_start_loc_np[index : index + 2].tolist()
            rows = async_copy_to_np(token_state[start:end])[:, : layout.NUM_GATE_VALUES]
            chunks[batch.req_ids[index]] = int(batch.num_computed_prefill_tokens_np[index]), rows
    return chunks
