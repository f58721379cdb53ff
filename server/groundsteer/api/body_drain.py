"""Discards the rest of a request body after an early response, so that the client can read the response."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

IDLE_TIMEOUT_SECONDS = 5
TOTAL_TIMEOUT_SECONDS = 300


def _has_body(scope: Scope) -> bool:
    headers = Headers(scope=scope)
    return "transfer-encoding" in headers or headers.get("content-length", "0") != "0"


class BodyDrainMiddleware:
    """Sends an early response at once, but completes it only after the upload ends.

    Completing it closes a `Connection: close` socket. With unread data, that is a TCP reset, and a client
    that writes its whole body before it reads, such as urllib, never sees the status.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not _has_body(scope):
            return await self.app(scope, receive, send)
        is_uploading, is_end_deferred = True, False

        async def receive_and_track() -> Message:
            nonlocal is_uploading
            message = await receive()
            is_uploading = message.get("more_body", False)
            return message

        def send_or_defer_end(message: Message) -> Awaitable[None]:
            nonlocal is_end_deferred
            if is_uploading and message["type"] == "http.response.body" and not message.get("more_body"):
                is_end_deferred, message = True, {**message, "more_body": True}
            return send(message)

        await self.app(scope, receive_and_track, send_or_defer_end)
        if is_end_deferred:
            with suppress(TimeoutError):
                async with asyncio.timeout(TOTAL_TIMEOUT_SECONDS):
                    while is_uploading:
                        await asyncio.wait_for(receive_and_track(), IDLE_TIMEOUT_SECONDS)
            await send({"type": "http.response.body"})
