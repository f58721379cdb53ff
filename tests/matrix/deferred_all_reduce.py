"""A `--worker-extension-cls` that has Qwen3 leave each layer's last all-reduce to the next norm.

Qwen3.5 does so on several GPUs, and no model does on a CPU.
"""

from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.models.qwen3 import Qwen3Model

_original_init = Qwen3Model.__init__


def _all_reduce_input(norm, args):
    return (tensor_model_parallel_all_reduce(args[0]), *args[1:]) if len(args) == 2 else args


def _init_with_deferred_all_reduce(self, *, vllm_config, **kwargs):
    _original_init(self, vllm_config=vllm_config, **kwargs)
    self.norm.register_forward_pre_hook(_all_reduce_input)
    for layer in self.layers:
        layer.mlp.down_proj.reduce_results = False
        layer.input_layernorm.register_forward_pre_hook(_all_reduce_input)


Qwen3Model.__init__ = _init_with_deferred_all_reduce


class DeferredAllReduceExtension:
    pass
