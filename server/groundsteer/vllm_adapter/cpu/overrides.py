"""Replaces vLLM's per-step functions and kernels. The remaining kernels run in Triton's interpreter."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import NamedTuple

from vllm.triton_utils.dispatcher import KernelOverride
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.buffer_utils import FusedStagedWriter

from groundsteer.vllm_adapter.cpu import input_kernels, layers, linear, sampling, sdpa


class FunctionOverride(NamedTuple):
    """A replacement for the function `name` of `module`."""

    module: str
    name: str
    replacement: Callable[..., object]
    # The modules that copy the function with a top-level `from module import name`.
    importers: tuple[str, ...] = ()


_GPU = "vllm.v1.worker.gpu"
_MODEL_RUNNER, _SAMPLER, _STATES = f"{_GPU}.model_runner", f"{_GPU}.sample.sampler", f"{_GPU}.sample.states"

# Triton kernels, which are launched as `kernel[grid](...)`.
KERNEL_OVERRIDES = (
    FunctionOverride(f"{_GPU}.buffer_utils", "_apply_write_kernel", input_kernels.apply_write),
    FunctionOverride(
        f"{_GPU}.mm.rope", "_prepare_rope_positions_kernel", input_kernels.prepare_rope_positions
    ),
    FunctionOverride(f"{_GPU}.sample.logprob", "_ranks_kernel", sampling.compute_ranks),
    FunctionOverride(
        f"{_GPU}.structured_outputs", "_apply_grammar_bitmask_kernel", sampling.apply_grammar_bitmask
    ),
)

FUNCTION_OVERRIDES = (
    FunctionOverride(
        f"{_GPU}.input_batch",
        "prepare_prefill_inputs",
        input_kernels.prepare_prefill_inputs,
        (_MODEL_RUNNER,),
    ),
    FunctionOverride(
        f"{_GPU}.input_batch", "prepare_pos_seq_lens", input_kernels.prepare_pos_seq_lens, (_MODEL_RUNNER,)
    ),
    FunctionOverride(
        f"{_GPU}.input_batch",
        "combine_sampled_and_draft_tokens",
        input_kernels.combine_sampled_and_draft_tokens,
        (_MODEL_RUNNER,),
    ),
    FunctionOverride(
        f"{_GPU}.input_batch",
        "get_num_sampled_and_rejected",
        input_kernels.get_num_sampled_and_rejected,
        (_SAMPLER, f"{_GPU}.spec_decode.rejection_sampler"),
    ),
    FunctionOverride(f"{_GPU}.input_batch", "post_update", input_kernels.post_update, (_MODEL_RUNNER,)),
    FunctionOverride(f"{_GPU}.sample.gumbel", "apply_temperature", sampling.apply_temperature, (_STATES,)),
    FunctionOverride(
        f"{_GPU}.sample.gumbel",
        "gumbel_sample",
        sampling.gumbel_sample,
        (
            _SAMPLER,
            f"{_GPU}.spec_decode.speculator",
            f"{_GPU}.spec_decode.dspark.speculator",
            "vllm.v1.watermarking.watermarker",
            "vllm.models.zaya.nvidia.single_forward_speculator",
        ),
    ),
    FunctionOverride(f"{_GPU}.sample.bad_words", "apply_bad_words", sampling.apply_bad_words),
    FunctionOverride(f"{_GPU}.sample.min_p", "apply_min_p", sampling.apply_min_p, (_STATES,)),
    FunctionOverride(f"{_GPU}.sample.penalties", "apply_penalties", sampling.apply_penalties),
    FunctionOverride(f"{_GPU}.sample.penalties", "bincount", sampling.bincount),
    FunctionOverride(f"{_GPU}.sample.logit_bias", "apply_logit_bias", sampling.apply_logit_bias),
    FunctionOverride(
        f"{_GPU}.sample.logprob",
        "compute_token_logprobs",
        sampling.compute_token_logprobs,
        (f"{_GPU}.sample.prompt_logprob",),
    ),
    FunctionOverride(
        "vllm.v1.sample.ops.topk_topp_sampler",
        "apply_top_k_top_p",
        sampling.apply_top_k_top_p,
        (
            _SAMPLER,
            _STATES,
            "vllm.v1.worker.cpu.sampler",
            "vllm.v1.watermarking.gpu_sampler",
            "vllm.model_executor.models.diffusion_gemma",
            "vllm.model_executor.models.nemotron_dllm",
        ),
    ),
    FunctionOverride("vllm.v1.attention.ops.vit_attn_wrappers", "apply_sdpa", sdpa.compute_vision_attention),
    FunctionOverride(
        "vllm.model_executor.layers.utils",
        "dispatch_cpu_unquantized_gemm",
        linear.pack_weight,
        ("vllm.model_executor.layers.vocab_parallel_embedding",),
    ),
)


def _rebind_function(override: FunctionOverride, replacement: Callable[..., object]) -> None:
    setattr(importlib.import_module(override.module), override.name, replacement)
    for importer in override.importers:
        # A module that is imported later copies the replacement by itself.
        if module := sys.modules.get(importer):
            setattr(module, override.name, replacement)


@functools.cache
def install_overrides() -> None:
    """Install the replacements and register the layers. Later calls in the same process do nothing."""
    for override in KERNEL_OVERRIDES:
        kernel = getattr(importlib.import_module(override.module), override.name)
        _rebind_function(override, KernelOverride(kernel, override.replacement))
    for override in FUNCTION_OVERRIDES:
        _rebind_function(override, override.replacement)
    BlockTables.gather_block_tables = input_kernels.gather_block_tables  # type: ignore[method-assign]
    BlockTables.compute_slot_mappings = input_kernels.compute_slot_mappings  # type: ignore[method-assign]
    FusedStagedWriter.apply = input_kernels.apply_staged_writes  # type: ignore[method-assign]
    layers.register_layers()
