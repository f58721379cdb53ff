"""Processor time for each delivered token outside the model, over that of stock vLLM.

On a GPU this is what limits a small model. A tiny model replays a caption (see `replay_worker`).

python -m benchmarks.host_cost [--rounds N] [--clients N ...] [--routes NAME ...]
"""

import argparse
import ctypes
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import psutil

from benchmarks.timing import interleave_trials
from tests.servers import STOCK_VLLM_COMMAND, Server, build_user_messages, encode_data_url, map_concurrently
from tests.tiny import THUMBNAILS, TinyModel

PROMPT = "Describe it."
ROUTES = ("chat/completions", "responses", "messages")
TOKEN_COUNT = 128
MIN_REQUEST_COUNT = 2
DEFAULT_STEERING = {"guard": {}, "retract": {"threshold": 0.4}}


def get_process_seconds(pid):
    """Unlike psutil's times, this clock resolves less than 10 ms."""
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock_id := ctypes.c_int()))
    return time.clock_gettime(clock_id.value)


def create_server(tiny_model, is_steered):
    path = tiny_model.directory / f"model-seconds-{is_steered}"
    model_seconds = np.memmap(path, np.float64, "w+", shape=1)
    flags = "--worker-extension-cls", "benchmarks.replay_worker.ReplayExtension", "--dtype", "float32"
    flags += "--max-num-seqs", "256", "--max-model-len", "512", "--kv-cache-memory-bytes", "128M"
    flags += "--block-size", "16", "--enforce-eager"
    env = {"MODEL_SECONDS_FILE": str(path)}
    if is_steered:
        flags += "--profile", tiny_model.paths[0], "--default-steering", DEFAULT_STEERING
        server = Server(tiny_model.model, *flags, env=env)
    else:
        server = Server(tiny_model.model, *flags, command=STOCK_VLLM_COMMAND, env=env)
    server.model_seconds = model_seconds
    return server


def read_host_seconds(server):
    """Return the engine's time outside the model, and the API process's time."""
    children = psutil.Process(server.process.pid).children(recursive=True)
    engine_seconds = sum(get_process_seconds(child.pid) for child in children) - server.model_seconds[0]
    return np.array([engine_seconds, get_process_seconds(server.process.pid)])


def build_request_fields(route):
    """Return the fields that ask `route` for a caption of TOKEN_COUNT tokens."""
    url = encode_data_url(THUMBNAILS[0])
    if route == "responses":
        content = [{"type": "input_image", "image_url": url, "detail": "auto"}]
        content.append({"type": "input_text", "text": PROMPT})
        return {"input": [{"role": "user", "content": content}], "max_output_tokens": TOKEN_COUNT}
    messages = build_user_messages(PROMPT, url)
    if route == "messages":
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        messages[0]["content"][0] = {"type": "image", "source": source}
    return {"messages": messages, "max_tokens": TOKEN_COUNT}


def measure_burst(server, fields, route, client_count, is_streamed, _round_index):
    """Return microseconds per token in the engine and in the API process."""
    body = {"model": server.model, "temperature": 0, "stream": is_streamed}
    body |= build_request_fields(route) | fields
    request_count, start_seconds = max(client_count, MIN_REQUEST_COUNT), read_host_seconds(server)
    responses = map_concurrently(
        lambda _: server.http.post(f"/v1/{route}", json=body).raise_for_status(),
        range(request_count),
        client_count,
    )
    is_retracting = fields.get("steering", False) is None
    assert all((" bowl" in response.text) == is_retracting for response in responses), responses[0].text
    return (read_host_seconds(server) - start_seconds) * 1e6 / (request_count * TOKEN_COUNT)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16, 64, 256])
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES[:1])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        tiny_model = TinyModel(Path(directory))
        with create_server(tiny_model, True) as steered, create_server(tiny_model, False) as stock:
            variants = {
                "stock": (stock, {}),
                "false": (steered, {"steering": False}),
                "default": (steered, {"steering": None}),
            }
            for route, client_count, is_streamed in product(args.routes, args.clients, (False, True)):
                trials = {
                    name: partial(measure_burst, *variant, route, client_count, is_streamed)
                    for name, variant in variants.items()
                }
                results = interleave_trials(trials, args.rounds)
                engine, api = np.median(baseline := results.pop("stock"), 0)
                line = f"{route}, {client_count:3} clients, {'streamed' if is_streamed else 'whole   '}: "
                line += f"stock {engine:4.0f} + {api:3.0f} µs"
                for name, result in results.items():
                    engine, api = np.median(result / baseline, 0)
                    total = np.median(result.sum(1) / baseline.sum(1))
                    line += f"; {name}: engine {engine:.2f}, API {api:.2f}, both {total:.2f}"
                print(line, flush=True)


if __name__ == "__main__":
    main()
