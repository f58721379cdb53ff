"""Compares prepacked linear layers with a float64 matmul."""

import pytest
import torch

from groundsteer.vllm_adapter.cpu import linear

# For each case: a transform of the weight, and whether the result fits float16.
WEIGHT_CASES = {
    "from bfloat16": (lambda weight: weight.bfloat16().float(), True),
    "from float16": (lambda weight: weight.half().float(), True),
    "float32": (lambda weight: weight, False),
    "too large": (lambda weight: weight.bfloat16().float() * 2**24, False),
    "too small": (lambda weight: weight.bfloat16().float() / 2**16, False),
}


@pytest.mark.parametrize("case", WEIGHT_CASES)
@pytest.mark.parametrize("batch_shape", [(0,), (1,), (17,), (2, 300)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_packed_linear_has_float32_precision(case, batch_shape, has_bias):
    torch.manual_seed(0)
    transform_weight, expected_fit = WEIGHT_CASES[case]
    layer, weight = torch.nn.Module(), transform_weight(torch.randn(133, 70) / 20)
    layer.weight, scale = torch.nn.Parameter(weight.clone()), float(weight.abs().max())
    assert linear.fits_float16(weight) == expected_fit
    linear.pack_weight(layer, remove_weight=True)
    # The input exceeds float16's range, and is not contiguous.
    x, bias = (torch.randn(*batch_shape, 75) * 1e6)[..., :70], torch.randn(133) * 1e6 * scale
    expected = x.double() @ weight.double().T + bias * has_bias
    actual = layer.cpu_linear(x, layer.weight, bias if has_bias else None)
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=5 * scale)
