"""Each op's reference implementation and Triton kernel, against the formulas in float64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.compiled import record_launches
from steering_kernels import gated_add_triton, layout, mgap_triton, ops, reference, rerank_triton
from tests.request_params import create_disabled_params, create_token_state

HAS_GPU = torch.cuda.is_available()
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}
deterministic_examples = settings(derandomize=True, deadline=None, max_examples=40, database=None)


@pytest.fixture(params=["reference", "triton"])
def run_op(request):
    """A function that runs an op in place on CPU tensors. Without a GPU, Triton runs in its interpreter."""

    def call_op(name, *tensors):
        triton_modules = {"mgap": mgap_triton, "rerank": rerank_triton}
        module = reference if request.param == "reference" else triton_modules.get(name, gated_add_triton)
        device_tensors = [
            tensor.cuda() if tensor is not None and HAS_GPU and module is not reference else tensor
            for tensor in tensors
        ]
        getattr(module, name)(*device_tensors)
        for original, result in zip(tensors, device_tensors):
            if original is not result:
                original.copy_(result)

    return call_op


def create_gated_add_args(num_tokens, hidden_size, dtype, scale=1.0):
    torch.manual_seed(num_tokens * hidden_size)
    request_params = create_disabled_params(num_tokens)
    request_params[:-1, layout.PROFILE] = torch.randint(2, (num_tokens,))
    request_params[:-1, layout.ALPHA : layout.ALPHA + 3] = torch.randn(num_tokens, 3) * (
        torch.rand(num_tokens, 3) > 0.2
    )
    request_params[:-1, layout.THRESHOLD : layout.THRESHOLD + 3] = (torch.randn(num_tokens, 3) * 0.05).where(
        torch.rand(num_tokens, 3) > 0.2, math.inf
    )
    slots = torch.randperm(num_tokens).where(torch.arange(num_tokens) % 4 != 3, -1)
    hidden_states, residual = (torch.randn(2, num_tokens, hidden_size) * scale).to(dtype)
    gates, offsets = torch.randn(2, 3, 2, hidden_size) / hidden_size**0.5, torch.randn(2, 3, 2) * 0.02 + 0.03
    steering_vectors = torch.randn(2, 3, hidden_size) * scale / 4
    gate_indices = torch.tensor([[0, 1, 1], [2, 1, 0]])
    offsets[1, 2], steering_vectors[1, 2] = -math.inf, 0
    # Rule 1 of each profile is a re-ranking rule: it has a weight column and no steering vector.
    weight_columns = torch.tensor([[0, layout.RERANK_WEIGHT, 0], [0, layout.RERANK_WEIGHT + 1, 0]])
    steering_vectors[:, 1] = 0
    return [
        hidden_states,
        residual,
        create_token_state(slots),
        request_params,
        gates,
        offsets,
        steering_vectors,
        gate_indices,
        weight_columns,
    ]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("num_tokens", "hidden_size", "scale"), [(1, 7, 1), (13, 577, 1), (9, 100, 8000), (5, 3584, 30)]
)
@pytest.mark.parametrize(("has_residual", "has_vectors"), [(True, True), (False, True), (True, False)])
def test_gated_add_matches_the_formula(
    run_op, dtype, num_tokens, hidden_size, scale, has_residual, has_vectors
):
    (
        hidden_states,
        residual,
        token_state,
        request_params,
        gates,
        offsets,
        steering_vectors,
        gate_indices,
        weight_columns,
    ) = create_gated_add_args(num_tokens, hidden_size, dtype, scale)
    residual, original = residual if has_residual else None, hidden_states.clone()
    rules = gates, offsets, steering_vectors if has_vectors else None, gate_indices, weight_columns
    steering_vectors *= has_vectors
    run_op("gated_add", hidden_states, residual, token_state, request_params, *rules)
    for token, slot in enumerate(token_state[:, layout.SLOT].long().tolist()):
        residual_stream = original[token].double() + (residual[token].double() if has_residual else 0)
        expected, profile, risks = original[token].double(), int(request_params[slot, layout.PROFILE]), {}
        weights = torch.zeros(layout.TOKEN_STATE_WIDTH)
        for rule, gate_index in enumerate(gate_indices[profile].tolist()):
            scores = (
                gates[profile, rule].double() @ residual_stream / residual_stream.norm()
                + offsets[profile, rule]
            )
            if request_params[slot, layout.THRESHOLD + gate_index] < math.inf and scores.min() > -math.inf:
                risks[gate_index] = max(risks.get(gate_index, -1), float(scores.min().clamp(-1, 1)))
                if scores.min() > request_params[slot, layout.THRESHOLD + gate_index]:
                    expected = (
                        expected
                        + request_params[slot, layout.ALPHA + gate_index]
                        * steering_vectors[profile, rule].double()
                    )
                    weights[weight_columns[profile, rule]] = (
                        request_params[slot, layout.ALPHA + gate_index] / residual_stream.norm()
                    )
        if torch.equal(expected, original[token].double()):
            assert torch.equal(hidden_states[token].view(torch.uint8), original[token].view(torch.uint8))
        torch.testing.assert_close(
            hidden_states[token].double(), expected, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype] * scale
        )
        for gate_index, risk in risks.items():
            assert token_state[token, layout.RISK + gate_index] == pytest.approx(risk, abs=1e-5)
        torch.testing.assert_close(
            token_state[token, layout.RERANK_WEIGHT :], weights[layout.RERANK_WEIGHT :], rtol=1e-4, atol=0
        )


def test_gated_add_saturates_and_scores_a_zero_state_as_finite(run_op):
    hidden_states = torch.tensor([[6e4] * 8, [0.0] * 8], dtype=torch.float16)
    request_params = create_disabled_params(1)
    request_params[0, layout.THRESHOLD] = -1
    request_params[0, layout.ALPHA] = 10
    token_state = create_token_state([0, 0])
    rules = (
        torch.ones(1, 1, 1, 8) / 8,
        torch.zeros(1, 1, 1),
        torch.full((1, 1, 8), 1e4),
        *torch.zeros(2, 1, 1).long(),
    )
    run_op("gated_add", hidden_states, None, token_state, request_params, *rules)
    assert (hidden_states == 65504).all() and token_state[1, layout.RISK] == 0


def test_slots_are_assigned_only_from_the_last_prompt_position(run_op):
    request_params, token_state = create_disabled_params(4), torch.rand(310, layout.TOKEN_STATE_WIDTH)
    request_params[[3, 0], layout.FIRST_POSITION] = torch.tensor([298.0, 4.0])
    positions = torch.tensor([*range(300), 9, 10, 7, *[99] * 7])
    run_op(
        "init_token_state",
        token_state,
        torch.tensor([3, 1, 0]),
        torch.tensor([0, 300, 302, 303]).int(),
        positions,
        request_params,
    )
    assert token_state[:, layout.SLOT].tolist() == [-1] * 298 + [3, 3, -1, -1, 0] + [-1] * 7
    assert token_state.equal(create_token_state(token_state[:, layout.SLOT]))


def test_slots_are_assigned_in_a_decode_only_batch(run_op):
    request_params, token_state = create_disabled_params(4), torch.rand(3, layout.TOKEN_STATE_WIDTH)
    request_params[[3, 0], layout.FIRST_POSITION] = torch.tensor([8.0, 4.0])
    slots, query_start_loc = torch.tensor([3, 1, 0]).int(), torch.arange(4).int()
    run_op("init_token_state", token_state, slots, query_start_loc, torch.tensor([7, 9, 4]), request_params)
    assert token_state.equal(create_token_state([-1, -1, 0]))


def create_rerank_args(num_rows, vocab_size, dtype, seed=0):
    torch.manual_seed(seed)
    request_params = create_disabled_params(num_rows)
    token_groups = torch.randint(2, (vocab_size,)).to(torch.int8) * layout.WORDS
    request_params[:-1, layout.PROFILE], token_groups[:4] = torch.randint(2, (num_rows,)), layout.ANSWERS
    logits = torch.zeros(num_rows, vocab_size + 3, dtype=dtype)[:, :vocab_size].copy_(
        torch.randn(num_rows, vocab_size) * 2
    )
    logits[::3, 0], logits[:, 1], logits[:, 7] = 9, -math.inf, -math.inf
    token_state = create_token_state(torch.arange(num_rows).where(torch.arange(num_rows) % 5 != 4, -1))
    token_state[:, layout.RERANK_WEIGHT :][:, :3] = (
        torch.randn(num_rows, 3) * (torch.rand(num_rows, 3) > 0.4) * (token_state[:, :1] >= 0)
    )
    return [logits, token_state, request_params, torch.randn(2, 3, vocab_size) * 3, token_groups]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("num_rows", "vocab_size"), [(1, 9), (24, 300), (9, 9001), (4, 152064)])
def test_rerank_matches_the_formula(run_op, dtype, num_rows, vocab_size):
    logits, token_state, request_params, logit_deltas, token_groups = args = create_rerank_args(
        num_rows, vocab_size, dtype
    )
    original = logits.clone()
    run_op("rerank", *args)
    assert num_rows == 1 or not logits.equal(original)
    for row, slot in enumerate(token_state[:, layout.SLOT].long().tolist()):
        original_row, top_token = original[row].double(), int(original[row].argmax())
        deltas = (
            token_state[row, layout.RERANK_WEIGHT :][:3]
            @ logit_deltas[int(request_params[slot, layout.PROFILE])]
        )
        in_group = (token_groups == token_groups[top_token]) & (
            (original_row >= original_row[top_token] - math.log(10)) | (token_groups == layout.ANSWERS)
        )
        expected = original_row.clone()
        expected[in_group] = (original_row + deltas)[in_group].log_softmax(0) + original_row[
            in_group
        ].logsumexp(0)
        if token_groups[top_token] == layout.UNGROUPED or not in_group[expected.argmax()]:
            expected = original_row
        torch.testing.assert_close(
            logits[row].double(), expected, rtol=TOLERANCES[dtype], atol=10 * TOLERANCES[dtype]
        )
        assert logits[row][~in_group].equal(original[row][~in_group])
        assert token_state[row, layout.ARGMAX_CHANGED] == (int(expected.argmax()) != top_token)


@deterministic_examples
@given(st.integers(0, 10**6), st.sampled_from([1, 30, 1e4]))
def test_rerank_preserves_the_top_group_and_implausible_tokens_at_any_strength(seed, strength):
    logits, token_state, request_params, logit_deltas, token_groups = create_rerank_args(
        12, 60, torch.float32, seed
    )
    original_probs = logits.softmax(1)
    ops.rerank(logits, token_state, request_params, logit_deltas * strength, token_groups)
    steered_probs = logits.softmax(1)
    assert token_groups[steered_probs.argmax(1)].equal(token_groups[original_probs.argmax(1)])
    implausible = (original_probs < original_probs.amax(1, True) / 10.01) & (token_groups != layout.ANSWERS)
    unchanged = (
        implausible
        | (token_groups != token_groups[original_probs.argmax(1), None])
        | (token_groups == layout.UNGROUPED)
    )
    torch.testing.assert_close(steered_probs[unchanged], original_probs[unchanged], rtol=1e-4, atol=0)


def test_unconstrained_rerank_applies_to_every_token(run_op):
    logits, token_state, request_params, logit_deltas, _ = create_rerank_args(1, 20, torch.float32)
    request_params[0, layout.UNCONSTRAINED] = 1
    request_params[0, layout.PROFILE] = 0
    token_state[0, layout.RERANK_WEIGHT :] = 0
    token_state[0, layout.RERANK_WEIGHT], expected = 1, (logits + logit_deltas[0, 0]).softmax(1)
    run_op("rerank", logits, token_state, request_params, logit_deltas, torch.zeros(20, dtype=torch.int8))
    torch.testing.assert_close(logits.softmax(1), expected)


@pytest.mark.parametrize("first_logit", [-math.inf, -1e4, -95, -80, -55, 0, 40, 1e4])
def test_entropy_is_accurate_for_any_first_logit(first_logit):
    logits = torch.randn(3, 5000, generator=torch.Generator().manual_seed(0)) * 3
    logits[1, 0] = first_logit
    expected = torch.special.entr(logits.double().softmax(1)).sum(1)
    torch.testing.assert_close(reference.compute_entropy(logits).double(), expected, atol=2e-5, rtol=0)


def create_mgap_args(num_rows, hidden_size, vocab_size, dtype, scale=1.0):
    """Return the op's arguments, and the LM head weight that produced the logits."""
    torch.manual_seed(num_rows + vocab_size)
    num_ranks = min(hidden_size, 21)
    basis = torch.cat(
        [torch.linalg.qr(torch.randn(hidden_size, hidden_size)).Q[:num_ranks] for _ in range(2)]
    )
    lm_head_weight = torch.randn(vocab_size, hidden_size) * 3 / hidden_size**0.5 / scale
    hidden_states = (torch.randn(num_rows, hidden_size) * scale).to(dtype)
    request_params = create_disabled_params(num_rows)
    request_params[:-1, layout.MGAP_ALPHA] = torch.randn(num_rows) * 3 * (torch.arange(num_rows) % 5 != 4)
    request_params[:-1, layout.MGAP_LAMBDA] = torch.rand(num_rows)
    request_params[:-1, layout.RANK_START] = torch.randint(2, (num_rows,)) * num_ranks
    request_params[:-1, layout.RANK_STOP] = request_params[:-1, layout.RANK_START] + torch.randint(
        1, num_ranks, (num_rows,)
    )
    slots = torch.arange(num_rows).where(torch.arange(num_rows) % 4 != 3, -1)
    # A non-contiguous view, as vLLM returns after slicing off the vocabulary padding.
    logits = torch.zeros(num_rows, vocab_size + 3, dtype=dtype)[:, :vocab_size].copy_(
        hidden_states.float() @ lm_head_weight.T
    )
    return [
        logits,
        hidden_states,
        create_token_state(slots),
        request_params,
        basis,
        (basis @ lm_head_weight.T).contiguous(),
    ], lm_head_weight


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("num_rows", "hidden_size", "vocab_size", "scale"),
    [(1, 5, 3, 1), (19, 67, 1001, 1), (5, 130, 17001, 9000)],
)
@pytest.mark.parametrize("updates_logits", [True, False])
def test_mgap_matches_a_second_lm_head_matmul(
    run_op, dtype, num_rows, hidden_size, vocab_size, scale, updates_logits
):
    (logits, hidden_states, token_state, request_params, basis, head_basis), lm_head_weight = (
        create_mgap_args(num_rows, hidden_size, vocab_size, dtype, scale)
    )
    logits[:, 1] = logits[:, 16384:] = -math.inf
    original_logits, original_states = logits.clone(), hidden_states.clone()
    run_op(
        "mgap",
        logits,
        hidden_states,
        token_state,
        request_params,
        basis,
        head_basis if updates_logits else None,
    )
    result, original = (logits, original_logits) if updates_logits else (hidden_states, original_states)
    for row, slot in enumerate(token_state[:, layout.SLOT].long().tolist()):
        alpha, lambda_, rank_start, rank_stop = request_params[slot, layout.MGAP_ALPHA :].tolist()
        if not alpha:
            assert torch.equal(result[row].view(torch.uint8), original[row].view(torch.uint8))
        if slot < 0:
            continue
        hidden_state, row_basis = (
            original_states[row].double(),
            basis[int(rank_start) : int(rank_stop)].double(),
        )
        projection, entropy = (
            row_basis.T @ row_basis @ hidden_state,
            torch.special.entr(original_logits[row].double().softmax(0)).sum(),
        )
        delta = 1 - torch.cosine_similarity(hidden_state, projection, dim=0)
        beta = alpha * torch.tanh(lambda_ * entropy) * delta
        assert token_state[row, layout.ENTROPY : layout.BETA + 1].tolist() == pytest.approx(
            torch.stack([entropy, delta, beta]).tolist(), abs=2e-4
        )
        expected = original[row].double() - beta * (
            lm_head_weight.double() @ projection if updates_logits else projection
        )
        tolerance = max(TOLERANCES[dtype], 1e-4)
        torch.testing.assert_close(
            result[row].double(), expected, rtol=tolerance, atol=tolerance * (1 if updates_logits else scale)
        )


