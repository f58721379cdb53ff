"""Checks the API key and the body limits, and resolves `steering`, before a request reaches its route."""

import asyncio
import json
import os
from collections.abc import Awaitable
from http import HTTPStatus

from starlette.datastructures import Headers, State
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

from groundsteer.api import aliases
from groundsteer.api.null_fields import remove_null_fields
from groundsteer.api.resolver import resolve_steering
from groundsteer.steering.plan import SettingsError
from groundsteer.vllm_adapter.frontend import body_limits, request_context

HEALTH_ROUTES = frozenset({"/health", "/ping"})
PUBLIC_ROUTES = HEALTH_ROUTES | {"/", "/metrics", "/playground", "/docs", "/redoc", "/openapi.json"}
PUBLIC_PREFIXES = ("/static/", "/playground/")
# The bodies of all requests in progress may total this many times --max-body-mb.
MAX_BUFFERED_BODIES = 10
# Without this timeout, a client that stalls with its connection open would keep its buffer indefinitely.
UPLOAD_TIMEOUT_SECONDS = 60
# A body with more bytes or values than these blocks the event loop long enough to delay other requests.
LARGE_BODY_BYTES, LARGE_BODY_VALUES = 4 << 20, 1000
# Long enough for the event loop to accept a connection and respond to it.
YIELD_INTERVAL_SECONDS = 0.01
SHUTDOWN_MESSAGE = "The server is shutting down. Send the request again, to another one."
RETRY_AFTER_HEADER = (b"retry-after", b"1")


class RequestError(Exception):
    """A rejected request. `response` has the format of vLLM's errors."""

    def __init__(self, status: int, message: str, parameter: str | None = None) -> None:
        error_type = "BadRequestError" if status == 400 else HTTPStatus(status).phrase
        error = {"message": message, "type": error_type, "param": parameter, "code": status}
        # ASCII escapes, because a client's JSON key may contain a lone surrogate.
        self.response = Response(json.dumps({"error": error}), status, media_type="application/json")


def _get_route_path(scope: Scope) -> str:
    """Return the path that Starlette's router matches: the request's path without --root-path."""
    path, root_path = scope["path"], scope.get("root_path", "")
    return path.removeprefix(root_path) if f"{path}/".startswith(f"{root_path}/") else path


async def _receive_with_timeout(receive: Receive) -> Message:
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
            return await receive()
    except TimeoutError:
        raise RequestError(408, f"The request body stalled for {UPLOAD_TIMEOUT_SECONDS} seconds.") from None


