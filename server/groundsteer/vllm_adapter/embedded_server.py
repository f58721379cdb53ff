"""Runs the server's app and its engine from the calling process, with no socket."""

import atexit
import os
import secrets
import sys
from argparse import Namespace
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import AsyncExitStack, aclosing, contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any

import httpx

from groundsteer.event_loop import run_coroutine, start_coroutine
from groundsteer.vllm_adapter import launcher
from groundsteer.vllm_adapter.patches.engine_lifetime import EMBEDDED_ENV_VAR
from groundsteer.vllm_adapter.server_options import ServerOptions

if TYPE_CHECKING:
    from vllm import RequestOutput

# The caller bounds its own concurrency, shows its own progress, and has no clients to drain.
EMBEDDED_FLAGS = {
    "max_num_queued_reqs": None,
    "disable_log_stats": True,
    "shutdown_timeout": 0,
}
ENGINE_EXIT_TIMEOUT_SECONDS = 30


def build_embedded_args(
    options: ServerOptions, vllm_flags: list[str], overrides: Mapping[str, object] | None = None
) -> Namespace:
    """Return the arguments of an `EmbeddedServer`. `overrides` are vLLM's flags as keyword arguments."""
    args = launcher.build_vllm_args(options, vllm_flags, EMBEDDED_FLAGS, overrides)
    # This replaces any VLLM_API_KEY in the environment, which is meant for a server's clients.
    args.api_key = [secrets.token_hex()]
    return args


@contextmanager
def _isolate_engine_process() -> Iterator[None]:
    """Hide `__main__`, which a spawned process would otherwise run again unless the script has a guard."""
    main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    os.environ[EMBEDDED_ENV_VAR] = "1"
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module
        del os.environ[EMBEDDED_ENV_VAR]


class EmbeddedServer:
    """Its coroutines, and those of `engine` and `app`, must run through `groundsteer.event_loop`."""

    def __init__(self, args: Namespace) -> None:
        """Start the engine and self-test the profiles, as `groundsteer serve` does."""
        self._abort_count = 0
        self._exit_stack: AsyncExitStack | None = run_coroutine(self._start(args))
        self._transport = httpx.ASGITransport(self.app, raise_app_exceptions=False)
        self._headers = {"authorization": f"Bearer {args.api_key[0]}", "content-type": "application/json"}
        # Registered last, so that it runs before multiprocessing's handler waits for the engine to exit.
        atexit.register(self.shutdown)

    async def _start(self, args: Namespace) -> AsyncExitStack:
        """The steps of vLLM's `build_and_serve`, up to the point where it listens."""
        from vllm.entrypoints.common.cli_args import init_parser_plugin
        from vllm.entrypoints.launchers.api_server.app_state import init_app_state
        from vllm.entrypoints.launchers.api_server.entry import build_async_engine_client
        from vllm.entrypoints.launchers.app import build_app

        from groundsteer.vllm_adapter.patches.media import PublicMediaConnector

        async with AsyncExitStack() as stack:
            # Runs last, so that the engine stops before another coroutine can start the next one.
            stack.push_async_callback(lambda: PublicMediaConnector.shared_connection.close_session())
            with launcher.translate_vllm_errors(ValueError), _isolate_engine_process():
                init_parser_plugin(args)
                self.engine = await stack.enter_async_context(build_async_engine_client(args))
            # With a `shutdown_timeout` of 0, vLLM would kill the engine before it stops its workers.
            stack.callback(self.engine.shutdown, ENGINE_EXIT_TIMEOUT_SECONDS)
            self._count_aborts()
            supported_tasks = await self.engine.get_supported_tasks()
            self.app = build_app(args, supported_tasks, self.engine.model_config)
            await init_app_state(self.engine, self.app.state, args, supported_tasks)
            return stack.pop_all()

    def _count_aborts(self) -> None:
        """An engine that is told to stop aborts its requests, which then have status 200 and partial text."""
        generate = self.engine.generate

        async def generate_and_count(*args: Any, **kwargs: Any) -> AsyncGenerator["RequestOutput", None]:
            async with aclosing(generate(*args, **kwargs)) as outputs:
                async for output in outputs:
                    self._abort_count += any(choice.finish_reason == "abort" for choice in output.outputs)
                    yield output

        self.engine.generate = generate_and_count  # type: ignore[method-assign]

    @property
    def is_running(self) -> bool:
        return self._exit_stack is not None and not self.engine.errored

    async def post_json(self, route: str, body: bytes) -> httpx.Response:
        """Send a request through the app. Raise OSError if the engine stopped before it was answered."""
        request = httpx.Request("POST", f"http://localhost{route}", headers=self._headers, content=body)
        initial_abort_count = self._abort_count
        response = await self._transport.handle_async_request(request)
        await response.aread()
        if (response.is_error and not self.is_running) or self._abort_count > initial_abort_count:
            raise OSError("the engine died; see the error above")
        return response

    async def _stop(self) -> None:
        stack, self._exit_stack = self._exit_stack, None
        if stack:
            await stack.aclose()
            atexit.unregister(self.shutdown)

    def shutdown(self) -> None:
        """Stop the engine and release its memory. Further calls do nothing."""
        run_coroutine(self._stop())

    def request_shutdown(self) -> None:
        """Like `shutdown`, without waiting. A finalizer may call this on the event loop's thread."""
        start_coroutine(self._stop())
