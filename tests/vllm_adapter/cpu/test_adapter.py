"""Compares the adapter's functions with vLLM's kernels, which run in Triton's interpreter."""

import importlib.metadata
import os

import pytest
import torch

from groundsteer.vllm_adapter import cpu

if os.environ[cpu.ADAPTER_ENV_VAR] != "1":
    pytest.skip("the CPU adapter is disabled", allow_module_level=True)

from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.gpu import input_batch, structured_outputs
from vllm.v1.worker.gpu.sample import bad_words, gumbel, logit_bias, logprob, min_p, penalties

from groundsteer.vllm_adapter.cpu import input_kernels, sampling

SEEDS = range(4)


def sample_ints(low, high, *shape, dtype=torch.int32):
    return torch.randint(low, high, shape, dtype=dtype)


def assert_matches_vllm(replacement, vllm_module, *args, **kwargs):
    """Compare with the function of the same name in `vllm_module`: return values and in-place updates."""
    results = []
    for function in (replacement, getattr(vllm_module, replacement.__name__)):
        copies = [arg.clone() if torch.is_tensor(arg) else arg for arg in args]
        results.append((function(*copies, **kwargs), [arg for arg in copies if torch.is_tensor(arg)]))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("seed", SEEDS)
def test_input_kernels_match_vllm(seed):
    torch.manual_seed(seed)
    idx_mapping, query_lens = torch.randperm(8)[:5], sample_ints(3, 7, 5)
    query_start_loc, cu_num_logits = (
        torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
        for counts in (query_lens, sample_ints(1, 4, 5))
    )
    all_token_ids = sample_ints(0, 50, 8, 40)
    num_computed, prefill_len = sample_ints(0, 20, 8), sample_ints(1, 22, 8)
    input_ids, seq_lens = sample_ints(0, 50, 40), num_computed[idx_mapping] + query_lens
    last_sampled, draft_tokens = sample_ints(0, 50, 8, 1).long(), sample_ints(0, 50, 8, 2).long()

    args = input_ids, sample_ints(0, 9, 2, 8), idx_mapping, query_start_loc, all_token_ids, prefill_len
    assert_matches_vllm(input_kernels.prepare_prefill_inputs, input_batch, *args, num_computed)

    args = idx_mapping, query_start_loc, num_computed, input_ids.long(), sample_ints(0, 9, 8)
    assert_matches_vllm(input_kernels.prepare_pos_seq_lens, input_batch, *args)

    args = input_ids, idx_mapping, last_sampled, query_start_loc, seq_lens, prefill_len, draft_tokens
    args += cu_num_logits, int(cu_num_logits[-1])
    assert_matches_vllm(input_kernels.combine_sampled_and_draft_tokens, input_batch, *args)

    for single_token in (False, True):
        args = sample_ints(1, 3, 5), seq_lens, cu_num_logits, idx_mapping, prefill_len, single_token
        assert_matches_vllm(input_kernels.get_num_sampled_and_rejected, input_batch, *args)

    idx_mapping[2] = -1
    sampler_output = sample_ints(0, 50, 5, 3).long(), sample_ints(0, 4, 5), sample_ints(0, 2, 5)
    args = idx_mapping, num_computed, last_sampled, sample_ints(0, 2, 8, 50), *sampler_output
    args += query_start_loc, all_token_ids, prefill_len, draft_tokens[:5], draft_tokens
    assert_matches_vllm(input_kernels.post_update, input_batch, *args)


@pytest.mark.parametrize("seed", SEEDS)
def test_sampling_kernels_match_vllm(seed):
    torch.manual_seed(seed)
    logits, idx_mapping = 4**seed * torch.randn(6, 1500), torch.tensor([3, 3, 0, 1, 2, 4])
    temperature = torch.tensor([0, 1, 0.7, 2, 1.0])
    seeds = sample_ints(-(2**62), 2**62, 5, dtype=torch.int64)
    # `thinking_token_budget` forces a token with this logit.
    args = (
        logits.index_put((torch.tensor(0), torch.tensor(7)), torch.tensor(1e9)),
        idx_mapping,
        temperature,
        seeds,
        sample_ints(0, 999, 6).long(),
        False,
        False,
    )
    assert_matches_vllm(sampling.gumbel_sample, gumbel, *args, use_fp64=False)
    assert_matches_vllm(sampling.apply_temperature, gumbel, logits, idx_mapping, temperature)
    assert_matches_vllm(sampling.apply_min_p, min_p, logits, idx_mapping, temperature / 9)
    assert_matches_vllm(sampling.compute_token_logprobs, logprob, logits, sample_ints(0, 1500, 6, 3))

    token_counts = sample_ints(0, 2**30, 5, 47), sample_ints(0, 3, 5, 1500)
    penalty_values = 1 + torch.rand(5), torch.randn(5), torch.randn(5)
    args = logits, idx_mapping, sample_ints(0, 1500, 6), torch.tensor([0, 1, 0, 0, 0, 0]).int()
    assert_matches_vllm(sampling.apply_penalties, penalties, *args, *penalty_values, *token_counts)

    history = sample_ints(0, 1500, 5, 40), sample_ints(1, 20, 5), sample_ints(20, 41, 5)
    assert_matches_vllm(sampling.bincount, penalties, idx_mapping[1:4], *history, *token_counts, 40)


