"""The host time that steering takes in each decode step of a real engine, as a fraction of the step.

Both are timed in the same steps, so this is far steadier than a comparison of two servers.

python -m benchmarks.step_breakdown [MODEL]
"""

import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.timing import format_quartiles
from groundsteer import DEFAULT_MODEL
from groundsteer.vllm_adapter import cpu

SETTINGS = {"default": {}, "all three": {"mgap": {}, "revis": {}, "guard": {}}}
steps = []


def time_calls(owner, name, component, sign=1):
    function = getattr(owner, name)

    def timed_function(*args, **kwargs):
        if component == "step":
            steps.append(defaultdict(float))
        start = time.perf_counter()
        result = function(*args, **kwargs)
        steps[-1][component] += sign * (time.perf_counter() - start)
        return result

    setattr(owner, name, timed_function)


def main(model=DEFAULT_MODEL):
    on_cpu = cpu.activate_if_needed()
    from calibration_artifacts.profile import Profile
    from calibration_artifacts.settings import Steering
    from groundsteer.steering.profile_loader import find_shipped_path
    from groundsteer.vllm_adapter.offline_engine import GenerationRequest, OfflineEngine
    from groundsteer.vllm_adapter.scheduler.scheduler import SteeringScheduler
    from groundsteer.vllm_adapter.worker.layer_hooks import LayerSteering
    from groundsteer.vllm_adapter.worker.lm_head import MgapHead, Reranker
    from groundsteer.vllm_adapter.worker.model_runner import SteeringRunner

    with tempfile.TemporaryDirectory() as work_directory:
        # The server's type, not calibration's.
        engine = OfflineEngine(model, Path(work_directory), on_cpu, dtype="auto")
        profile = Profile.load(find_shipped_path(model))
        time_calls(engine.llm.llm_engine, "step", "step")
        time_calls(LayerSteering, "forward", "layers")
        time_calls(MgapHead, "__call__", "MGAP")
        time_calls(Reranker, "__call__", "re-ranking")
        overrides = {
            SteeringRunner: ("add_requests", "prepare_inputs", "sample", "sample_tokens"),
            SteeringScheduler: ("update_from_output",),
        }
        for owner, names in overrides.items():
            for name in names:
                time_calls(owner, name, "bookkeeping")
                time_calls(owner.__base__, name, "bookkeeping", -1)
        for name, settings in SETTINGS.items():
            for request_count in (1, 16, 64):
                steps.clear()
                generation_requests = [
                    GenerationRequest.from_text(None, f"Tell a long story, number {i}.", 64)
                    for i in range(request_count)
                ]
                engine.steer(generation_requests, profile, Steering.model_validate(settings))
                components = {
                    component: np.array([step[component] for step in steps[2:]]) * 1e3
                    for component in steps[-1]
                }
                step_times = components.pop("step")
                breakdown = ", ".join(
                    f"{component} {np.median(times):.2f}" for component, times in components.items()
                )
                percentage = format_quartiles(100 * sum(components.values()) / step_times, 1)
                print(
                    f"{name}, {request_count} requests: "
                    f"{percentage}% of {np.median(step_times):.1f} ms ({breakdown})"
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
