"""PyTorch implementations of vLLM's compiled CPU ops for MoE layers and causal convolutions."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, silu

from calibration_artifacts.errors import UserError

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
}


def copy_moe_weight(weight: Tensor, packed_weight: Tensor, isa: str) -> None:
    """Stand in for prepacking: `run_experts` reads the checkpoint's layout."""
    packed_weight.copy_(weight)


def run_experts(
    output: Tensor,
    hidden_states: Tensor,
    w13: Tensor,
    w2: Tensor,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    topk_weights: Tensor,
    topk_ids: Tensor,
    skip_weighting: bool,
    activation: str,
    isa: str,
) -> None:
    """Write the weighted sum of each token's experts to `output`, [num_tokens, hidden_size].

    `w13` holds each expert's gate and up projections, and `w2` its down projection.
    """
    if activation not in ACTIVATIONS or w13_bias is not None or w2_bias is not None:
        raise UserError(f"Experts with biases, or with {activation}, need a GPU or a CPU build of vLLM")
    total = torch.zeros_like(output)
    for expert_id in topk_ids[topk_ids >= 0].unique().tolist():
        token_indices, topk_indices = torch.where(topk_ids == expert_id)
        gate, up = linear(hidden_states[token_indices], w13[expert_id]).chunk(2, dim=1)
        expert_output = linear(ACTIVATIONS[activation](gate) * up, w2[expert_id])
        if not skip_weighting:
            expert_output.mul_(topk_weights[token_indices, topk_indices, None])
        total.index_add_(0, token_indices, expert_output)
    output.copy_(total)


def update_causal_conv1d(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    state_indices: Tensor,
    *_: object,
) -> Tensor:
    """Convolve one token per request, `x` of [num_reqs, dim], and advance `conv_state` in place."""
    from vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d import causal_conv1d_update_torch

    batch_state = conv_state[state_indices]
    output = causal_conv1d_update_torch(x[..., None], batch_state, weight, bias, activation)
    conv_state[state_indices] = batch_state
    return output[..., 0]


# Implementations by their schema in `torch.ops._C`. vLLM calls them through `cpu_prepack_moe_weight`,
# `cpu_fused_moe` and `causal_conv1d_update_cpu_vec` in `vllm._cpu_ops`.
OPS: dict[str, Callable[..., Tensor | None]] = {
    "prepack_moe_weight(Tensor weight, Tensor(a!) packed_weight, str isa) -> ()": copy_moe_weight,
    "cpu_fused_moe(Tensor(a!) output, Tensor hidden_states, Tensor w13, Tensor w2, Tensor? w13_bias, "
    "Tensor? w2_bias, Tensor topk_weights, Tensor topk_ids, bool skip_weighting, str activation, "
    "str isa) -> ()": run_experts,
    "causal_conv1d_update_cpu_vec(Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias, "
    "str? activation, Tensor? state_indices, Tensor? query_start_loc, "
    "int pad_slot_id) -> Tensor": update_causal_conv1d,
}
