"""`groundsteer.LLM`. Import it from there, which sets up the environment before vLLM is imported."""

import json
import os
import weakref
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import count
from typing import Any, Self

from PIL.Image import Image
from tqdm.auto import tqdm
from vllm import RequestOutput, SamplingParams
from vllm.inputs import PromptType
from vllm.lora.request import LoRARequest
from vllm.renderers.inputs.preprocess import conversation_to_seq, prompt_to_seq
from vllm.tokenizers import TokenizerLike

from calibration_artifacts.errors import UserError
from groundsteer.api.resolver import resolve_steering
from groundsteer.event_loop import Job, run_jobs
from groundsteer.vllm_adapter.embedded_server import EmbeddedServer, build_embedded_args
from groundsteer.vllm_adapter.frontend import offline_generation
from groundsteer.vllm_adapter.frontend.offline_generation import (
    ChatTemplateOptions,
    OfflineRequest,
    RenderedPrompt,
)
from groundsteer.vllm_adapter.image_io import DownscalingImageIO
from groundsteer.vllm_adapter.server_options import DEFAULT_MAX_CONCURRENCY, ServerOptions

type Conversation = list[dict[str, Any]]
type ProfileSource = str | os.PathLike[str]
# A value of a request's `steering` field.
type SteeringValue = bool | dict[str, Any] | None
type OneOrEach[T] = T | Sequence[T]

# The caller is also the operator, so a call may replace the chat template and the preprocessing.
TRUST_FLAGS = ["--trust-request-chat-template", "--trust-request-mm-kwargs"]


def _broadcast(name: str, value: Any, num_prompts: int) -> Sequence[Any]:
    """Return a value for each prompt, from one for all of them or a sequence."""
    if not isinstance(value, Sequence) or isinstance(value, str):
        return [value] * num_prompts
    if len(value) != num_prompts:
        raise UserError(f"`{name}` has {len(value)} items for {num_prompts} prompts; pass one, or one each")
    return value


@contextmanager
def _annotate_error(prompt_index: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"Raised for the prompt at index {prompt_index}.")
        raise


def _convert_images(value: Any, image_io: DownscalingImageIO, images: list[Image]) -> Any:
    """Copy a prompt's lists and dicts, with each PIL image converted. Append those to `images`."""
    if isinstance(value, Image):
        images.append(image_io.convert_image(value))
        return images[-1]
    if isinstance(value, dict):
        # A video's frames have a loader of their own.
        return {
            key: item if key == "video" else _convert_images(item, image_io, images)
            for key, item in value.items()
        }
    return [_convert_images(item, image_io, images) for item in value] if isinstance(value, list) else value


