"""The throughput of `LLM` and `run-batch` against the server, on a tiny model where overhead dominates.

python -m benchmarks.offline [--requests N] [--memory-rows N]

One engine runs at a time. CPU time includes the engine and the client, and depends less on other load.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import numpy as np
import psutil
from PIL import Image

from groundsteer import LLM, SamplingParams
from groundsteer.vllm_adapter.server_options import DEFAULT_MAX_CONCURRENCY
from tests.servers import Server, build_user_messages, wait_until
from tests.tiny import TinyModel

ENGINE_ARGS = {"max_model_len": 512, "kv_cache_memory_bytes": 256 << 20, "gpu_memory_utilization": 0.05}
SAMPLING = {"temperature": 0, "max_tokens": 16, "ignore_eos": True}
STEERING = {"claims": True}


def build_bodies(count, seed):
    rng = np.random.default_rng(seed)
    images = (Image.fromarray(rng.integers(256, size=(64, 96, 3), dtype=np.uint8)) for _ in range(count))
    return [
        {"messages": build_user_messages("Describe it.", image), "steering": STEERING, **SAMPLING}
        for image in images
    ]


def read_cpu_seconds():
    """Return the CPU time of this process and its descendants, including those that have exited."""
    process = psutil.Process()
    return sum(sum(member.cpu_times()[:4]) for member in [process, *process.children(recursive=True)])


@contextmanager
def report_rate(name, count):
    start_time, start_cpu_seconds = time.perf_counter(), read_cpu_seconds()
    yield
    rate, cpu_seconds = count / (time.perf_counter() - start_time), read_cpu_seconds() - start_cpu_seconds
    print(f"{name}: {rate:.1f} requests/s, {1000 * cpu_seconds / count:.1f} ms of CPU each", flush=True)


def measure_server(flags, warm_up_bodies, bodies):
    async def post_all(url, bodies):
        async def post_body(body):
            async with session.post(url, json=body, raise_for_status=True) as response:
                await response.json()

        connector = aiohttp.TCPConnector(limit=DEFAULT_MAX_CONCURRENCY)
        async with aiohttp.ClientSession(connector=connector) as session:
            await asyncio.gather(*map(post_body, bodies))

    with Server(*flags) as server:
        asyncio.run(post_all(f"{server.url}/v1/chat/completions", warm_up_bodies))
        with report_rate("server", len(bodies)):
            asyncio.run(post_all(f"{server.url}/v1/chat/completions", bodies))


def measure_llm(tiny_model, warm_up_bodies, bodies):
    def chat_all(bodies):
        conversations = [body["messages"] for body in bodies]
        llm.chat(conversations, SamplingParams(**SAMPLING), use_tqdm=False, steering=STEERING)

    with LLM(tiny_model.model, profile=tiny_model.paths, **ENGINE_ARGS) as llm:
        chat_all(warm_up_bodies)
        with report_rate("LLM", len(bodies)):
            chat_all(bodies)


def start_batch(flags, directory, bodies):
    """Return the process, and a function that waits until it has written a given number of results."""
    directory.mkdir()
    input_path, output_path = directory / "requests.jsonl", directory / "results.jsonl"
    with input_path.open("w") as file:
        for index, body in enumerate(bodies):
            row = {"custom_id": str(index), "method": "POST", "url": "/v1/chat/completions", "body": body}
            print(json.dumps(row), file=file)
    output_path.touch()
    command = [sys.executable, "-m", "groundsteer", "run-batch", *flags, "-i", input_path, "-o", output_path]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    offset = result_count = 0

    def has_results(count):
        nonlocal offset, result_count
        has_exited = process.poll() is not None
        with output_path.open("rb") as file:
            file.seek(offset)
            result_count, offset = result_count + file.read().count(b"\n"), file.tell()
        assert result_count >= count or not has_exited, "run-batch failed"
        return result_count >= count

    return process, lambda count: wait_until(lambda: has_results(count), 3600)


def measure_batch(flags, directory, warm_up_bodies, bodies):
    """More rows follow `bodies`, so that as many are in progress at the end as after the warm-up."""
    trailing_bodies = build_bodies(DEFAULT_MAX_CONCURRENCY, seed=2)
    process, wait_for_results = start_batch(flags, directory, [*warm_up_bodies, *bodies, *trailing_bodies])
    wait_for_results(len(warm_up_bodies))
    with report_rate("run-batch", len(bodies)):
        wait_for_results(len(warm_up_bodies) + len(bodies))
    process.wait()


def measure_memory(flags, directory, row_count):
    bodies = ({"messages": build_user_messages(str(index)), "max_tokens": 1} for index in range(row_count))
    process, wait_for_results = start_batch(flags, directory, bodies)
    for percent in (1, 10, 25, 50, 75, 99):
        wait_for_results(count := row_count * percent // 100)
        engine_bytes = sum(child.memory_info().rss for child in process.children())
        print(
            f"{count} rows: {process.memory_info().rss >> 20} MB, engine {engine_bytes >> 20} MB", flush=True
        )
    process.wait()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--requests", type=int, default=4 * DEFAULT_MAX_CONCURRENCY)
    parser.add_argument("--memory-rows", type=int, help="measure only the memory of run-batch")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        tiny_model = TinyModel(directory := Path(name))
        flags = [tiny_model.model, "--profile", *tiny_model.paths]
        flags += [f"--{name.replace('_', '-')}={value}" for name, value in ENGINE_ARGS.items()]
        if args.memory_rows:
            return measure_memory(flags, directory / "memory", args.memory_rows)
        workload = build_bodies(DEFAULT_MAX_CONCURRENCY, seed=0), build_bodies(args.requests, seed=1)
        measure_server(flags, *workload)
        measure_batch(flags, directory / "batch", *workload)
        measure_llm(tiny_model, *workload)


if __name__ == "__main__":
    main()