@pytest.mark.parametrize("seed", SEEDS)
def test_logit_bias_matches_vllm(seed):
    torch.manual_seed(seed)
    idx_mapping, positions = torch.arange(12), sample_ints(0, 9, 12).long()
    token_ids = torch.rand(12, 50).argsort(1)[:, :4].int().contiguous()
    allowed_counts, bias_counts, stop_counts = sample_ints(0, 5, 3, 12)
    args = torch.randn(12, 50), idx_mapping, positions, allowed_counts, token_ids, bias_counts, token_ids
    args += torch.randn(12, 4), sample_ints(0, 20, 12), stop_counts, sample_ints(0, 2, 12), token_ids
    assert_matches_vllm(sampling.apply_logit_bias, logit_bias, *args, bool(seed % 2))


@pytest.mark.parametrize("seed", range(20))
def test_top_k_and_top_p_match_vllm(seed):
    torch.manual_seed(seed)
    logits = torch.randn(9, 1500) * 10 * torch.rand(9, 1)
    logits[0, 3:] = -torch.inf
    k, p = torch.tensor([1, 40, 1500] * 3), torch.tensor([0.01, 0.9, 1]).repeat_interleave(3)
    for limits in ((k, p), (k, None), (None, p)):
        # At p = 1, vLLM also masks tokens whose probability underflows.
        actual = sampling.apply_top_k_top_p(logits.clone(), *limits)
        torch.testing.assert_close(
            actual.softmax(1), apply_top_k_top_p_pytorch(logits.clone(), *limits).softmax(1)
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_bad_words_match_vllm(seed):
    torch.manual_seed(seed)
    idx_mapping, local_pos = torch.tensor([2, 2, 2, 0, 1, 3]), torch.tensor([0, 1, 2, 0, 0, 0]).int()
    word_offsets, num_words = torch.tensor([[0, 1, 3, 5, 8, 12]] * 4).int(), torch.tensor([5, 0, 5, 4]).int()
    prompt_len, total_len = torch.tensor([4, 4, 4, 4]).int(), torch.tensor([4, 9, 6, 12]).int()
    words = sample_ints(0, 3, 4, 16), word_offsets, num_words
    history = sample_ints(0, 3, 4, 20), prompt_len, total_len
    args = torch.randn(6, 3), idx_mapping, *words, *history, sample_ints(0, 3, 6), local_pos, 5
    assert_matches_vllm(sampling.apply_bad_words, bad_words, *args)


@pytest.mark.parametrize("vocab_size", [1500, 8200])
def test_grammar_bitmask_matches_vllm(vocab_size):
    torch.manual_seed(0)
    actual, cu_num_logits = torch.randn(5, vocab_size), torch.tensor([0, 2, 4, 5]).int()
    # Two masks per request. The last request has one row of logits, and the middle one has no grammar.
    logits_indices = torch.tensor([4, 5, 0, 1]).int()
    bitmask = sample_ints(-(2**31), 2**31, 4, -(-vocab_size // 32))
    expected = actual.clone()
    args = vocab_size, logits_indices, cu_num_logits, bitmask, bitmask.stride(0), vocab_size
    sampling.apply_grammar_bitmask(actual, *args, MASK_STRIDE=2)
    structured_outputs._apply_grammar_bitmask_kernel[4, 2](expected, *args, MASK_STRIDE=2)
    assert actual.equal(expected) and actual.isinf().any(1).tolist() == [True, True, False, False, True]


@pytest.mark.parametrize(
    ("version", "has_gpu", "expected"),
    [("0.36.0", False, True), ("0.36.0", True, False), ("0.36.0+cpu", False, False)],
)
def test_adapter_is_disabled_with_a_gpu_or_a_cpu_build(monkeypatch, version, has_gpu, expected):
    monkeypatch.delenv(cpu.ADAPTER_ENV_VAR)
    assert cpu.platform_plugin() is None
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    monkeypatch.setattr(cpu, "_has_gpu", lambda: has_gpu)
    assert cpu.activate_if_needed() == bool(cpu.platform_plugin()) == expected