class LLM:
    """Generates like `vllm.LLM`, with the steering, defaults and reports of `groundsteer serve`."""

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        profile: OneOrEach[ProfileSource] | None = None,
        default_steering: bool | dict[str, Any] = True,
        same_model_as: str | None = None,
        allow_private_host: OneOrEach[str] = (),
        max_concurrency: int = DEFAULT_MAX_CONCURRENCY,
        **engine_args: Any,
    ) -> None:
        """Start the engine. It stops at `shutdown`, when this object is collected, or at exit.

        `max_concurrency` limits the prompts in progress. Every other argument is the flag of
        `groundsteer serve` with that name, which includes vLLM's engine arguments.
        """
        if not isinstance(max_concurrency, int) or max_concurrency < 1:
            raise UserError(f"max_concurrency must be a positive integer, not {max_concurrency!r}")
        profiles = [profile] if isinstance(profile, str | os.PathLike) else profile or ()
        options = ServerOptions(
            profile=[os.fspath(source) for source in profiles],
            default_steering=json.dumps(default_steering),
            same_model_as=same_model_as,
            allow_private_host=[allow_private_host]
            if isinstance(allow_private_host, str)
            else allow_private_host,
        )
        args = build_embedded_args(options, TRUST_FLAGS, engine_args | {"model": model})
        self._server = EmbeddedServer(args)
        weakref.finalize(self, self._server.request_shutdown).atexit = False
        self._request_ids = count()
        self.max_concurrency, self.model_config = max_concurrency, self._server.engine.model_config
        self._image_io = DownscalingImageIO(**args.media_io_kwargs.get("image", {}))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """Stop the engine and release its memory."""
        self._server.shutdown()

    def get_tokenizer(self) -> TokenizerLike:
        return self._server.engine.renderer.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        """Return vLLM's defaults, updated from the model's generation config."""
        return SamplingParams.from_optional(**self.model_config.get_diff_sampling_param())

    def chat(
        self,
        messages: OneOrEach[Conversation],
        sampling_params: OneOrEach[SamplingParams] | None = None,
        use_tqdm: bool | Callable[..., tqdm] = True,
        lora_request: OneOrEach[LoRARequest | None] = None,
        priority: OneOrEach[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
        *,
        steering: OneOrEach[SteeringValue] = None,
    ) -> list[RequestOutput]:
        """Return an output for each conversation, in order. Each completion's `steering` is its report.

        `steering` takes the values of a request's `steering` field. The rest is as in `vllm.LLM.chat`.
        """
        conversations: Sequence[Any] = conversation_to_seq(messages)  # type: ignore[arg-type]
        for index, conversation in enumerate(conversations):
            is_list = isinstance(conversation, list) and conversation
            if not (is_list and all(isinstance(item, dict) and "role" in item for item in conversation)):
                raise UserError(f"conversation {index} is not a list of messages, each a dict with a `role`")
        template_options = {
            "chat_template": chat_template,
            "chat_template_content_format": chat_template_content_format,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template_kwargs": chat_template_kwargs,
            "mm_processor_kwargs": mm_processor_kwargs,
        }
        render = partial(
            offline_generation.render_conversation,
            request=ChatTemplateOptions.model_validate({"messages": [], **template_options}),
            tools=tools,
            tokenization_kwargs=tokenization_kwargs or {},
        )
        bodies = [{"messages": conversation, "tools": tools} for conversation in conversations]
        requests = self._build_requests(bodies, sampling_params, steering, lora_request, priority)
        return self._run_requests(requests, conversations, render, use_tqdm)

    def generate(
        self,
        prompts: OneOrEach[PromptType],
        sampling_params: OneOrEach[SamplingParams] | None = None,
        *,
        steering: OneOrEach[SteeringValue] = None,
        use_tqdm: bool | Callable[..., tqdm] = True,
        lora_request: OneOrEach[LoRARequest | None] = None,
        priority: OneOrEach[int] | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Like `chat`, for the prompts of `vllm.LLM.generate`. They have no question, and so no premises."""
        prompt_list = prompt_to_seq(prompts)
        render = partial(
            offline_generation.render_prompt,
            tokenization_kwargs=tokenization_kwargs or {},
            mm_processor_kwargs=mm_processor_kwargs,
        )
        bodies: list[dict[str, Any]] = [{}] * len(prompt_list)
        requests = self._build_requests(bodies, sampling_params, steering, lora_request, priority)
        return self._run_requests(requests, prompt_list, render, use_tqdm)

    def _build_requests(
        self,
        bodies: Sequence[dict[str, Any]],
        sampling_params: OneOrEach[SamplingParams] | None,
        steering: OneOrEach[SteeringValue],
        lora_request: OneOrEach[LoRARequest | None],
        priority: OneOrEach[int] | None,
    ) -> list[OfflineRequest]:
        """Validate the settings of every prompt before any runs. `bodies` stand in for HTTP bodies."""
        if not self._server.is_running:
            raise RuntimeError("The engine of this LLM has stopped; create another LLM")
        state, requests = self._server.app.state, []
        arguments = {
            "sampling_params": self.get_default_sampling_params()
            if sampling_params is None
            else sampling_params,
            "steering": steering,
            "lora_request": lora_request,
            "priority": priority or 0,
        }
        columns = [_broadcast(name, value, len(bodies)) for name, value in arguments.items()]
        for body, params, settings, adapter, prompt_priority in zip(bodies, *columns):
            if not isinstance(params, SamplingParams):
                raise TypeError(f"`sampling_params` takes SamplingParams, not {type(params).__name__}")
            resolved = resolve_steering(
                "/v1/chat/completions",
                body | {"steering": settings},
                None,
                state.args.rollout,
                state.profile_manager.registry,
            )
            requests.append(
                OfflineRequest(str(next(self._request_ids)), params, resolved, adapter, prompt_priority)
            )
        return requests

    def _run_requests(
        self,
        requests: Sequence[OfflineRequest],
        prompts: Sequence[Any],
        render: Callable[..., Awaitable[RenderedPrompt]],
        use_tqdm: bool | Callable[..., tqdm],
    ) -> list[RequestOutput]:
        state = self._server.app.state

        def create_jobs() -> Iterator[Job[RequestOutput]]:
            for index, (request, prompt) in enumerate(zip(requests, prompts)):
                images: list[Image] = []
                # On this thread, because prompts may share an image that Pillow has not loaded yet.
                with _annotate_error(index):
                    prompt = _convert_images(prompt, self._image_io, images)
                yield Job(generate_output(index, request, prompt, images))

        async def generate_output(
            index: int, request: OfflineRequest, prompt: Any, images: list[Image]
        ) -> RequestOutput:
            with _annotate_error(index):
                return await offline_generation.generate_output(
                    state, request, partial(render, state, prompt), images
                )

        create_progress_bar = use_tqdm if callable(use_tqdm) else partial(tqdm, disable=not use_tqdm)
        with closing(run_jobs(create_jobs(), self.max_concurrency)) as outputs:
            return list(create_progress_bar(outputs, total=len(requests), desc="Processed prompts"))