class AdmissionMiddleware:
    """Buffers and checks each body, then calls the app with `request_context.current_context` set."""

    def __init__(self, app: ASGIApp, state: State) -> None:
        self.app, self.state = app, state
        api_keys = [key for key in state.args.api_key or [os.environ.get("VLLM_API_KEY")] if key]
        self.authentication = AuthenticationMiddleware(app, api_keys) if api_keys else None
        self.max_body_bytes = state.args.max_body_mb << 20
        # The total bytes of the bodies of all requests in progress.
        self.total_buffered_bytes = 0
        self.large_body_lock = asyncio.Lock()

    @property
    def draining(self) -> bool:
        return getattr(self.state, "draining", False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        is_response_replaced = False

        async def send_response_start(message: Message) -> None:
            nonlocal is_response_replaced
            if message["status"] == 500 and self.draining:
                # The request was admitted before the shutdown signal, and reached the engine after it.
                await RequestError(503, SHUTDOWN_MESSAGE).response(scope, receive, send_with_retry_after)
                is_response_replaced = True
                return
            if message["status"] == 503 and b"retry-after" not in dict(message["headers"]):
                message["headers"] = [*message["headers"], RETRY_AFTER_HEADER]
            await send(message)

        def send_with_retry_after(message: Message) -> Awaitable[None]:
            """Not a coroutine, which would add a stack frame to every streamed token."""
            if "status" in message:
                return send_response_start(message)
            return asyncio.sleep(0) if is_response_replaced else send(message)

        route = _get_route_path(scope)
        if route in HEALTH_ROUTES and self.draining:
            return await RequestError(503, SHUTDOWN_MESSAGE).response(scope, receive, send_with_retry_after)
        if route in PUBLIC_ROUTES or route.startswith(PUBLIC_PREFIXES):
            # None of these reads a body, so an unauthenticated client cannot consume memory.
            return await self.app(scope, receive, send_with_retry_after)
        headers, body, json_counter = Headers(scope=scope), bytearray(), body_limits.JsonCounter()
        pending_messages: list[Message] = []

        async def replay_body() -> Message:
            return pending_messages.pop() if pending_messages else await receive()

        received_bytes = 0
        try:
            try:
                self._check_api_key(headers)
                self._check_size(int(headers.get("content-length", 0)), 0)
                while True:
                    message = await _receive_with_timeout(receive)
                    if message["type"] == "http.disconnect":
                        return
                    if self.draining:
                        raise RequestError(503, SHUTDOWN_MESSAGE)
                    chunk = message.get("body", b"")
                    self._check_size(received_bytes + len(chunk), received_bytes)
                    body += chunk
                    received_bytes += len(chunk)
                    self.total_buffered_bytes += len(chunk)
                    # A multipart body starts with its boundary, where any JSON parser stops.
                    if not body.startswith(b"--"):
                        json_counter.add_chunk(chunk)
                    if not message.get("more_body"):
                        break
                context = await self._parse_with_throttling(route, body, json_counter)
            except SettingsError as error:
                return await RequestError(400, str(error), error.parameter).response(
                    scope, receive, send_with_retry_after
                )
            except RequestError as error:
                return await error.response(scope, receive, send_with_retry_after)
            pending_messages.append({"type": "http.request", "body": bytes(body)})
            body.clear()
            with request_context.activate_context(context):
                await self.app(scope, replay_body, send_with_retry_after)
        finally:
            self.total_buffered_bytes -= received_bytes

    def _check_api_key(self, headers: Headers) -> None:
        if self.authentication and not self.authentication.verify_token(headers):
            raise RequestError(401, "Send the API key as `Authorization: Bearer KEY`.")

    def _check_size(self, body_bytes: int, buffered_bytes: int) -> None:
        """`buffered_bytes` is the part of `body_bytes` that the total already includes."""
        if body_bytes > self.max_body_bytes:
            raise RequestError(413, f"The request body is over the limit of {self.max_body_bytes >> 20} MB.")
        if (
            body_bytes
            and self.total_buffered_bytes - buffered_bytes + body_bytes
            > MAX_BUFFERED_BODIES * self.max_body_bytes
        ):
            raise RequestError(503, "Too many large requests are in progress. Try again shortly.")

    async def _parse_with_throttling(
        self, route: str, body: bytearray, json_counter: body_limits.JsonCounter
    ) -> request_context.RequestContext | None:
        """Parse large bodies one at a time, yielding before and after, so that stalls do not accumulate."""
        if (
            len(body) < LARGE_BODY_BYTES
            and json_counter.num_objects + json_counter.num_commas < LARGE_BODY_VALUES
        ):
            return self._parse_request(route, body)
        async with self.large_body_lock:
            await asyncio.sleep(YIELD_INTERVAL_SECONDS)
            context = self._parse_request(route, body)
            await asyncio.sleep(YIELD_INTERVAL_SECONDS)
            return context

    def _parse_request(self, route: str, body: bytearray) -> request_context.RequestContext | None:
        fields = body_limits.parse_body(body)
        if not isinstance(fields, dict):
            return None
        has_changed = remove_null_fields(fields)
        body_limits.check_body_limits(route, fields, self.state.args.max_num_queued_reqs)
        if has_changed:
            body[:] = body_limits.serialize_body(fields)
        registry = self.state.profile_manager.registry
        if alias := aliases.resolve_alias(fields.get("model"), self.state.openai_serving_models, registry):
            aliases.rewrite_model_name(body, alias.model)
        return request_context.RequestContext(
            resolve_steering(route, fields, alias, self.state.args.rollout, registry)
        )
