"""Prepacks the weights of linear layers in the layout that this CPU multiplies fastest."""

from collections.abc import Callable

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config_or_none

# The signature of `F.linear`: input, weight and bias. A prepacked function ignores the weight argument.
LinearFunction = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def fits_float16(weight: Tensor) -> bool:
    """Whether float16 holds `weight` to within float32 rounding, as for most 16-bit checkpoints."""
    error = torch.dist(weight.half().float(), weight)
    return bool(error <= torch.finfo(torch.float32).eps * weight.norm())


def _pack_fbgemm_float16(weight: Tensor) -> LinearFunction:
    """Store in float16 and multiply in float32, which halves the memory traffic that bounds decoding."""
    packed_weight = torch.ops.quantized.linear_prepack_fp16(weight)
    # `.op` skips the Python wrapper, which searches every call's arguments for fake script objects.
    matmul = torch.ops.quantized.linear_dynamic_fp16.default.op

    def linear(x: Tensor, _weight: Tensor, bias: Tensor | None) -> Tensor:
        output = matmul(x, packed_weight)
        return output if bias is None else output.add_(bias)

    return linear


def _pack_onednn(weight: Tensor) -> LinearFunction:
    """Reorder to oneDNN's blocked layout, which is up to three times as fast as `F.linear`."""
    packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
    matmul = torch.ops.mkldnn._linear_pointwise
    return lambda x, _weight, bias: matmul.default(x.contiguous(), packed_weight, bias, "none", [], "")


def _onednn_supports_dtype(dtype: torch.dtype) -> bool:
    """oneDNN supports the 16-bit dtypes only on some CPUs."""
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype != torch.float16 or torch.ops.mkldnn._is_mkldnn_fp16_supported()


def _has_fbgemm() -> bool:
    return torch.backends.quantized.engine in ("x86", "fbgemm")


def _select_linear_function(weight: Tensor) -> LinearFunction:
    config = get_current_vllm_config_or_none()
    # Inductor cannot lower a prepacked weight.
    is_compiled = config and config.compilation_config.mode
    if weight.ndim != 2 or weight.is_meta or is_compiled or not _onednn_supports_dtype(weight.dtype):
        return torch.nn.functional.linear
    if weight.dtype == torch.float32 and _has_fbgemm() and fits_float16(weight):
        return _pack_fbgemm_float16(weight)
    return _pack_onednn(weight)


def pack_weight(layer: torch.nn.Module, remove_weight: bool) -> None:
    """Set `layer.cpu_linear`. With `remove_weight`, free `layer.weight` if a packed copy was made."""
    assert isinstance(layer.weight, Tensor)
    weight = layer.weight.detach()
    linear = _select_linear_function(weight)
    layer.cpu_linear = linear  # type: ignore[assignment]
    if remove_weight and linear is not torch.nn.functional.linear:
        layer.weight = torch.nn.Parameter(weight.new_empty(0), requires_grad=False)
