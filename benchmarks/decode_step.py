"""Times a CUDA-graph decode step of a random model shaped like Qwen2.5-VL-7B, with and without steering.

Needs only torch and Triton. Without a GPU it runs two layers eagerly, as a smoke test of the script.

python -m benchmarks.decode_step
"""

import torch
from torch.nn import functional as F

from benchmarks.ops import (
    DTYPE,
    HAS_GPU,
    HIDDEN_SIZE,
    VOCAB_SIZE,
    OpInputs,
    capture_graph,
    create_random_tensor,
    create_timer,
)
from benchmarks.timing import format_quartiles, interleave_trials

NUM_LAYERS = 28 if HAS_GPU else 2
NUM_HEADS, NUM_KV_HEADS, HEAD_DIM = 28, 4, 128
INTERMEDIATE_SIZE, CONTEXT_LENGTH = 18944, 512
METHOD_BY_LAYER = {NUM_LAYERS - 2: "guard", NUM_LAYERS - 1: "revis"}


def create_weight(out_features, in_features):
    """Return a random linear layer's weight, scaled by its fan-in."""
    return create_random_tensor(out_features, in_features, dtype=DTYPE).div_(in_features**0.5)


def create_decode_step(layers, lm_head_weight, kv_cache, op_inputs):
    """Return a function that runs one decode step, unsteered if `op_inputs` is None.

    `kv_cache` is [NUM_LAYERS, 2, batch_size, NUM_KV_HEADS, CONTEXT_LENGTH, HEAD_DIM].
    """
    batch_size = kv_cache.shape[2]
    embeddings = create_random_tensor(batch_size, HIDDEN_SIZE, dtype=DTYPE)
    final_states = torch.empty_like(embeddings)

    def forward():
        hidden_states, residual = embeddings, torch.zeros_like(embeddings)
        for layer_index, (qkv_proj, o_proj, gate_up_proj, down_proj) in enumerate(layers):
            residual = residual + hidden_states
            qkv = F.linear(F.rms_norm(residual, [HIDDEN_SIZE]), qkv_proj)
            query = qkv[:, :HIDDEN_SIZE].view(batch_size, NUM_KV_HEADS, -1, HEAD_DIM)
            attention_output = F.scaled_dot_product_attention(query, *kv_cache[layer_index]).flatten(1)
            residual = residual + F.linear(attention_output, o_proj)
            gate, up = F.linear(F.rms_norm(residual, [HIDDEN_SIZE]), gate_up_proj).chunk(2, 1)
            hidden_states = F.linear(F.silu(gate) * up, down_proj)
            if op_inputs and layer_index in METHOD_BY_LAYER:
                op_inputs.run_gated_add(METHOD_BY_LAYER[layer_index], hidden_states, residual)
        final_states.copy_(F.rms_norm(residual + hidden_states, [HIDDEN_SIZE]))

    run_model = capture_graph(forward) if HAS_GPU else forward

    def run_step():
        """As in vLLM, only the model's forward pass is in the graph."""
        if op_inputs:
            op_inputs.reset_token_state()
        run_model()
        logits = F.linear(final_states, lm_head_weight)
        if op_inputs:
            token_state = op_inputs.token_state.index_select(0, op_inputs.slots)
            op_inputs.run_mgap(logits, final_states, token_state)
            op_inputs.run_rerank(logits, token_state)
            token_state.to("cpu", non_blocking=True)
        logits.argmax(1).to("cpu", non_blocking=True)

    return run_step


def main():
    weight_shapes = (
        ((NUM_HEADS + 2 * NUM_KV_HEADS) * HEAD_DIM, HIDDEN_SIZE),
        (HIDDEN_SIZE, HIDDEN_SIZE),
        (2 * INTERMEDIATE_SIZE, HIDDEN_SIZE),
        (HIDDEN_SIZE, INTERMEDIATE_SIZE),
    )
    layers = [[create_weight(*shape) for shape in weight_shapes] for _ in range(NUM_LAYERS)]
    lm_head_weight = create_weight(VOCAB_SIZE, HIDDEN_SIZE)
    for batch_size in (1, 16, 64):
        kv_cache = create_random_tensor(
            NUM_LAYERS, 2, batch_size, NUM_KV_HEADS, CONTEXT_LENGTH, HEAD_DIM, dtype=DTYPE
        )
        steps = {
            name: create_decode_step(layers, lm_head_weight, kv_cache, op_inputs)
            for name, op_inputs in (("plain", None), ("steered", OpInputs(batch_size)))
        }
        trials = {name: create_timer(step, 20 if HAS_GPU else 1) for name, step in steps.items()}
        times = interleave_trials(trials, 15 if HAS_GPU else 2)
        print(
            f"batch {batch_size}: plain {format_quartiles(times['plain'], 0)} µs; throughput kept "
            f"{format_quartiles(times['plain'] / times['steered'])}"
        )


if __name__ == "__main__":
    main()
