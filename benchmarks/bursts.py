"""Bursts of streamed requests, timed on servers that run in alternating time slices.

A shared machine's speed drifts by more within a second than steering costs. So the servers under comparison
work on their bursts together, one running while the others are paused, and each is timed only while it runs.
"""

import asyncio
import json
import os
import signal
import time
from itertools import cycle

import aiohttp
import numpy as np

TIME_SLICE_SECONDS = 0.1


class Burst:
    def __init__(self, server, bodies, clients=0):
        """With `clients`, only that many requests run at once."""
        self.clients = clients
        self.server, self.tokens = server, sum(body["max_tokens"] for body in bodies)
        self.payloads = [json.dumps({"stream": True, "ignore_eos": True} | body).encode() for body in bodies]
        self.elapsed_seconds, self.resumed_at, self.task = 0.0, None, None

    def get_elapsed_seconds(self):
        return self.elapsed_seconds + (time.perf_counter() - self.resumed_at if self.resumed_at else 0)

    def send_signal(self, signal_number):
        os.killpg(self.server.process.pid, signal_number)

    async def request(self, session, payload):
        first_token_seconds = None
        async with session.post("/v1/chat/completions", data=payload) as response:
            response.raise_for_status()
            async for chunk in response.content.iter_any():
                first_token_seconds, last_chunk = first_token_seconds or self.get_elapsed_seconds(), chunk
        assert last_chunk.endswith(b"[DONE]\n\n") and b'"error"' not in last_chunk, last_chunk
        return first_token_seconds

    async def send(self):
        connector, headers = aiohttp.TCPConnector(limit=self.clients), {"Content-Type": "application/json"}
        # The default timeout would also count the time for which the server is paused.
        timeout = aiohttp.ClientTimeout(total=None)
        async with aiohttp.ClientSession(
            self.server.url, connector=connector, headers=headers, timeout=timeout
        ) as session:
            first_token_times = await asyncio.gather(
                *(self.request(session, payload) for payload in self.payloads)
            )
            return self.tokens / self.get_elapsed_seconds(), np.mean(first_token_times)

    async def run_time_slice(self, seconds):
        self.send_signal(signal.SIGCONT)
        self.resumed_at = time.perf_counter()
        self.task = self.task or asyncio.create_task(self.send())
        await asyncio.wait([self.task], timeout=seconds)
        self.send_signal(signal.SIGSTOP)
        self.elapsed_seconds, self.resumed_at = self.get_elapsed_seconds(), None


def run_interleaved_bursts(*bursts):
    """Return each burst's tokens per second and mean time to first token. Each needs its own server."""

    async def run_time_slices():
        for burst in cycle(bursts):
            if not (burst.task and burst.task.done()):
                await burst.run_time_slice(TIME_SLICE_SECONDS if len(bursts) > 1 else None)
            elif all(other.task.done() for other in bursts):
                return np.array([other.task.result() for other in bursts])

    try:
        for burst in bursts:
            burst.send_signal(signal.SIGSTOP)
        return asyncio.run(run_time_slices())
    finally:
        for burst in bursts:
            burst.send_signal(signal.SIGCONT)
