"""Starts real servers on loopback, and sends requests to them."""

import atexit
import base64
import io
import json
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from groundsteer.vllm_adapter import cpu

SERVE_COMMAND = [sys.executable, "-m", "groundsteer", "serve"]
STOCK_VLLM_COMMAND = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", "--host", "127.0.0.1"]
HAS_GPU = not cpu.activate_if_needed()
# By default vLLM allocates the whole GPU, but several servers run at once.
GPU_MEMORY_FLAGS = {"--gpu-memory-utilization": "0.01", "--kv-cache-memory-bytes": "2G"}
# A GPU would otherwise round float32 products to ten bits.
FULL_FLOAT32_ENV = {"NVIDIA_TF32_OVERRIDE": "0", "TRITON_F32_DEFAULT": "ieee"}
# Below the ephemeral port range of Linux, macOS and gVisor.
SERVER_PORTS = range(12000, 16000)


def reserve_port():
    """Return a loopback TCP port that stays free while a server starts, also with parallel test runs.

    The kernel assigns no port of `SERVER_PORTS` to other sockets. A UDP socket with the same number,
    open until this process exits, is the lock that excludes other test processes.
    """
    for port in SERVER_PORTS:
        with suppress(OSError), ExitStack() as stack, socket.socket() as listener:
            listener.bind(("127.0.0.1", port))
            stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
            atexit.register(stack.pop_all().close)
            return port
    raise RuntimeError(f"no free port in {SERVER_PORTS}")


def encode_data_url(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return f"data:image/{format.lower()};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def build_user_messages(text, *images):
    urls = [image if isinstance(image, str) else encode_data_url(image) for image in images]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def map_concurrently(function, items, workers=64):
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(function, items))


def wait_until(predicate, seconds=10):
    deadline = time.monotonic() + seconds
    while not predicate():
        assert time.monotonic() < deadline, f"still false after {seconds} seconds"
        time.sleep(0.05)


class StartError(Exception):
    pass


class Server:
    def __init__(self, *flags, command=SERVE_COMMAND, env=None, key=None, cwd=None):
        self.port, self.key = reserve_port(), key
        self.url = f"http://127.0.0.1:{self.port}"
        self.directory = tempfile.TemporaryDirectory()
        self.log_path = Path(self.directory.name, "log")
        flags = [flag if isinstance(flag, str | Path) else json.dumps(flag) for flag in flags]
        for flag, value in GPU_MEMORY_FLAGS.items():
            flags += [flag, value] * (HAS_GPU and flag not in flags)
        self.command = [*command, *flags, "--port", str(self.port), *(["--api-key", key] if key else [])]
        self.env, self.cwd = os.environ | {"VLLM_NO_USAGE_STATS": "1"} | FULL_FLOAT32_ENV | (env or {}), cwd
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=600, trust_env=False, limits=limits
        )

    def __enter__(self):
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                self.command, stdout=log, stderr=log, env=self.env, cwd=self.cwd, start_new_session=True
            )
        deadline = time.monotonic() + 900
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if self.http.get("/health", timeout=5).is_success:
                    self.model = self.http.get("/v1/models").json()["data"][0]["id"]
                    return self
            time.sleep(0.1)
        log = self.log
        self.stop()
        raise StartError(log[-30000:])

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        if self.http.is_closed:
            return
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.http.close()
        self.directory.cleanup()

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def build_body(self, messages, **fields):
        return {"model": self.model, "messages": messages, "temperature": 0, "max_tokens": 8} | fields

    def post(self, messages, route="/v1/chat/completions", **fields):
        return self.http.post(route, json=self.build_body(messages, **fields))

    def chat(self, messages, **fields):
        response = self.post(messages, **fields)
        assert response.status_code == 200, response.text
        return response.json()

    def get_choice(self, messages, **fields):
        return self.chat(messages, **{"return_token_ids": True, "logprobs": True} | fields)["choices"][0]

    def stream(self, messages, **fields):
        with self.http.stream(
            "POST", "/v1/chat/completions", json=self.build_body(messages, stream=True, **fields)
        ) as response:
            assert response.status_code == 200
            yield from (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))

    def get_metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def get_profiles(self):
        return {
            profile_entry["id"]: profile_entry["sha256"]
            for profile_entry in self.http.get("/v1/steering/profiles").json()["data"]
        }

    def wait_for_profile(self, name, profile):
        wait_until(lambda: self.get_profiles().get(name) == profile.digest)

    def wait_idle(self):
        names = "vllm:num_requests_running", "vllm:num_requests_waiting"
        wait_until(lambda: not any(map(self.get_metric, names)), 30)


def assert_json_close(actual, expected):
    """Floats may differ by the rounding of another batch or of the prefix cache."""
    assert type(actual) is type(expected), (actual, expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key, value in expected.items():
            assert_json_close(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_json_close(actual_item, expected_item)
    elif isinstance(expected, float):
        assert math.isclose(actual, expected, abs_tol=2e-3), (actual, expected)
    else:
        assert actual == expected


def assert_counted(server, send_requests):
    names = "groundsteer_tokens_total", "groundsteer_gate_active_tokens_total"
    before = [server.get_metric(name) for name in names]
    reports = [choice["steering"] for choice in send_requests() if "steering" in choice]
    tokens = sum(report["tokens"] * len(report["methods"]) for report in reports)
    active = sum(method["active_tokens"] for report in reports for method in report["methods"].values())
    assert 0 < active <= tokens
    assert [server.get_metric(name) - start for name, start in zip(names, before)] == [tokens, active]


def run_cli(*args):
    result = subprocess.run([*SERVE_COMMAND[:-1], *map(str, args)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout
