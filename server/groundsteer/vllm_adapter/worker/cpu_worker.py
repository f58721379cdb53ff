"""vLLM's CPU worker with the steering runner. Never import it on a GPU: that replaces torch's streams."""

from vllm.v1.worker.cpu_worker import CPUModelRunner, CPUWorker  # isort: skip

from calibration_artifacts.errors import UserError
from groundsteer.vllm_adapter.worker.model_runner import SteeringRunner
from groundsteer.vllm_adapter.worker.profile_rpc import ProfileRpcMixin


class CpuSteeringRunner(SteeringRunner, CPUModelRunner):
    pass


class SteeringCpuWorker(ProfileRpcMixin, CPUWorker):
    def init_device(self) -> None:
        super().init_device()
        if type(self.model_runner) is not CPUModelRunner:
            raise UserError("vLLM's standalone CPU model runner cannot be steered; install Triton")
        # CPUWorker has no factory method to override, and the subclass adds no state before `load_model`.
        self.model_runner.__class__ = CpuSteeringRunner
