"""Labels objects as present or absent by querying a judge model at an OpenAI-compatible endpoint."""

import asyncio
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from pathlib import Path
from typing import cast

from tqdm import tqdm

from groundsteer.datasets.questions import POPE_PROMPT
from groundsteer.evaluate.client import (
    MAX_CONCURRENT_IMAGES,
    BlockedPromptError,
    Endpoint,
    EndpointError,
    run_concurrently,
)
from groundsteer.evaluate.response_types import ChoiceJson, TopLogprobJson
from groundsteer.prompt import Prompt
from groundsteer.text.inflection import add_article, pluralize
from groundsteer.text.yes_no import parse_yes_no, strip_reasoning

# The log-odds assigned to an answer without logprobs: a probability of about 0.95.
TEXT_ANSWER_LOG_ODDS = 3.0
# A judge that labels a smaller fraction of at least MIN_ANSWER_COUNT questions is unusable.
MIN_LABELLED_FRACTION = 0.1
MIN_ANSWER_COUNT = 10
# Blocked prompts return sooner than answers, so the first images to finish are a biased sample.
EARLY_CHECK_IMAGE_COUNT = 2 * MAX_CONCURRENT_IMAGES


class QueryMode(Enum):
    """The request variants to try, most informative first."""

    LOGPROBS = auto()
    SHORT_TEXT = auto()
    # Reasoning models reject a token limit, or exhaust it before they answer.
    UNLIMITED = auto()


_REQUEST_FIELDS: dict[QueryMode, dict[str, object]] = {
    QueryMode.LOGPROBS: {"temperature": 0, "max_tokens": 1, "logprobs": True, "top_logprobs": 10},
    QueryMode.SHORT_TEXT: {"temperature": 0, "max_tokens": 12},
    QueryMode.UNLIMITED: {},
}


def is_unusable_judge(labelled_count: int, answer_count: int) -> bool:
    """Return whether too few of a judge's answers were a clear yes or no."""
    return answer_count >= MIN_ANSWER_COUNT and labelled_count < MIN_LABELLED_FRACTION * answer_count


def _get_first_token_logprobs(choice: ChoiceJson) -> list[TopLogprobJson]:
    tokens = (choice.get("logprobs") or {}).get("content")
    return (tokens[0].get("top_logprobs") or []) if tokens else []


def _normalize_token(token_text: str) -> str:
    return token_text.strip(" Ġ▁").lower()


def compute_yes_log_odds(choice: ChoiceJson) -> float | None:
    """Return log(P(yes) / P(no)) for the first token, or None if its top logprobs contain neither."""
    top_logprobs = _get_first_token_logprobs(choice)
    p_yes, p_no = (
        sum(math.exp(entry["logprob"]) for entry in top_logprobs if _normalize_token(entry["token"]) == word)
        for word in ("yes", "no")
    )
    if not (p_yes or p_no):
        return None
    # The lowest listed probability is an upper bound for any token that is not listed.
    p_unlisted = max(math.exp(min(entry["logprob"] for entry in top_logprobs)), 1e-30)
    return math.log((p_yes or p_unlisted) / (p_no or p_unlisted))


def _get_content(choice: ChoiceJson) -> str:
    # Mistral's reasoning models return a list of thinking and text parts.
    content = cast(str | list[dict[str, str]], choice["message"].get("content") or "")
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def has_reasoning(choice: ChoiceJson) -> bool:
    """Return whether the message contains reasoning, in a separate field or inline."""
    message, content = choice["message"], _get_content(choice)
    has_reasoning_field = bool(message.get("reasoning") or message.get("reasoning_content"))
    return has_reasoning_field or strip_reasoning(content) != content.strip()


def _parse_first_token(choice: ChoiceJson) -> float | None:
    """Return the log-odds of yes, if the most likely first token is itself yes or no."""
    top_logprobs = _get_first_token_logprobs(choice)
    top_token = max(top_logprobs, key=lambda entry: entry["logprob"])["token"] if top_logprobs else ""
    return compute_yes_log_odds(choice) if _normalize_token(top_token) in ("yes", "no") else None


def _parse_text_answer(choice: ChoiceJson, object_name: str, mode: QueryMode) -> float | None:
    text = strip_reasoning(_get_content(choice)).lower()
    if choice.get("finish_reason") in ("length", "content_filter") and not (
        # A low `max_tokens` usually truncates only the explanation that follows the answer.
        mode is QueryMode.SHORT_TEXT and re.match(r"\W*(yes|no)\b", text)
    ):
        return None
    is_yes = parse_yes_no(text)
    # "There is a chair" does not confirm a bench.
    noun = object_name.split()[-1].lower()
    if is_yes is None or (is_yes and not any(word in text for word in ("yes", noun, pluralize(noun)))):
        return None
    return TEXT_ANSWER_LOG_ODDS if is_yes else -TEXT_ANSWER_LOG_ODDS


