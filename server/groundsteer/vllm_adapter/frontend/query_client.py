"""Runs verification queries: one-token requests that are absent from usage and from the gate metrics."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from vllm import CompletionOutput, SamplingParams
from vllm.exceptions import GracefulHTTPError
from vllm.inputs import MultiModalInput
from vllm.multimodal.cache import factories
from vllm.renderers.online_renderer import OnlineRenderer

from calibration_artifacts.profile import Profile
from groundsteer.api import metrics
from groundsteer.steering.outputs import SteeredRequest
from groundsteer.steering.plan import SteeringPlan
from groundsteer.steering.reasoning import ReasoningDelimiters
from groundsteer.verification.signals import NUM_ANSWER_CANDIDATES, QueryAnswer, compute_yes_log_odds
from groundsteer.vllm_adapter.frontend.engine_client import SteeredClient
from groundsteer.vllm_adapter.frontend.profile_manager import ProfileManager
from groundsteer.vllm_adapter.frontend.query_template import QueryTemplate
from groundsteer.vllm_adapter.tokenizer import close_reasoning

# For each prompt, over all of its `n` choices. A span past the limit is scored without a query.
MAX_QUERIES = 64
# For each HTTP request, so that its queries do not fill the engine's queue.
MAX_CONCURRENT_QUERIES = 16
# The arguments of `engine.generate` that a query inherits from its request.
INHERITED_ARGUMENTS = ("lora_request", "priority", "data_parallel_rank", "trace_headers")
logger = logging.getLogger("vllm.groundsteer")


class QueryClient:
    """Holds what the queries of all requests share."""

    def __init__(
        self,
        client: SteeredClient,
        renderer: OnlineRenderer,
        profile_manager: ProfileManager,
        delimiters: ReasoningDelimiters,
    ) -> None:
        self.client, self.renderer = client, renderer
        self.profile_manager, self.delimiters = profile_manager, delimiters
        self.template: QueryTemplate | None = None
        self.decode_token = lru_cache(1 << 12)(lambda token_id: self.tokenizer.decode([token_id]))

    async def start(self) -> None:
        """Render the query template. Without it, spans are scored by their other signals."""
        vllm_config, model_config = self.client.engine.vllm_config, self.client.engine.model_config
        mm_config = model_config.multimodal_config
        if not (mm_config and (max_images := mm_config.get_limit_per_prompt("image"))):
            return
        try:
            if not self.client.has_logprobs or model_config.max_logprobs in (0, 1):
                raise ValueError("they need logprobs; see --logprobs-mode and --max-logprobs")
            if factories._get_cache_type(vllm_config) == "shm":
                raise ValueError("--mm-processor-cache-type shm may evict an image once its request ends")
            self.tokenizer = self.renderer.renderer.get_tokenizer()
            self.template = await QueryTemplate.render(self.renderer, self.delimiters, max_images)
        except Exception as error:
            # A model may have no chat template, or reject the test image. It is still served.
            logger.warning("Verification queries are disabled: %s", error)

    def encode_query(self, query: str) -> list[int]:
        """A query quotes generated text, which must not add a turn or an image placeholder."""
        token_ids = self.tokenizer.encode(query, add_special_tokens=False)
        return [token_id for token_id in token_ids if token_id not in self.delimiters.special_token_ids]


@dataclass
class QuerySession:
    """The queries about one prompt's images. Each distinct query runs once."""

    query_client: QueryClient
    prompt: MultiModalInput
    plan: SteeringPlan
    profile: Profile | None
    generate_arguments: Mapping[str, Any]
    semaphore: asyncio.Semaphore
    answers: dict[str, QueryAnswer | None] = field(default_factory=dict)

    async def run_queries(self, queries: list[str]) -> list[QueryAnswer | None]:
        """Return the answer to each of the distinct `queries`, or None for one that could not run."""
        # A query without the request's video or audio would be about something else.
        has_only_images = all(
            name == "image" or not ranges for name, ranges in self.prompt["mm_placeholders"].items()
        )
        new_queries = [query for query in queries if query not in self.answers]
        new_queries = new_queries[: MAX_QUERIES - len(self.answers)]
        if new_queries and has_only_images and self.query_client.template:
            async with AsyncExitStack() as stack:
                await stack.enter_async_context(self.query_client.profile_manager.pin_profile(self.profile))
                tasks = [asyncio.ensure_future(self._run_query(query)) for query in new_queries]
                for task in tasks:
                    stack.callback(task.cancel)
                self.answers |= dict(zip(new_queries, await asyncio.gather(*tasks)))
        return [self.answers.get(query) for query in queries]

    async def _run_query(self, query: str) -> QueryAnswer | None:
        shared = self.query_client
        assert shared.template
        prompt = shared.template.build_prompt(self.prompt, shared.encode_query(query))
        async with self.semaphore:
            result = await self._generate_token(prompt)
            if result and (token_id := result[0].token_ids[0]) in shared.delimiters.start_token_ids:
                # This model starts to reason whatever its template says.
                token_ids = [*prompt["prompt_token_ids"], token_id]
                prompt["prompt_token_ids"] = close_reasoning(token_ids, shared.delimiters, shared.tokenizer)
                result = await self._generate_token(prompt)
        if result is None:
            return None
        metrics.QUERIES.labels(self.plan.profile_label).inc()
        output, gate_values = result
        assert output.logprobs
        candidates = ((shared.decode_token(id_), entry.logprob) for id_, entry in output.logprobs[0].items())
        return QueryAnswer(compute_yes_log_odds(candidates), gate_values)

    async def _generate_token(self, prompt: MultiModalInput) -> tuple[CompletionOutput, list[float]] | None:
        """Return the first token and its gate values, or None if the context or the queue is full."""
        client = self.query_client.client
        model_config = client.engine.model_config
        if len(prompt["prompt_token_ids"]) >= model_config.max_model_len:
            return None
        num_logprobs = NUM_ANSWER_CANDIDATES if model_config.max_logprobs < 0 else model_config.max_logprobs
        params = SamplingParams(
            temperature=0, max_tokens=1, logprobs=min(NUM_ANSWER_CANDIDATES, num_logprobs), detokenize=False
        )
        request = SteeredRequest(self.plan.build_query_plan())
        arguments = {
            name: self.generate_arguments[name]
            for name in INHERITED_ARGUMENTS
            if name in self.generate_arguments
        }
        try:
            output = await client.generate_final_output(request, prompt, params, "query", **arguments)
        except GracefulHTTPError:
            return None
        if not output.outputs[0].token_ids:
            return None
        request.add_output(output)
        return output.outputs[0], request.choices[0].get_gate_values()[0]
