"""Times each op at the shapes of Qwen2.5-VL-7B. Needs only torch and Triton; uses a GPU if there is one.

python -m benchmarks.ops
"""

import time

import torch

from benchmarks.timing import format_quartiles, interleave_trials
from steering_kernels import layout, ops
from steering_kernels.methods import GATES, RESIDUAL_STREAM_METHODS

HAS_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda" if HAS_GPU else "cpu"), torch.bfloat16
HIDDEN_SIZE, VOCAB_SIZE, RANK, STORED_RANK = 3584, 152064, 16, 32
NUM_GUARD_RULES = 5


def create_random_tensor(*shape, dtype=torch.float32):
    """Return a tensor on DEVICE with values uniform in [-1, 1)."""
    return torch.empty(shape, device=DEVICE, dtype=dtype).uniform_(-1, 1)


def create_random_rules(method, num_rules, num_conditions):
    """Return the five rule tensors that `ops.gated_add` takes, for one profile."""
    has_vectors = method in RESIDUAL_STREAM_METHODS
    weight_columns = layout.RERANK_WEIGHT + torch.arange(num_rules, device=DEVICE)[None]
    return (
        create_random_tensor(1, num_rules, num_conditions, HIDDEN_SIZE) / 60,
        create_random_tensor(1, num_rules, num_conditions),
        create_random_tensor(1, num_rules, HIDDEN_SIZE) if has_vectors else None,
        torch.full((1, num_rules), GATES.index(method), device=DEVICE),
        weight_columns * (not has_vectors),
    )


class OpInputs:
    """Worst-case inputs: every gate fires, and each request has different strengths."""

    def __init__(self, batch_size, vocab_size=VOCAB_SIZE):
        self.request_params = torch.tensor([layout.create_disabled_row()] * (batch_size + 1), device=DEVICE)
        enabled_rows = self.request_params[:-1]
        enabled_rows[:, layout.FIRST_POSITION] = 0
        enabled_rows[:, layout.THRESHOLD : layout.ALPHA] = layout.UNSET
        enabled_rows[:, layout.ALPHA : layout.MGAP_LAMBDA] = (
            create_random_tensor(batch_size, layout.MGAP_LAMBDA - layout.ALPHA) / 100
        )
        enabled_rows[:, layout.MGAP_LAMBDA], enabled_rows[:, layout.RANK_STOP] = 1, RANK
        self.token_state = create_random_tensor(batch_size, layout.TOKEN_STATE_WIDTH)
        self.slots = torch.arange(batch_size, device=DEVICE)
        self.query_start_loc = torch.arange(batch_size + 1, device=DEVICE, dtype=torch.int32)
        self.rules = {
            "revis": create_random_rules("revis", 1, 1),
            "guard": create_random_rules("guard", NUM_GUARD_RULES, 2),
        }
        self.logit_deltas = create_random_tensor(1, NUM_GUARD_RULES, vocab_size)
        self.token_groups = torch.full((vocab_size,), layout.WORDS, device=DEVICE, dtype=torch.int8)
        self.basis = torch.linalg.qr(create_random_tensor(HIDDEN_SIZE, STORED_RANK)).Q.T.contiguous()
        self.head_basis = create_random_tensor(STORED_RANK, vocab_size)
        self.reset_token_state()

    def reset_token_state(self):
        ops.init_token_state(
            self.token_state, self.slots, self.query_start_loc, self.slots, self.request_params
        )

    def run_gated_add(self, method, hidden_states, residual):
        ops.gated_add(hidden_states, residual, self.token_state, self.request_params, *self.rules[method])

    def run_rerank(self, logits, token_state=None):
        token_state = self.token_state if token_state is None else token_state
        ops.rerank(logits, token_state, self.request_params, self.logit_deltas, self.token_groups)

    def run_mgap(self, logits, hidden_states, token_state=None):
        token_state = self.token_state if token_state is None else token_state
        ops.mgap(logits, hidden_states, token_state, self.request_params, self.basis, self.head_basis)


