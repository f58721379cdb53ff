"""Checks that the adapter's replacements reach every module that calls them."""

import subprocess
import sys

import pytest

from tests import patch_points
from tests.servers import HAS_GPU

if HAS_GPU:
    pytest.skip("the CPU adapter is disabled", allow_module_level=True)

from groundsteer.vllm_adapter.cpu import overrides
from groundsteer.vllm_adapter.patch_points import PATCH_POINTS

OVERRIDES = overrides.KERNEL_OVERRIDES + overrides.FUNCTION_OVERRIDES

# Runs in a subprocess, because installing the overrides would replace the other tests' references.
INSTALL_SCRIPT = """
import importlib, sys
import vllm.v1.worker.cpu_worker
from vllm.model_executor.models.registry import ModelRegistry
from vllm.platforms import current_platform
from groundsteer.vllm_adapter.cpu import overrides, platform

originals = {
    id(function): function
    for override in overrides.KERNEL_OVERRIDES + overrides.FUNCTION_OVERRIDES
    for function in [getattr(importlib.import_module(override.module), override.name)]
}
for _ in range(2):
    current_platform.register_triton_kernel_overrides()
stale_bindings = [
    f"{module_name}.{name}"
    for module_name, module in list(sys.modules.items())
    if module_name.startswith("vllm.")
    for name, value in vars(module).items()
    if id(value) in originals
]
assert not stale_bindings, stale_bindings

assert "vllm.model_executor.models.idefics3" not in sys.modules
for architecture in platform.MODEL_CLASSES:
    model_class = ModelRegistry.models[architecture].load_model_cls()
    vllm_class = next(cls for cls in model_class.__mro__ if cls.__name__ == architecture)
    assert model_class.__module__.startswith("groundsteer."), model_class
    assert model_class._processor_factory is vllm_class._processor_factory, model_class
"""


@pytest.mark.parametrize("override", OVERRIDES, ids=lambda override: override.name)
def test_override_lists_every_vllm_module_that_imports_its_function(override):
    expected = {(importer, override.name) for importer in override.importers}
    assert patch_points.find_bindings(override.module, override.name) == expected


def test_every_override_is_a_registered_patch_point():
    registered = {(point.owner, name) for point in PATCH_POINTS for name in point.names}
    assert {(override.module, override.name) for override in OVERRIDES} <= registered


def test_install_rebinds_imported_functions_and_registers_models_lazily():
    subprocess.run([sys.executable, "-c", INSTALL_SCRIPT], check=True)
