"""A client for OpenAI-compatible endpoints, which caches responses so that an interrupted run resumes."""

import asyncio
import base64
import hashlib
import io
import json
import re
import sqlite3
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Self, cast

import httpx
from PIL import Image
from pydantic import JsonValue
from tenacity import RetryCallState, retry, retry_if_exception, stop_after_attempt, wait_exponential_jitter

from calibration_artifacts.errors import UserError
from groundsteer.evaluate.response_types import ChatResponseJson, ListingEntry
from groundsteer.image_codecs import encode_portable_image
from groundsteer.prompt import Prompt

MAX_ATTEMPTS = 6
RETRYABLE_STATUSES = (408, 429, *range(500, 600))
MAX_RETRY_DELAY_SECONDS = 60
# Small enough that an image's encoder output is still in the server's cache when its next request arrives.
MAX_CONCURRENT_IMAGES = 24
# The error codes with which Azure and OpenAI reject one prompt or image.
_CONTENT_FILTER_CODE = re.compile(r"content_filter|content_policy_violation")
_compute_backoff = wait_exponential_jitter(max=MAX_RETRY_DELAY_SECONDS)


class EndpointError(UserError):
    """The endpoint is unreachable or unusable. `status` is 0 unless an HTTP status caused the error."""

    def __init__(self, message: str, status: int = 0, retryable: bool = False, retry_after: str = "") -> None:
        super().__init__(message)
        self.status, self.retryable, self.retry_after = status, retryable, retry_after

    @property
    def is_invalid_request(self) -> bool:
        """Whether the endpoint rejected the request body. A request with other fields may succeed."""
        return self.status in (400, 422)


class BlockedPromptError(EndpointError):
    """The endpoint's content filter rejected this prompt or image. Other requests may succeed."""