@pytest.mark.parametrize("lambda_", [0, 1e30])
def test_mgap_is_finite_for_extreme_inputs(run_op, lambda_):
    (logits, hidden_states, token_state, request_params, basis, head_basis), _ = create_mgap_args(
        3, 32, 50, torch.float16
    )
    request_params[:-1, layout.MGAP_ALPHA], request_params[:-1, layout.MGAP_LAMBDA] = -10, lambda_
    hidden_states[0], hidden_states[1], logits[2, 0] = 0, 6e4, 6e4
    run_op("mgap", logits, hidden_states, token_state, request_params, basis, head_basis)
    assert logits.isfinite().all() and token_state.isfinite().all()


def steer_with_mgap(seed, alpha, rank):
    """Return a random hidden state, its steered value, the basis and β."""
    torch.manual_seed(seed)
    basis = torch.linalg.qr(torch.randn(24, rank)).Q.T.contiguous()
    request_params = create_disabled_params(1)
    token_state = create_token_state([0])
    request_params[0, layout.MGAP_ALPHA :] = torch.tensor([alpha, 5, 0, rank])
    original = torch.randn(1, 24)
    ops.mgap(torch.randn(1, 40), steered := original.clone(), token_state, request_params, basis, None)
    return original[0], steered[0], basis, float(token_state[0, layout.BETA])


