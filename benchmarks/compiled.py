"""Compiles the kernels for sm_80 and sm_90 without a GPU, and prints registers, spills and load widths.

python -m benchmarks.compiled [--json]
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from steering_kernels import gated_add_triton, layout, mgap_triton, rerank_triton

HIDDEN_SIZE, VOCAB_SIZE, RANK = 3584, 152064, 32
POINTER_TYPES = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.int8: "*i8",
}


class LaunchRecorder(list):
    """A mock kernel that records the arguments of each launch."""

    def __getitem__(self, grid):
        return lambda *args, **options: self.append((args, options))


def record_launches(dtype):
    """Run every launcher on meta tensors, and yield (kernel, args, options) for each kernel."""

    def create_meta_tensor(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    modules = {
        "init_token_state_kernel": gated_add_triton,
        "gated_add_kernel": gated_add_triton,
        "rerank_kernel": rerank_triton,
        "mgap_reduce_kernel": mgap_triton,
        "mgap_update_kernel": mgap_triton,
    }
    kernels = {name: getattr(module, name) for name, module in modules.items()}
    for name, module in modules.items():
        setattr(module, name, LaunchRecorder())
    hidden_states = create_meta_tensor(64, HIDDEN_SIZE, dtype=dtype)
    token_state = create_meta_tensor(64, layout.TOKEN_STATE_WIDTH)
    request_params = create_meta_tensor(65, layout.PARAMS_WIDTH)
    indices = create_meta_tensor(64, dtype=torch.int64)
    gated_add_triton.init_token_state(
        token_state, indices, create_meta_tensor(65, dtype=torch.int32), indices, request_params
    )
    rules = (
        create_meta_tensor(1, 5, 3, HIDDEN_SIZE),
        create_meta_tensor(1, 5, 3),
        create_meta_tensor(1, 5, HIDDEN_SIZE),
        indices,
        indices,
    )
    gated_add_triton.gated_add(hidden_states, hidden_states, token_state, request_params, *rules)
    logits = create_meta_tensor(64, VOCAB_SIZE, dtype=dtype)
    rerank_triton.rerank(
        logits,
        token_state,
        request_params,
        create_meta_tensor(1, 5, VOCAB_SIZE),
        create_meta_tensor(VOCAB_SIZE, dtype=torch.int8),
    )
    mgap_triton.mgap(
        logits,
        hidden_states,
        token_state,
        request_params,
        create_meta_tensor(RANK, HIDDEN_SIZE),
        create_meta_tensor(RANK, VOCAB_SIZE),
    )
    for name, module in modules.items():
        (args, options), *_ = getattr(module, name)
        setattr(module, name, kernels[name])
        yield kernels[name], args, options


def compile_kernel(kernel, args, options, architecture):
    """Compile a recorded launch for compute capability `architecture`, such as 90."""
    compile_options = {name: options.pop(name) for name in ("num_warps", "num_stages") if name in options}
    arguments = dict(zip(kernel.arg_names, args)) | options
    constants = {name: value for name, value in arguments.items() if value is None or name in options}
    signature = {
        name: "constexpr"
        if name in constants
        else POINTER_TYPES[arguments[name].dtype]
        if torch.is_tensor(arguments[name])
        else "i32"
        for name in kernel.arg_names
    }
    alignment_hints = {
        (index,): [["tt.divisibility", 16]]
        for index, name in enumerate(kernel.arg_names)
        if signature[name][0] == "*" or (name.endswith("stride") and arguments[name] % 16 == 0)
    }
    source = ASTSource(kernel, signature, constants, alignment_hints)
    return triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=compile_options)


def get_resource_usage(compiled_kernel):
    """Return the register count, spilled and shared bytes, and global load count by width in bits."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled_kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    loads = re.findall(r"ld\.global[\w.:]*?(?:\.v(\d))?\.[bfus](\d+)\s", compiled_kernel.asm["ptx"])
    load_counts = Counter(int(vector_length or 1) * int(bits) for vector_length, bits in loads)
    registers, stack_bytes = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    return {
        "registers": registers,
        "spilled_bytes": stack_bytes,
        "shared_bytes": compiled_kernel.metadata.shared,
        "loads_by_bits": dict(sorted(load_counts.items())),
    }


def main():
    rows = [
        {"kernel": kernel.__name__, "sm": architecture, "dtype": str(dtype)}
        | get_resource_usage(compile_kernel(kernel, args, options, architecture))
        for architecture, dtype in ((80, torch.float16), (90, torch.bfloat16))
        for kernel, args, options in record_launches(dtype)
    ]
    print(json.dumps(rows) if "--json" in sys.argv else "\n".join(map(str, rows)))


if __name__ == "__main__":
    main()