def _get_retry_delay(state: RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    if isinstance(error, EndpointError) and error.retry_after.isdecimal():
        return min(int(error.retry_after), MAX_RETRY_DELAY_SECONDS)
    return _compute_backoff(state)


def _has_message(response: ChatResponseJson) -> bool:
    return isinstance(response["choices"][0].get("message"), dict)


async def run_concurrently[Item](
    items: Collection[Item], process_item: Callable[[Item], Awaitable[None]], concurrency: int | None = None
) -> None:
    """Start `process_item` on `items` in order. The first error cancels the rest and is raised unwrapped."""
    pending_items = iter(items)

    async def run_worker() -> None:
        for item in pending_items:
            await process_item(item)

    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(concurrency or len(items)):
                workers.create_task(run_worker())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def _build_image_part(data: bytes, media_type: str) -> dict[str, JsonValue]:
    return {
        "type": "image_url",
        "image_url": {"url": f"data:{media_type};base64,{base64.b64encode(data).decode()}"},
    }


@lru_cache(maxsize=2 * MAX_CONCURRENT_IMAGES)
def _load_image_part(path: Path, mtime_ns: int) -> tuple[dict[str, JsonValue], str]:
    """Return the image's message content part and SHA-256. `mtime_ns` only extends the cache key."""
    data, media_type = encode_portable_image(path.read_bytes())
    return _build_image_part(data, media_type), hashlib.sha256(data).hexdigest()


def _normalize_base_url(url: str) -> str:
    base_url = url.rstrip("/").removesuffix("/chat/completions")
    try:
        parsed_url = httpx.URL(base_url)
        is_valid = parsed_url.scheme in ("http", "https") and bool(parsed_url.host)
    except (httpx.InvalidURL, UnicodeError):
        is_valid = False
    if not is_valid:
        raise EndpointError(f"{url!r} is not an HTTP or HTTPS URL; use the form http://127.0.0.1:8000/v1")
    return base_url if parsed_url.path.strip("/") else f"{base_url}/v1"


def _open_response_cache(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        connection = sqlite3.connect(path, isolation_level=None)
        connection.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; CREATE TABLE IF NOT EXISTS "
            "replies (key PRIMARY KEY, reply)"
        )
    except sqlite3.DatabaseError as error:
        raise UserError(f"Cannot open the response cache {path}: {error}") from None
    return connection


class Endpoint:
    """A reusable async context manager. The first entry discovers the served model and profiles."""

    def __init__(
        self,
        url: str,
        api_key: str | None,
        model: str | None,
        cache_path: Path,
        concurrency: int,
        list_models: bool = True,
    ) -> None:
        """Without `list_models`, `model` is required and /models is never requested."""
        self._list_models = list_models
        self.url, self.model = _normalize_base_url(url), model or ""
        self._api_key, self._cache_path, self._concurrency = api_key, cache_path, concurrency
        # None unless this is a groundsteer server.
        self.profiles: list[ListingEntry] | None = None
        self._identity: list[object] = []

    async def __aenter__(self) -> Self:
        try:
            self._http_client = httpx.AsyncClient(
                base_url=self.url,
                headers={"Authorization": f"Bearer {self._api_key}"} if self._api_key else {},
                timeout=httpx.Timeout(900, connect=10),
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            )
        except ValueError as error:
            raise EndpointError(f"Invalid API key or proxy setting for {self.url}: {error}") from None
        self._cache = _open_response_cache(self._cache_path)
        self._semaphore = asyncio.Semaphore(self._concurrency)
        try:
            self._identity = self._identity or await self._fetch_identity()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http_client.aclose()
        self._cache.close()

    @property
    def unsteered_fields(self) -> dict[str, object]:
        """The request fields that disable steering. Empty for other servers, which may reject them."""
        return {} if self.profiles is None else {"steering": False}

    async def _fetch_identity(self) -> list[object]:
        """Return everything besides the request that a response depends on, for the cache key."""
        if not self._list_models:
            return await self._fetch_identity_without_model_list()
        models = await self._fetch_listing("models") or []
        if not (self.model or models):
            raise EndpointError(f"{self.url}/models lists no model; check the URL, or specify the model name")
        self.model = self.model or str(models[0]["id"])
        # Even an unsteered completion depends on the profiles, which can set the image preprocessing.
        self.profiles = await self._fetch_listing("steering/profiles")
        model_card = next((card for card in models if card["id"] == self.model), {})
        fingerprint = await self._fetch_fingerprint() if model_card.get("owned_by") == "vllm" else None
        return [self.url, self.model, model_card.get("root"), self.profiles, fingerprint]

    async def _fetch_identity_without_model_list(self) -> list[object]:
        """For gateways that serve only chat completions, and answer other routes with any error status."""
        try:
            self.profiles = await self._fetch_listing("steering/profiles")
        except EndpointError as error:
            if not error.status:
                raise
        # This request also reveals a wrong API key or model name before any long-running work.
        fingerprint = await self._fetch_fingerprint()
        # Hosted APIs change their fingerprint between requests, which would invalidate the cache.
        is_vllm = self.profiles is not None or (fingerprint and str(fingerprint[0]).startswith("vllm"))
        return [self.url, self.model, None, self.profiles, fingerprint if is_vllm else None]

    async def _fetch_listing(self, route: str) -> list[ListingEntry] | None:
        """Return the `data` list at `route`, or None if the endpoint does not serve that route."""
        try:
            return cast(list[ListingEntry] | None, (await self._send_request("GET", route)).get("data"))
        except EndpointError as error:
            if error.status in (0, 401, *RETRYABLE_STATUSES):
                raise
            return None

    async def _fetch_fingerprint(self) -> list[object]:
        """Return vLLM's configuration hash and a fixed image's token count, which reveal changed flags."""
        Image.new("RGB", (1280, 960)).save(blank_png := io.BytesIO(), "PNG")
        messages = Prompt.from_text("Hello.").build_messages(
            _build_image_part(blank_png.getvalue(), "image/png")
        )
        try:
            response = await self._post_chat(messages, {"max_tokens": 1, **self.unsteered_fields})
        except EndpointError as error:
            # This image may exceed a context length that the user's images fit in.
            if error.is_invalid_request or isinstance(error, BlockedPromptError):
                return []
            raise
        return [response.get("system_fingerprint"), (response.get("usage") or {}).get("prompt_tokens")]

    @retry(
        retry=retry_if_exception(lambda error: isinstance(error, EndpointError) and error.retryable),
        stop=stop_after_attempt(MAX_ATTEMPTS),
        wait=_get_retry_delay,
        reraise=True,
    )
    async def _send_request(self, method: str, route: str, body: object = None) -> dict[str, object]:
        try:
            request = self._http_client.build_request(method, route, json=body)
        except ValueError as error:
            # JSON has no NaN and UTF-8 no lone surrogate, and a flag or a prompt can contain either.
            raise EndpointError(f"Cannot encode the request to {self.url}/{route}: {error}") from None
        try:
            response = await self._http_client.send(request)
        except httpx.TransportError as error:
            # GET requests come first, when a wrong URL is more likely than a transient failure.
            message = f"Cannot reach {self.url}/{route}: {error!r}"
            raise EndpointError(message, retryable=method != "GET") from None
        if response.is_success and response.text.lstrip().startswith("{"):
            try:
                return response.json()
            except ValueError:
                raise EndpointError(
                    f"{response.url} returned invalid JSON: {response.text[:300]!r}"
                ) from None
        status = response.status_code
        hint = " Check the API key for this endpoint." if status == 401 else ""
        message = f"{response.url} returned HTTP {status}: {response.text[:300]!r}.{hint}"
        if status == 400 and _CONTENT_FILTER_CODE.search(response.text):
            raise BlockedPromptError(message, status)
        raise EndpointError(
            message, status, status in RETRYABLE_STATUSES, response.headers.get("Retry-After", "")
        )

    async def _post_chat(self, messages: Sequence[object], fields: Mapping[str, object]) -> ChatResponseJson:
        body = {"model": self.model, "messages": messages, **fields}
        response = await self._send_request("POST", "chat/completions", body)
        if not response.get("choices"):
            error_type = BlockedPromptError if response.get("choices") == [] else EndpointError
            raise error_type(f"{self.url} returned a response without choices: {json.dumps(response)[:300]}")
        return cast(ChatResponseJson, response)

    async def complete_chat(
        self,
        image_path: Path,
        prompt: Prompt,
        fields: Mapping[str, object],
        assistant_prefix: str | None = None,
    ) -> ChatResponseJson:
        """Return the chat completion for `prompt` on an image, from the cache if possible.

        `fields` are added to the request body. The model continues `assistant_prefix`, if given.
        """
        async with self._semaphore:
            mtime_ns = image_path.stat().st_mtime_ns
            image_part, image_digest = await asyncio.to_thread(_load_image_part, image_path, mtime_ns)
            key_parts = [self._identity, image_digest, prompt.build_messages(None), assistant_prefix, fields]
            cache_key = hashlib.sha256(json.dumps(key_parts, sort_keys=True).encode()).hexdigest()
            row = self._cache.execute("SELECT reply FROM replies WHERE key = ?", (cache_key,)).fetchone()
            # Caches from earlier versions may contain the response to a blocked prompt.
            if row and _has_message(cached_response := json.loads(row[0])):
                return cached_response
            messages: list[object] = list(prompt.build_messages(image_part))
            if assistant_prefix is not None:
                messages.append({"role": "assistant", "content": assistant_prefix})
                fields = {**fields, "continue_final_message": True, "add_generation_prompt": False}
            response = await self._post_chat(messages, fields)
        if not _has_message(response):
            # A blocked prompt. It is not cached, so that a later run retries it.
            response["choices"][0]["message"] = {"content": None}
            return response
        self._cache.execute("INSERT OR REPLACE INTO replies VALUES (?, ?)", (cache_key, json.dumps(response)))
        return response
