"""Runs coroutines for synchronous callers, on an event loop in a background thread.

The calling thread may already run a loop of its own, as in a notebook.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Coroutine, Generator, Iterable
from concurrent.futures import Future
from functools import cache
from queue import SimpleQueue
from typing import Any, NamedTuple

import uvloop

# Results that wait for a slower, earlier one may number this many times `max_concurrency`.
REORDER_FACTOR = 16


class Job[T](NamedTuple):
    coroutine: Coroutine[Any, Any, T]
    # The memory that the coroutine holds until it finishes.
    num_bytes: int = 0


@cache
def _get_event_loop() -> asyncio.AbstractEventLoop:
    """One loop serves the whole process, because the media budget and its HTTP session are global."""
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name="groundsteer-event-loop", daemon=True).start()
    return loop


def start_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, _get_event_loop())


def run_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Return the result of `coroutine`. A KeyboardInterrupt cancels it."""
    future = start_coroutine(coroutine)
    try:
        return future.result()
    finally:
        future.cancel()


def run_jobs[T](jobs: Iterable[Job[T]], max_concurrency: int, max_bytes: int = 0) -> Generator[T, None, None]:
    """Run `jobs` concurrently, and yield their results in order. Closing the generator cancels the rest.

    `jobs` is read lazily. A job starts only while the running ones hold at most `max_bytes`.
    """
    futures, finished_sizes = deque[Future[T]](), SimpleQueue[int]()
    num_running = running_bytes = 0
    job_iterator = iter(jobs)
    try:
        while True:
            while futures and futures[0].done():
                yield futures.popleft().result()
            has_capacity = (
                num_running < max_concurrency
                and running_bytes <= max_bytes
                and len(futures) < REORDER_FACTOR * max_concurrency
            )
            if has_capacity and (job := next(job_iterator, None)):
                future = start_coroutine(job.coroutine)
                futures.append(future)
                future.add_done_callback(lambda _, size=job.num_bytes: finished_sizes.put(size))  # type: ignore[misc]
                num_running, running_bytes = num_running + 1, running_bytes + job.num_bytes
            elif num_running:
                num_running, running_bytes = num_running - 1, running_bytes - finished_sizes.get()
            else:
                return
    finally:
        for future in futures:
            future.cancel()
