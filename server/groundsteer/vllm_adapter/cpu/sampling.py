"""The sampler's kernels in PyTorch and NumPy. Signatures and shapes are those of vLLM's.

`logits` is [num_logits, vocab_size], and `expanded_idx_mapping` gives each row's request slot.
"""

import math
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample as triton_gumbel_sample

from groundsteer.vllm_adapter.cpu import numba_kernels


def apply_temperature(logits: Tensor, expanded_idx_mapping: Tensor, temperature: Tensor) -> None:
    """Divide `logits` in place. Rows with temperature 0 are unchanged."""
    divisor = temperature[expanded_idx_mapping, None]
    logits /= divisor.masked_fill(divisor == 0, 1)


def apply_min_p(logits: Tensor, expanded_idx_mapping: Tensor, min_p: Tensor) -> None:
    """Mask tokens whose probability is below `min_p` times the row's maximum."""
    logits.masked_fill_(logits < logits.amax(1, True) + min_p[expanded_idx_mapping, None].log(), -torch.inf)


def _find_min_kept_logit(logits: np.ndarray, k: int, p: float) -> float:
    """Return the lowest of the [vocab_size] `logits` that passes top-k and then top-p."""
    min_logit = np.partition(logits, -k)[-k] if k < len(logits) else -np.inf
    if p >= 1:
        return min_logit
    logits = logits[logits >= min_logit] if k < len(logits) else logits
    max_logit = logits.max(initial=-np.inf)
    weights = np.exp(logits - max_logit)
    total = weights.sum()
    # The tokens below this weight have less than 1 - p of the mass together, so they need no sorting.
    candidates = np.sort(logits[np.flatnonzero(weights >= (1 - p) * total / max(1, len(logits)))])[::-1]
    index = np.exp(candidates - max_logit).cumsum(dtype=np.float64).searchsorted(p * total)
    return candidates[: index + 1].min(initial=max_logit)


def apply_top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
    """Mask `logits` in place, in the rows that have a limit. Tokens that tie with the last one are kept."""
    row_count, vocab_size = logits.shape
    top_ks = [vocab_size] * row_count if k is None else k.tolist()
    top_ps = [1.0] * row_count if p is None else p.tolist()
    for row, (top_k, top_p) in enumerate(zip(top_ks, top_ps)):
        if top_k < vocab_size or top_p < 1:
            with np.errstate(invalid="ignore"):
                min_logit = _find_min_kept_logit(logits[row].float().numpy(), top_k, top_p)
            # Several times as fast as a boolean mask. It replaces the values up to and including its bound.
            bound = logits.new_tensor(min_logit).nextafter(logits.new_tensor(-torch.inf))
            torch.threshold_(logits[row], bound.item(), -torch.inf)
    return logits


def apply_logit_bias(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    pos: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool = False,
) -> None:
    """Apply `allowed_token_ids`, `logit_bias` and `min_tokens` in place, to float32 `logits`."""
    allowed_counts, bias_counts = num_allowed_token_ids.numpy(), num_logit_bias.numpy()
    stop_counts, min_lengths = num_stop_token_ids.numpy(), min_lens.numpy()
    for row, slot, position in zip(logits.numpy(), expanded_idx_mapping.tolist(), pos.tolist()):
        if count := allowed_counts[slot]:
            token_ids = allowed_token_ids.numpy()[slot, :count]
            allowed_logits = row[token_ids]
            row[:] = -np.inf
            row[token_ids] = allowed_logits
        if count := bias_counts[slot]:
            row[logit_bias_token_ids.numpy()[slot, :count]] += logit_bias.numpy()[slot, :count]
        if position + 1 < min_lengths[slot]:
            token_ids = stop_token_ids.numpy()[slot, : stop_counts[slot]]
            stop_logits, row[token_ids] = row[token_ids], -np.inf
            if check_all_masked_rows and restore_when_all_masked[slot] and row.max() == -np.inf:
                row[token_ids] = np.where(np.isfinite(stop_logits), stop_logits, -np.inf)


def bincount(
    expanded_idx_mapping: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    prefill_len: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
    max_prefill_len: int,
) -> None:
    """Initialize, for each new request, a bit per prompt token id and a count per output token id."""
    for slot in expanded_idx_mapping.tolist():
        prompt_ids, output_ids = np.split(
            all_token_ids[slot, : prefill_len[slot]].numpy(), [prompt_len[slot]]
        )
        in_prompt = np.zeros(prompt_bin_mask.shape[1] * 32, bool)
        in_prompt[prompt_ids] = True
        prompt_bin_mask.numpy()[slot] = np.packbits(in_prompt, bitorder="little").view(np.int32)
        output_bin_counts.numpy()[slot] = np.bincount(output_ids, minlength=output_bin_counts.shape[1])


