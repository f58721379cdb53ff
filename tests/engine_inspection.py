"""A script that test_model_runner.py runs: inspects an in-process engine, and prints a JSON report."""

import json
import sys
from pathlib import Path

from groundsteer.vllm_adapter import cpu


def main(model, profile_path, work_directory):
    on_cpu = cpu.activate_if_needed()
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from triton.runtime import interpreter

    from calibration_artifacts.profile import Profile
    from calibration_artifacts.settings import Steering
    from groundsteer.steering.registry import ProfileRegistry
    from groundsteer.vllm_adapter.offline_engine import GenerationRequest, OfflineEngine
    from groundsteer.vllm_adapter.worker.model_runner import SteeringRunner
    from steering_kernels import layout

    engine_options = {"max_model_len": 256, "kv_cache_memory_bytes": 1 << 26, "gpu_memory_utilization": 0.01}
    engine = OfflineEngine(model, Path(work_directory), on_cpu, **engine_options)
    (runner,) = engine.llm.collective_rpc(lambda worker: worker.model_runner)
    profile = Profile.load(Path(profile_path))
    interpreted_kernels, host_reads, buffer_addresses = [], [], set()
    engine.llm.collective_rpc("install_profiles", args=({}, [0]))
    engine.llm.collective_rpc("install_profiles", args=({"default": profile}, None))
    registry, launched_ops = ProfileRegistry({"default": profile}), set()
    plan = registry.build_plan(Steering.model_validate({"mgap": {}, "revis": {}, "guard": {}}), True)

    launch = interpreter.GridExecutor.__call__

    def record_launch(self, *args, **kwargs):
        interpreted_kernels.append(self.fn.__name__)
        return launch(self, *args, **kwargs)

    interpreter.GridExecutor.__call__ = record_launch

    class OpRecorder(TorchDispatchMode):
        """Records each dispatched op. The kernel tests cover the internals of the custom ops."""

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            frame = sys._getframe(1)
            while "/torch/" in frame.f_code.co_filename:
                frame = frame.f_back
            if "groundsteer/vllm_adapter/worker/" in frame.f_code.co_filename and any(
                name in str(op) for name in ("item", "scalar_dense", "nonzero", "is_nonzero")
            ):
                host_reads.append(f"{op} in {frame.f_code.co_name}")
            if str(op).startswith("groundsteer."):
                launched_ops.add(str(op).split(".")[1])
            if "groundsteer.gated_add" in str(op):
                buffer_addresses.add(tuple(arg.data_ptr() for arg in args[2:] if torch.is_tensor(arg)))
            return op(*args, **(kwargs or {}))

    requests = [
        GenerationRequest.from_text(None, "word " * length, 4 + length, temperature=length % 2)
        for length in range(1, 7)
    ]
    with OpRecorder():
        for batch_size in (1, 6, 3):
            engine.run(requests[:batch_size], plan)
    report = {
        "interpreted": sorted(set(interpreted_kernels)),
        "host_reads": host_reads,
        "buffer_sets": len(buffer_addresses),
    }
    report["ops_by_method"] = {}
    for method in ("mgap", "guard"):
        launched_ops.clear()
        with OpRecorder():
            engine.run(requests[:1], registry.build_plan(Steering.model_validate({method: {}}), True))
        report["ops_by_method"][method] = sorted(launched_ops)
    report["steered_tokens_before_dummy_run"] = bool((runner.token_state[:, layout.SLOT] >= 0).any())
    runner._dummy_run(8)
    report["steered_tokens_after_dummy_run"] = bool((runner.token_state[:, layout.SLOT] >= 0).any())
    engine.llm.llm_engine.engine_core.engine_core.step()
    print(
        json.dumps(
            report | {"patched": isinstance(runner, SteeringRunner), "used_slots": runner.req_states.num_reqs}
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
