"""vLLM's GPU worker, with the steering runner."""

from vllm.v1.worker.gpu_worker import Worker

from groundsteer.vllm_adapter.worker.model_runner import SteeringRunner
from groundsteer.vllm_adapter.worker.profile_rpc import ProfileRpcMixin


class SteeringGpuWorker(ProfileRpcMixin, Worker):
    def _make_model_runner(self) -> SteeringRunner:
        assert self.device is not None
        return SteeringRunner(self.vllm_config, self.device)
