"""Sends an evaluation's chat requests, with its sampling parameters and chat template variables."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from groundsteer.evaluate.client import Endpoint, EndpointError
from groundsteer.evaluate.judge import has_reasoning
from groundsteer.evaluate.response_types import ChatResponseJson
from groundsteer.evaluate.tasks import EvaluationJob
from groundsteer.prompt import Prompt, derive_seed
from groundsteer.steering.reasoning import REASONING_OFF

# Added to `max_tokens` for a model whose reasoning cannot be disabled.
REASONING_TOKEN_BUDGET = 2048


class ChatRequester:
    """Requests completions for `job` from `endpoint`, which must already be entered."""

    def __init__(self, endpoint: Endpoint, job: EvaluationJob) -> None:
        self._endpoint, self._temperature = endpoint, job.temperature
        template_kwargs = job.chat_template_kwargs
        # Only a groundsteer server gets a default, because other servers may reject unknown fields.
        if template_kwargs is None and endpoint.profiles is not None:
            template_kwargs = REASONING_OFF
        self.template_fields = {"chat_template_kwargs": template_kwargs} if template_kwargs else {}

    async def request_completion(
        self, image_path: Path, prompt: Prompt, extra_fields: Mapping[str, object], needs_answer: bool = True
    ) -> ChatResponseJson:
        """If `needs_answer`, repeat a request that is truncated with reasoning with a higher token limit."""
        fields = {
            "temperature": self._temperature,
            "seed": derive_seed(image_path, prompt.text),
            **extra_fields,
            **self.template_fields,
        }
        complete_chat = partial(self._endpoint.complete_chat, image_path, prompt)
        response = await complete_chat({"max_tokens": prompt.max_tokens, **fields})
        choice = response["choices"][0]
        if not (needs_answer and choice.get("finish_reason") == "length" and has_reasoning(choice)):
            return response
        try:
            return await complete_chat({"max_tokens": prompt.max_tokens + REASONING_TOKEN_BUDGET, **fields})
        except EndpointError as error:
            if not error.is_invalid_request:
                raise
            # That `max_tokens` exceeds the context length, so let the context length be the limit.
            return await complete_chat(fields)
