"""Runs the steering engine in the calling process, for calibration."""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from pydantic import JsonValue, ValidationError
from torch import Tensor

from calibration_artifacts.errors import UserError
from calibration_artifacts.profile import Profile
from calibration_artifacts.settings import Steering
from groundsteer.prompt import Prompt, derive_seed
from groundsteer.steering.plan import SteeringPlan, build_read_only_row
from groundsteer.steering.reasoning import REASONING_OFF
from groundsteer.steering.registry import ProfileRegistry
from groundsteer.steering.request_args import PLUGIN_KEY
from groundsteer.vllm_adapter import config
from groundsteer.vllm_adapter.cpu.sdpa import has_bfloat16
from groundsteer.vllm_adapter.tokenizer import (
    TokenTextDecoder,
    close_reasoning,
    load_delimiters,
    load_vocabulary,
)
from groundsteer.vllm_adapter.worker.recorder import NUM_CANDIDATES
from steering_kernels import layout

if TYPE_CHECKING:
    from vllm import RequestOutput, SamplingParams
    from vllm.inputs import EngineInput, TokensInput
    from vllm.renderers.chat_utils import ChatCompletionMessageParam

CPU_DEFAULTS = {"max_model_len": 4096, "max_num_seqs": 128, "max_num_batched_tokens": 4096}
GPU_DEFAULTS = {
    # The longest that fits in memory: one large image is over 12,000 tokens for some models.
    "max_model_len": -1,
    "max_num_seqs": 256,
    # The rest is for the recorded hidden states and the readouts, which vLLM does not budget for.
    "gpu_memory_utilization": 0.85,
}
# Recording uses forward hooks, which do not run in a compiled graph.
REQUIRED_ENGINE_ARGS = {
    "enforce_eager": True,
    "worker_extension_cls": "groundsteer.vllm_adapter.worker.recorder.Recorder",
}


class GenerationRequest(NamedTuple):
    image_path: Path | None
    prompt: Prompt
    temperature: float = 0.0
    # Prefills the assistant's message, so that the first hidden state is the one at its last token.
    assistant_prefix: str | None = None
    # Appends the EOS token to `assistant_prefix`.
    append_eos: bool = False
    # Replaces the engine's `mm_processor_kwargs`, as JSON.
    preprocessing: str | None = None

    @classmethod
    def from_text(
        cls,
        image_path: Path | None,
        text: str,
        max_tokens: int = 1,
        *,
        temperature: float = 0.0,
        assistant_prefix: str | None = None,
        append_eos: bool = False,
    ) -> GenerationRequest:
        return cls(image_path, Prompt.from_text(text, max_tokens), temperature, assistant_prefix, append_eos)

    @property
    def seed(self) -> int:
        return derive_seed(self.image_path or Path(), self.prompt.text)


@dataclass
class RecordedCompletion:
    """Each tensor has a row per token. Only `record_hidden_states` fills those after `gate_values`."""

    request: GenerationRequest
    token_ids: list[int]
    token_texts: list[str]
    # False if `max_tokens` truncated the completion.
    finished: bool
    gate_values: Tensor
    # [num_tokens, NUM_CANDIDATES]: the top tokens at each position, most likely first, and their logprobs.
    candidate_ids: Tensor
    logprobs: Tensor
    entropy: Tensor
    # [num_tokens, num_recorded_layers, hidden_size]: the residual stream that produced each token.
    hidden_states: Tensor
    # [num_tokens, hidden_size]: the hidden state after the final norm.
    final_hidden_states: Tensor

    @property
    def text(self) -> str:
        return "".join(self.token_texts)