def apply_penalties(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    token_ids: Tensor,
    expanded_local_pos: Tensor,
    repetition_penalty: Tensor,
    frequency_penalty: Tensor,
    presence_penalty: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
) -> None:
    """Apply the three penalties in place, to float32 `logits`. Draft tokens before a row count as output."""
    penalties = torch.stack([repetition_penalty, frequency_penalty, presence_penalty], 1).numpy()
    rows = zip(logits.numpy(), expanded_idx_mapping.tolist(), expanded_local_pos.tolist())
    for index, (row, slot, num_drafts) in enumerate(rows):
        repetition, frequency, presence = penalties[slot]
        if (repetition, frequency, presence) == (1, 0, 0):
            continue
        counts = output_bin_counts.numpy()[slot]
        if num_drafts:
            draft_ids = token_ids.numpy()[index - num_drafts + 1 : index + 1]
            counts = counts + np.bincount(draft_ids, minlength=len(counts))
        is_penalized = counts > 0
        if repetition != 1:
            prompt_bits = prompt_bin_mask.numpy()[slot].view(np.uint8)
            is_penalized |= np.unpackbits(prompt_bits, count=len(counts), bitorder="little").view(bool)
        penalized_ids = np.flatnonzero(is_penalized)
        values, counts = row[penalized_ids], counts[penalized_ids].astype(np.float32)
        values *= np.where(values > 0, 1 / repetition, repetition)
        row[penalized_ids] = values - frequency * counts - presence * (counts > 0)


def compute_token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    """Return the log probabilities of `token_ids`, [num_logits, num_logprobs]."""
    return logits.log_softmax(1, dtype=torch.float32).gather(1, token_ids.long())


def compute_ranks(
    output: Tensor, logits: Tensor, logits_stride: int, token_ids: Tensor, *_: object, **__: object
) -> None:
    """Write the 1-based rank of each row's token to `output`. Ties count against the token."""
    output.copy_((logits >= logits.gather(1, token_ids.long()[:, None])).sum(1))


def _murmur3_scramble(words: np.ndarray) -> np.ndarray:
    words = words.astype(np.uint32) * np.uint32(0xCC9E2D51)
    return (words << 15 | words >> 17) * np.uint32(0x1B873593)


@cache
def _scramble_token_ids(vocab_size: int) -> np.ndarray:
    return _murmur3_scramble(np.arange(vocab_size))


def _sample_with_gumbel_noise(logits: np.ndarray, seed: int, position: int) -> int:
    """Hash (seed, position, token ID) with MurmurHash3 as vLLM does, so that a GPU draws the same noise."""
    words = _murmur3_scramble(np.array([seed, seed >> 32, position]))
    hashes = np.empty(len(logits), np.uint32)
    numba_kernels.compute_murmur3_hashes(words, _scramble_token_ids(len(logits)), hashes)
    # The noise is at least -2.9, and below 7 for a hash above this. Other tokens cannot have the maximum.
    token_ids = np.flatnonzero(~(logits < logits.max() - 10) | (hashes <= int(2**32 * math.exp(-7))))
    uniform = np.minimum((hashes[token_ids].astype(np.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return token_ids[(logits[token_ids] - np.log(-np.log1p(-uniform))).argmax()]


def gumbel_sample(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seed: Tensor,
    pos: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    **options: Tensor | bool | None,
) -> Tensor:
    """Sample one token per row. Drafting and the other options fall back to vLLM's Triton kernel."""
    has_options = any(value is not None and value is not False for value in options.values())
    if is_drafting or apply_temperature or has_options:
        args = logits, expanded_idx_mapping, temperature, seed, pos, apply_temperature, is_drafting
        return triton_gumbel_sample(*args, **options)  # type: ignore[arg-type]
    rows, slots = logits.float().numpy(), expanded_idx_mapping.numpy()
    token_ids, seeds, positions = rows.argmax(1), seed.numpy()[slots], pos.numpy()
    for index in np.flatnonzero(temperature.numpy()[slots]):
        token_ids[index] = _sample_with_gumbel_noise(rows[index], int(seeds[index]), int(positions[index]))
    return torch.from_numpy(token_ids)


def apply_grammar_bitmask(
    logits: Tensor,
    logits_stride: int,
    logits_indices: Tensor,
    cu_num_logits: Tensor,
    bitmask: Tensor,
    bitmask_stride: int,
    vocab_size: int,
    MASK_STRIDE: int,
) -> None:
    """Mask the tokens whose bit is 0. Each of `logits_indices` is `req_index * MASK_STRIDE + offset`."""
    starts = cu_num_logits.tolist()
    for index, mask_words in zip(logits_indices.tolist(), bitmask.numpy()):
        req_index, offset = divmod(index, MASK_STRIDE)
        if (row := starts[req_index] + offset) < starts[req_index + 1]:
            is_banned = np.unpackbits(~mask_words.view(np.uint8), count=vocab_size, bitorder="little")
            logits[row].masked_fill_(torch.from_numpy(is_banned.view(bool)), -torch.inf)


def apply_bad_words(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    bad_word_token_ids: Tensor,
    bad_word_offsets: Tensor,
    num_bad_words: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    total_len: Tensor,
    input_ids: Tensor,
    expanded_local_pos: Tensor,
    max_num_bad_words: int,
) -> None:
    """Mask the last token of each bad word whose other tokens end the output."""
    for row, (slot, num_drafts) in enumerate(zip(expanded_idx_mapping.tolist(), expanded_local_pos.tolist())):
        if num_words := int(num_bad_words[slot]):
            output_ids = all_token_ids[slot, prompt_len[slot] : total_len[slot]].tolist()
            output_ids += input_ids[row - num_drafts + 1 : row + 1].tolist()
            token_ids = bad_word_token_ids[slot].tolist()
            offsets = bad_word_offsets[slot, : num_words + 1].tolist()
            words = [token_ids[start:stop] for start, stop in pairwise(offsets)]
            banned_ids = [
                last for *prefix, last in words if not prefix or output_ids[-len(prefix) :] == prefix
            ]
            logits[row, banned_ids] = -torch.inf
