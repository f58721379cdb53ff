"""The custom ops, which dispatch to Triton on CUDA and to `reference` on CPU.

All work in place and never synchronize with the host. `reference` documents their arguments.
"""

from collections.abc import Callable

import torch

from steering_kernels import gated_add_triton, mgap_triton, reference, rerank_triton

# `torch.library.custom_op` would add tens of microseconds to every call.
_library = torch.library.Library("groundsteer", "DEF")


def _register_op(
    name: str, schema: str, cpu_impl: Callable[..., None], cuda_impl: Callable[..., None]
) -> Callable[..., None]:
    _library.define(f"{name}({schema}) -> ()")
    _library.impl(name, cpu_impl, "CPU")
    _library.impl(name, cuda_impl, "CUDA")
    torch.library.register_fake(f"groundsteer::{name}", lambda *args: None, lib=_library)
    return getattr(torch.ops.groundsteer, name).default


init_token_state = _register_op(
    "init_token_state",
    "Tensor(a!) token_state, Tensor slots, Tensor query_start_loc, Tensor positions, Tensor request_params",
    reference.init_token_state,
    gated_add_triton.init_token_state,
)
gated_add = _register_op(
    "gated_add",
    "Tensor(a!) hidden_states, Tensor? residual, Tensor(b!) token_state, Tensor request_params, "
    "Tensor gates, Tensor offsets, Tensor? steering_vectors, Tensor gate_indices, Tensor weight_columns",
    reference.gated_add,
    gated_add_triton.gated_add,
)
rerank = _register_op(
    "rerank",
    "Tensor(a!) logits, Tensor(b!) token_state, Tensor request_params, Tensor logit_deltas, "
    "Tensor token_groups",
    reference.rerank,
    rerank_triton.rerank,
)
mgap = _register_op(
    "mgap",
    "Tensor(a!) logits, Tensor(b!) hidden_states, Tensor(c!) token_state, Tensor request_params, "
    "Tensor basis, Tensor? head_basis",
    reference.mgap,
    mgap_triton.mgap,
)