class OfflineEngine:
    """A `vllm.LLM` with the steering worker. `engine_args` override the defaults for the device."""

    def __init__(
        self,
        model: str,
        work_directory: Path,
        on_cpu: bool,
        chat_template_kwargs: Mapping[str, JsonValue] | None = None,
        /,
        **engine_args: Any,
    ) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        config.prepare_environment()
        from vllm import LLM
        from vllm.exceptions import VLLMClientError

        _check_engine_args(engine_args)
        revision = engine_args.get("revision")
        with _convert_to_user_error(
            f"vLLM cannot start {model}; check the model and --engine-args", ValueError, VLLMClientError
        ):
            defaults = _build_cpu_defaults(model, revision) if on_cpu else GPU_DEFAULTS
            engine_args = {**defaults, **engine_args, **REQUIRED_ENGINE_ARGS, **config.build_engine_args({})}
            self.llm = LLM(model, **engine_args)
        vllm_config = self.llm.llm_engine.vllm_config
        self.model_info = config.read_model_info(model, revision, engine_args.get("mm_processor_kwargs"))
        self.chat_template_kwargs = {**REASONING_OFF, **(chat_template_kwargs or {})}
        self.tokenizer = self.llm.get_tokenizer()
        self.delimiters = load_delimiters(vllm_config)
        self.vocabulary = load_vocabulary(vllm_config.model_config)

        # Cached results are reused only with the same weights and settings.
        fingerprint = (
            self.model_info,
            [(path.name, path.stat().st_mtime_ns) for path in sorted(Path(model).glob("*.safetensors"))],
            vllm_config.model_config.dtype,
            engine_args.get("quantization"),
            *sorted((chat_template_kwargs or {}).items()),
        )
        self.work_directory = work_directory / hashlib.sha256(repr(fingerprint).encode()).hexdigest()[:12]
        # A GPU encodes an image faster than a disk reads it back, and parallel workers must encode together.
        if on_cpu and vllm_config.parallel_config.world_size == 1:
            self.llm.collective_rpc("enable_encoder_disk_cache", args=(self.work_directory / "images",))

    def compute_readout(self, token_ids: list[int], through_norm: bool = True) -> Tensor:
        """Return [hidden_size, len(token_ids)]: the linear map from a hidden state to those tokens' logits.

        Its input is a unit-norm residual stream if `through_norm`, and else the final norm's output.
        """
        readouts: list[Tensor] = self.llm.collective_rpc("readout", args=(token_ids, through_norm))
        return readouts[0].clone()

    def record_hidden_states(
        self, requests: list[GenerationRequest], layers: list[int]
    ) -> list[RecordedCompletion]:
        """Generate without steering, and record each token's candidates and hidden states at `layers`."""
        self.llm.collective_rpc("install_profiles", args=({}, layers))
        return self.run(requests, SteeringPlan(None, (), tuple(build_read_only_row())))

    def steer(
        self, requests: list[GenerationRequest], profile: Profile, steering: Steering
    ) -> list[RecordedCompletion]:
        """Load `profile` and generate with `steering`, which must enable at least one method."""
        self.llm.collective_rpc("install_profiles", args=({"default": profile}, None))
        plan = ProfileRegistry({"default": profile}).build_plan(steering, has_image=True)
        assert plan is not None
        return self.run(requests, plan)

    def run(self, requests: list[GenerationRequest], plan: SteeringPlan) -> list[RecordedCompletion]:
        """Generate with `plan`, whose profile must already be loaded."""
        from vllm import RequestOutput
        from vllm.exceptions import VLLMClientError

        sampling_params = [_build_sampling_params(request, plan) for request in requests]
        with _convert_to_user_error("vLLM rejected a prompt", VLLMClientError):
            outputs = self.llm._render_and_run_requests(
                map(self._render_request, requests), sampling_params, RequestOutput, use_tqdm=False
            )
        return list(map(self._parse_output, requests, sampling_params, outputs))

    def _render_request(self, request: GenerationRequest) -> EngineInput:
        """Return vLLM's engine input, whose first generated token is outside any reasoning block."""
        has_prefix = request.assistant_prefix is not None
        messages = _build_messages(request)
        with _convert_to_user_error(f"vLLM cannot render the prompt {request.prompt.text!r}", ValueError):
            rendered = self.llm._preprocess_chat_one(
                messages,
                chat_template_kwargs=self.chat_template_kwargs,
                add_generation_prompt=not has_prefix,
                continue_final_message=has_prefix,
                mm_processor_kwargs=json.loads(request.preprocessing) if request.preprocessing else None,
            )
        engine_input = cast("TokensInput", rendered).copy()
        token_ids = list(engine_input["prompt_token_ids"])
        if self.delimiters.is_open(token_ids):
            # This chat template cannot disable reasoning, so close the block that it opens.
            token_ids = close_reasoning(token_ids, self.delimiters, self.tokenizer)
        if request.append_eos:
            token_ids.append(self.tokenizer.eos_token_id)
        engine_input["prompt_token_ids"] = token_ids
        return engine_input

    def _parse_output(
        self, request: GenerationRequest, sampling_params: SamplingParams, output: RequestOutput
    ) -> RecordedCompletion:
        completion = output.outputs[0]
        token_ids, hidden_size = list(completion.token_ids), self.model_info.hidden_size
        # The worker returns its per-token values in vLLM's `routed_experts` field.
        rows = torch.tensor(completion.routed_experts)
        column_ends = list(accumulate((layout.NUM_GATE_VALUES, NUM_CANDIDATES, NUM_CANDIDATES, 1)))
        gate_values, candidate_ids, logprobs, entropy, hidden_states = rows.tensor_split(column_ends, dim=1)
        hidden_states = hidden_states.unflatten(1, (hidden_states.shape[1] // hidden_size, hidden_size))
        return RecordedCompletion(
            request,
            token_ids,
            TokenTextDecoder(self.tokenizer, output.prompt_token_ids, sampling_params)(token_ids),
            finished=completion.finish_reason == "stop",
            gate_values=gate_values.clone(),
            candidate_ids=candidate_ids.long(),
            logprobs=logprobs.clone(),
            entropy=entropy.flatten().clone(),
            hidden_states=hidden_states[:, :-1].bfloat16(),
            final_hidden_states=hidden_states[:, -1:].flatten(1).bfloat16(),
        )


@contextmanager
def _convert_to_user_error(context: str, *error_types: type[Exception]) -> Iterator[None]:
    """Re-raise `error_types`, which vLLM uses for invalid input, as a UserError prefixed by `context`."""
    try:
        yield
    except UserError:
        raise
    except error_types as error:
        reason = str(error)
        if isinstance(error, ValidationError):
            reason = "; ".join(": ".join([*map(str, item["loc"]), item["msg"]]) for item in error.errors())
        raise UserError(f"{context}: {reason}") from error


def _check_engine_args(engine_args: Mapping[str, object]) -> None:
    from vllm import LLM, EngineArgs

    valid_names = {field.name for field in dataclasses.fields(EngineArgs)} | set(
        inspect.signature(LLM).parameters
    )
    if invalid_names := engine_args.keys() - (valid_names - {"model", "kwargs"}):
        raise UserError(
            f"--engine-args has keys that vLLM does not accept: {', '.join(sorted(invalid_names))}"
        )
    if (size := engine_args.get("pipeline_parallel_size", 1)) != 1:
        raise UserError(
            f"--engine-args sets pipeline_parallel_size to {size!r}, but calibration reads every layer in "
            "one worker; use tensor_parallel_size instead"
        )


def _build_cpu_defaults(model: str, revision: str | None) -> Mapping[str, object]:
    return {
        **CPU_DEFAULTS,
        "mm_processor_kwargs": config.get_single_tile_kwargs(model, revision),
        # Fitting does not need float32 precision, and bfloat16 halves its time.
        "dtype": "bfloat16" if has_bfloat16() else "auto",
    }


@lru_cache(maxsize=64)
def _load_image_part(path: Path) -> dict[str, object]:
    from groundsteer.vllm_adapter.image_io import DownscalingImageIO

    data = path.read_bytes()
    image = DownscalingImageIO().load_bytes(data).media
    return {"type": "image_pil", "image_pil": image, "uuid": hashlib.sha256(data).hexdigest()}


def _build_messages(request: GenerationRequest) -> list[ChatCompletionMessageParam]:
    image_part = _load_image_part(request.image_path) if request.image_path else None
    messages = cast("list[ChatCompletionMessageParam]", request.prompt.build_messages(image_part))
    if (prefix := request.assistant_prefix) is not None:
        messages.append({"role": "assistant", "content": [{"type": "text", "text": prefix}]})
    return messages


def _build_sampling_params(request: GenerationRequest, plan: SteeringPlan) -> SamplingParams:
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    schema = request.prompt.grammar
    return SamplingParams(
        temperature=request.temperature,
        max_tokens=request.prompt.max_tokens,
        seed=request.seed,
        structured_outputs=StructuredOutputsParams(json=schema) if schema else None,
        extra_args={PLUGIN_KEY: (plan.skip_retraction("grammar") if schema else plan).build_args()},
    )