def capture_graph(function):
    """Warm up `function`, capture it in a CUDA graph, and return the graph's replay method."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def create_timer(function, num_repeats=50 if HAS_GPU else 1, use_graph=False):
    """Return a trial that measures microseconds per call. Host time is included unless `use_graph`."""

    def call_repeatedly():
        for _ in range(num_repeats):
            function()

    run_calls = capture_graph(call_repeatedly) if use_graph and HAS_GPU else call_repeatedly

    def run_trial(_round_index):
        if HAS_GPU:
            torch.cuda.synchronize()
        start_time = time.perf_counter()
        run_calls()
        if HAS_GPU:
            torch.cuda.synchronize()
        return (time.perf_counter() - start_time) / num_repeats * 1e6

    return run_trial


def benchmark_ops(batch_size, lm_head_weight):
    """Print each op's latency at `batch_size`, and return the inputs used."""
    vocab_size = len(lm_head_weight)
    inputs = OpInputs(batch_size, vocab_size)
    hidden_states = create_random_tensor(batch_size, HIDDEN_SIZE, dtype=DTYPE)
    residual = create_random_tensor(batch_size, HIDDEN_SIZE, dtype=DTYPE)
    logits, basis = create_random_tensor(batch_size, vocab_size, dtype=DTYPE), inputs.basis[:RANK]

    # As in real text, only a few tokens are plausible.
    peaked_logits = logits.clone()
    peaked_logits[:, :8] += 10

    def run_naive_mgap():
        """MGAP as its paper states it, with a second LM head matmul."""
        logprobs, float_states = logits.float().log_softmax(1), hidden_states.float()
        projection = float_states @ basis.T @ basis
        entropy = -(logprobs.exp() * logprobs).sum(1)
        beta = torch.tanh(entropy) * (1 - torch.cosine_similarity(float_states, projection))
        return (float_states - beta[:, None] * projection).to(DTYPE) @ lm_head_weight.T

    # The memory-bandwidth bound: MGAP reads the logits twice, writes them once, and reads W V. A copy reads
    # and writes each float32 element, which moves 8 bytes.
    copy_source = create_random_tensor((3 * logits.nbytes + RANK * vocab_size * 4) // 8)
    copy_target, scalar = torch.empty_like(copy_source), create_random_tensor(1)
    trials = {
        "MGAP": create_timer(lambda: inputs.run_mgap(logits, hidden_states)),
        "MGAP on the device": create_timer(lambda: inputs.run_mgap(logits, hidden_states), use_graph=True),
        "second product": create_timer(run_naive_mgap),
        "MGAP's bytes": create_timer(lambda: copy_target.copy_(copy_source)),
        "bare launch": create_timer(scalar.zero_),
        "REVIS": create_timer(lambda: inputs.run_gated_add("revis", hidden_states, residual), use_graph=True),
        "guard": create_timer(lambda: inputs.run_gated_add("guard", hidden_states, residual), use_graph=True),
        "re-ranking": create_timer(lambda: inputs.run_rerank(peaked_logits), use_graph=True),
    }
    times = interleave_trials(trials, 15 if HAS_GPU else 3)
    lower_bound = torch.tensor(times["MGAP's bytes"]).maximum(torch.tensor(times["bare launch"])).numpy()
    print(
        f"batch {batch_size}: "
        + "; ".join(f"{name} {format_quartiles(values, 1)} µs" for name, values in times.items())
    )
    print(
        f"  second product / MGAP {format_quartiles(times['second product'] / times['MGAP'], 1)}; MGAP / "
        f"floor {format_quartiles(times['MGAP'] / lower_bound, 1)}"
    )
    return inputs


def main(batches=(1, 16, 64, 256), vocabulary=VOCAB_SIZE):
    print(torch.cuda.get_device_name() if HAS_GPU else "CPU: the PyTorch reference implementations")
    lm_head_weight = create_random_tensor(vocabulary, HIDDEN_SIZE, dtype=DTYPE)
    for batch_size in batches:
        inputs = benchmark_ops(batch_size, lm_head_weight)
    profile_tensors = [inputs.basis, inputs.head_basis, inputs.logit_deltas]
    profile_tensors += [tensor for rules in inputs.rules.values() for tensor in rules if tensor is not None]
    print(f"memory a profile: {sum(tensor.nbytes for tensor in profile_tensors) / 1e6:.1f} MB", flush=True)


if __name__ == "__main__":
    main()
