"""Numba kernels for the parts of a step that take dozens of small PyTorch calls. Floats are float32.

The kernels check no bounds. Pass contiguous arrays: a new layout would be compiled during a request.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numba
import numpy as np
import torch
from numpy import float32, ndarray, uint32

KEY, VALUE = range(2)
# Sums may be reassociated, so that they vectorize. Infinities and NaN keep their IEEE semantics.
_FASTMATH_FLAGS = {"reassoc", "contract", "nsz"}


@functools.cache
def _start_thread_pool() -> None:
    """Start Numba from another thread: it changes its caller's OpenMP settings, which slows PyTorch."""
    with ThreadPoolExecutor(1) as executor:
        executor.submit(numba.get_num_threads).result()


def sync_num_threads() -> int:
    """Set Numba's thread count to PyTorch's, and return it. Call this before `decode_attention`."""
    _start_thread_pool()
    num_threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(num_threads)
    return num_threads


def _jit(parallel: bool = False) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def compile_kernel(function: Callable[..., None]) -> Callable[..., None]:
        options = {"parallel": parallel, "fastmath": _FASTMATH_FLAGS, "nogil": True, "error_model": "numpy"}
        kernel = numba.njit(function, **options)
        # Without a writable cache directory, every start compiles the kernel again.
        with suppress(RuntimeError):
            kernel.enable_caching()
        return kernel

    return compile_kernel


@_jit()
def rms_norm(hidden_states: ndarray, weight: ndarray, epsilon: float, output: ndarray) -> None:
    """Normalize `hidden_states`, [num_tokens, hidden_size], into `output`."""
    num_tokens, hidden_size = hidden_states.shape
    for token in range(num_tokens):
        sum_of_squares = float32(0)
        for dim in range(hidden_size):
            sum_of_squares += hidden_states[token, dim] * hidden_states[token, dim]
        scale = float32(1 / np.sqrt(sum_of_squares / hidden_size + epsilon))
        for dim in range(hidden_size):
            output[token, dim] = hidden_states[token, dim] * scale * weight[dim]


@_jit()
def apply_rotary_embedding(x: ndarray, cos_sin: ndarray) -> None:
    """Rotate `x`, [num_tokens, num_heads * head_size], in place, in the NeoX style.

    `cos_sin` is [num_tokens, head_size]: the cosines, then the sines.
    """
    head_size = cos_sin.shape[1]
    half_size = head_size // 2
    for token in range(len(cos_sin)):
        cos, sin = cos_sin[token, :half_size], cos_sin[token, half_size:]
        for start in range(0, x.shape[1], head_size):
            first_half = x[token, start : start + half_size]
            second_half = x[token, start + half_size : start + head_size]
            for dim in range(half_size):
                x1, x2 = first_half[dim], second_half[dim]
                first_half[dim] = x1 * cos[dim] - x2 * sin[dim]
                second_half[dim] = x2 * cos[dim] + x1 * sin[dim]


@_jit()
def write_kv_cache(
    states: ndarray, slot_mapping: ndarray, max_magnitude: float, kv_cache: ndarray, kv_index: int
) -> None:
    """Write `states`, [num_tokens, num_kv_heads, head_size], as keys or values according to `kv_index`.

    Values are clamped to `max_magnitude` and NaN becomes 0. Tokens with slot -1 are padding.
    """
    _, block_size, _, num_kv_heads, head_size = kv_cache.shape
    limit = float32(max_magnitude)
    for token in range(len(slot_mapping)):
        if slot_mapping[token] >= 0:
            entry = kv_cache[slot_mapping[token] // block_size, slot_mapping[token] % block_size, kv_index]
            for head in range(num_kv_heads):
                for dim in range(head_size):
                    value = states[token, head, dim]
                    entry[head, dim] = 0 if np.isnan(value) else min(max(value, -limit), limit)


@_jit(parallel=True)
def decode_attention(
    queries: ndarray,
    kv_cache: ndarray,
    token_indices: ndarray,
    block_table: ndarray,
    seq_lens: ndarray,
    threads_per_request: int,
    sliding_window: int,
    scale: float,
    output: ndarray,
) -> None:
    """Attend from each request's last token with an online softmax, reading the cache once and in place.

    `queries` and `output` are [num_tokens, num_heads, head_size], and `kv_cache` is
    [num_blocks, block_size, 2, num_kv_heads, head_size]. A request's heads are partitioned among
    `threads_per_request` threads, which does not change the result.
    """
    _, block_size, _, num_kv_heads, head_size = kv_cache.shape
    num_heads = queries.shape[1]
    num_partitions = min(threads_per_request, num_heads)
    for task in numba.prange(len(token_indices) * num_partitions):
        request, partition = divmod(np.int64(task), num_partitions)
        query, accumulator = queries[token_indices[request]], output[token_indices[request]]
        seq_len = seq_lens[request]
        heads = range(partition * num_heads // num_partitions, (partition + 1) * num_heads // num_partitions)
        # For each head: the running maximum score, and the sum of exponentials relative to it.
        max_score, exp_sum = np.empty(num_heads, float32), np.empty(num_heads, float32)
        kv_heads = np.empty(num_heads, np.uint64)
        for head in heads:
            max_score[head], exp_sum[head], kv_heads[head] = -np.inf, 0, head * num_kv_heads // num_heads
            for dim in range(head_size):
                accumulator[head, dim] = 0
        for position in range(max(0, seq_len - sliding_window) if sliding_window > 0 else 0, seq_len):
            key_value = kv_cache[block_table[request, position // block_size], position % block_size]
            for head in heads:
                kv_head, score = kv_heads[head], float32(0)
                for dim in range(head_size):
                    score += query[head, dim] * key_value[KEY, kv_head, dim]
                score *= float32(scale)
                if score > max_score[head]:
                    rescale, max_score[head] = np.exp(max_score[head] - score), score
                    exp_sum[head] *= rescale
                    for dim in range(head_size):
                        accumulator[head, dim] *= rescale
                weight = np.exp(score - max_score[head])
                exp_sum[head] += weight
                for dim in range(head_size):
                    accumulator[head, dim] += weight * key_value[VALUE, kv_head, dim]
        for head in heads:
            for dim in range(head_size):
                accumulator[head, dim] /= exp_sum[head]


@numba.njit(inline="always")
def _mix_murmur3_word(state: uint32, word: uint32) -> uint32:
    state = uint32(state ^ word)
    return uint32(uint32(state << 13 | state >> 19) * 5 + 0xE6546B64)


@_jit()
def compute_murmur3_hashes(prefix_words: ndarray, last_words: ndarray, output: ndarray) -> None:
    """Hash three `prefix_words` followed by each of `last_words`. All are uint32, and already scrambled."""
    prefix_state = uint32(0)
    for word in prefix_words:
        prefix_state = _mix_murmur3_word(prefix_state, word)
    for index in range(len(last_words)):
        state = uint32(_mix_murmur3_word(prefix_state, last_words[index]) ^ 16)
        state = uint32(uint32(state ^ state >> 16) * 0x85EBCA6B)
        state = uint32(uint32(state ^ state >> 13) * 0xC2B2AE35)
        output[index] = state ^ state >> 16