@deterministic_examples
@given(st.integers(0, 10**6), st.floats(-10, 10), st.integers(1, 24))
def test_mgap_update_is_bounded_and_lies_in_the_subspace(seed, alpha, rank):
    original, steered, basis, _ = steer_with_mgap(seed, alpha, rank)
    assert (steered - original).norm() <= abs(alpha) * original.norm() / 4 + 1e-5
    torch.testing.assert_close(
        steered - basis.T @ basis @ steered, original - basis.T @ basis @ original, atol=1e-4, rtol=0
    )


@deterministic_examples
@given(st.integers(0, 10**6), st.floats(0.05, 1), st.integers(1, 20))
def test_mgap_reduces_an_error_that_is_parallel_to_the_projection(seed, alpha, rank):
    original, steered, basis, beta = steer_with_mgap(seed, alpha, rank)
    target = original - 0.6 * basis.T @ basis @ original
    assert 0 < beta < 1.2
    assert (steered - target).norm() < (original - target).norm()


def test_op_schemas_declare_mutated_arguments():
    test_utils = ("test_schema", "test_faketensor")
    torch.library.opcheck(ops.gated_add, create_gated_add_args(5, 16, torch.float32), test_utils=test_utils)
    torch.library.opcheck(ops.rerank, create_rerank_args(5, 40, torch.float32), test_utils=test_utils)
    torch.library.opcheck(ops.mgap, create_mgap_args(5, 16, 40, torch.float32)[0], test_utils=test_utils)


def test_kernel_launches_read_no_tensor_data_on_the_host():
    """`record_launches` passes meta tensors, so any read of tensor data on the host raises."""
    assert len(list(record_launches(torch.bfloat16))) == 5


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize("op_name", ["gated_add", "mgap"])
def test_captured_graph_reads_updated_token_state_without_a_sync(op_name):
    args = (
        create_gated_add_args(16, 576, torch.float32)
        if op_name == "gated_add"
        else create_mgap_args(16, 576, 9000, torch.float32)[0]
    )
    device_args = [tensor if tensor is None else tensor.cuda() for tensor in args]
    device_args[2][:, layout.SLOT] = -1
    op, graph = getattr(ops, op_name), torch.cuda.CUDAGraph()
    op(*device_args)
    torch.cuda.set_sync_debug_mode("error")
    op(*device_args)
    torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        op(*device_args)
    device_args[2].copy_(args[2])
    graph.replay()
    original = args[0].clone()
    op(*args)
    assert not torch.equal(original, args[0])
    torch.testing.assert_close(device_args[0].cpu(), args[0], atol=1e-3, rtol=1e-3)