class RemoteJudge:
    """A judge model. Responses are cached in the SQLite file `cache_path`, so no request is sent twice."""

    def __init__(
        self, url: str, api_key: str | None, model: str | None, cache_path: Path, concurrency: int = 64
    ) -> None:
        self.endpoint = Endpoint(url, api_key, model, cache_path, concurrency, list_models=not model)
        self._modes = list(QueryMode)
        self._is_reasoning_model = False
        self._log_odds: dict[tuple[Path, str], float | None] = {}
        self._last_unparsed_response = ""

    @property
    def answer_count(self) -> int:
        """The number of distinct questions so far."""
        return len(self._log_odds)

    @property
    def unlabelled_count(self) -> int:
        """How many of `answer_count` got no clear yes or no."""
        return sum(log_odds is None for log_odds in self._log_odds.values())

    def fetch_model_name(self) -> str:
        """Connect and return the model name. Call it first, to fail early on a wrong URL or API key."""
        self.query_log_odds([])
        return self.endpoint.model

    def query_log_odds(self, pairs: Sequence[tuple[Path, str]]) -> list[float | None]:
        """Return the log-odds of presence for each (image path, object name), or None if unlabelled.

        Raises EndpointError if almost no answer is a clear yes or no.
        """
        was_reasoning_model = self._is_reasoning_model
        asyncio.run(self._query_pairs(pairs))
        if self._is_reasoning_model and not was_reasoning_model:
            # Truncated answers from before the detection may have been reasoning. The rest are cached.
            asyncio.run(self._query_pairs(pairs))
        self._check_labelled_fraction()
        return [self._log_odds[pair] for pair in pairs]

    def _check_labelled_fraction(self) -> None:
        labelled_count = self.answer_count - self.unlabelled_count
        if is_unusable_judge(labelled_count, self.answer_count):
            raise EndpointError(
                f"The judge {self.endpoint.model} at {self.endpoint.url} gave a clear yes or no to only "
                f"{labelled_count} of {self.answer_count} questions. "
                f"One response: {self._last_unparsed_response}. "
                "Set --judge and --judge-model to a model that accepts images and answers in English."
            )

    async def _query_pairs(self, pairs: Sequence[tuple[Path, str]]) -> None:
        pairs_by_image: dict[Path, list[tuple[Path, str]]] = defaultdict(list)
        for pair in dict.fromkeys(pairs):
            pairs_by_image[pair[0]].append(pair)
        finished_image_count = 0

        async def query_pair(pair: tuple[Path, str]) -> None:
            self._log_odds[pair] = await self._query_object(*pair)
            progress.update()

        async def query_image(image_pairs: list[tuple[Path, str]]) -> None:
            nonlocal finished_image_count
            # The first question leaves the image in the server's prefix cache for the others.
            await query_pair(image_pairs[0])
            await run_concurrently(image_pairs[1:], query_pair)
            finished_image_count += 1
            if finished_image_count == EARLY_CHECK_IMAGE_COUNT:
                self._check_labelled_fraction()

        async with self.endpoint:
            with tqdm(total=len(set(pairs)), unit="object", desc="Judging", disable=not pairs) as progress:
                await run_concurrently(pairs_by_image.values(), query_image, MAX_CONCURRENT_IMAGES)

    async def _query_object(self, image_path: Path, object_name: str) -> float | None:
        """Return the log-odds of presence from the first query mode that yields a clear answer."""
        prompt = Prompt.from_text(POPE_PROMPT.replace("{a}", add_article(object_name)))
        unsupported_modes = set()
        for mode in self._modes:
            if self._is_reasoning_model and mode is not QueryMode.UNLIMITED:
                continue
            fields = _REQUEST_FIELDS[mode] | self.endpoint.unsteered_fields
            try:
                response = await self.endpoint.complete_chat(image_path, prompt, fields)
            except BlockedPromptError as error:
                self._last_unparsed_response = str(error)
                return None
            except EndpointError as error:
                if not error.is_invalid_request or mode is QueryMode.UNLIMITED:
                    raise
                unsupported_modes.add(mode)
                continue
            choice = response["choices"][0]
            content, finish_reason = _get_content(choice), choice.get("finish_reason")
            if has_reasoning(choice):
                self._is_reasoning_model = True
                if mode is not QueryMode.UNLIMITED:
                    continue
            if mode is QueryMode.LOGPROBS:
                log_odds = _parse_first_token(choice)
                if not _get_first_token_logprobs(choice):
                    unsupported_modes.add(mode)
            else:
                log_odds = _parse_text_answer(choice, object_name, mode)
            if log_odds is not None:
                # Only this success shows that the earlier failures were due to the mode, not the image.
                self._modes = [mode for mode in self._modes if mode not in unsupported_modes]
                return log_odds
            self._last_unparsed_response = f"{content[-200:]!r} (finish_reason {finish_reason!r})"
            is_complete = mode is not QueryMode.LOGPROBS and content.strip() and finish_reason != "length"
            if is_complete or finish_reason == "content_filter":
                break
        return None
