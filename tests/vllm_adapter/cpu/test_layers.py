"""Compares the adapter's RMSNorm and rotary embedding with vLLM's PyTorch implementations."""

import os
import subprocess
import sys

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor import custom_op
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import Llama3RotaryEmbedding, RotaryEmbedding

from tests.servers import HAS_GPU

if HAS_GPU:
    pytest.skip("the CPU adapter is disabled", allow_module_level=True)

from groundsteer.vllm_adapter.cpu import layers


@pytest.fixture(autouse=True)
def engine_context(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(custom_op, "op_registry_oot", {})
    layers.register_layers()
    with set_current_vllm_config(VllmConfig()), torch.inference_mode():
        yield


def assert_matches_vllm(layer, vllm_class, *inputs):
    """Compare with `vllm_class.forward_native`, and check that `inputs` are not modified."""
    assert type(layer) is layers.REPLACEMENTS[vllm_class]
    copies = [tensor.clone() for tensor in inputs]
    torch.testing.assert_close(layer.forward_native(*inputs), vllm_class.forward_native(layer, *copies))
    torch.testing.assert_close(inputs, copies, atol=0, rtol=0)


@pytest.mark.parametrize("shape", [(1, 7), (33, 577), (0, 64), (3, 2, 64)])
@pytest.mark.parametrize("scale", [0, 1e-4, 1e4])
@pytest.mark.parametrize("options", [{}, {"has_weight": False}, {"var_hidden_size": 5}])
def test_rms_norm_matches_vllm(shape, scale, options):
    layer = RMSNorm(shape[-1], **options)
    if layer.has_weight:
        layer.weight.normal_()
    hidden_states, residual = (torch.randn(*shape, 2) * scale).unbind(-1)
    assert_matches_vllm(layer, RMSNorm, hidden_states)
    assert_matches_vllm(layer, RMSNorm, hidden_states, residual)


@pytest.mark.parametrize(
    ("head_size", "rotary_dim", "is_neox_style"), [(64, 64, True), (6, 6, True), (8, 4, True), (8, 8, False)]
)
@pytest.mark.parametrize("num_tokens", [1, 19])
@pytest.mark.parametrize(
    ("vllm_class", "scaling_args"), [(RotaryEmbedding, ()), (Llama3RotaryEmbedding, (8.0, 1.0, 4.0, 32))]
)
def test_rotary_embedding_matches_vllm(
    head_size, rotary_dim, is_neox_style, num_tokens, vllm_class, scaling_args
):
    layer = vllm_class(head_size, rotary_dim, 100, 1e4, is_neox_style, torch.float32, *scaling_args)
    query, key, _ = torch.randn(num_tokens, 7 * head_size).split(
        [3 * head_size, 2 * head_size, 2 * head_size], 1
    )
    assert_matches_vllm(layer, vllm_class, torch.randint(100, (num_tokens,)), query, key)


def test_every_imported_subclass_that_inherits_forward_native_is_replaced():
    def find_inheritors(base):
        subclasses = [cls for cls in base.__subclasses__() if "forward_native" not in vars(cls)]
        return [base, *(inheritor for cls in subclasses for inheritor in find_inheritors(cls))]

    # Subclasses in model modules are left out: registering them would import those models at start-up.
    assert set(layers.REPLACEMENTS) == {
        cls
        for base in (RMSNorm, RotaryEmbedding)
        for cls in find_inheritors(base)
        if cls.__module__.startswith("vllm.model_executor.layers.")
    }
    for original, replacement in layers.REPLACEMENTS.items():
        assert issubclass(replacement, original) and replacement.name == original.name
        assert replacement.forward_native.__module__ == layers.__name__


def test_numba_does_not_change_the_torch_thread_count():
    script = "import torch; from groundsteer.vllm_adapter.cpu import numba_kernels; "
    script += "print(numba_kernels.sync_num_threads(), torch.get_num_threads())"
    env = os.environ | {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "3"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env) == b"1 1\n"
