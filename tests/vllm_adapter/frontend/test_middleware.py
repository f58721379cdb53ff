"""Authentication, media fetching, limits and shutdown. Every fetched URL is this file's loopback server."""

import asyncio
import base64
import io
import os
import random
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import psutil
import pytest
from aiohttp.abc import AbstractResolver
from PIL import Image
from starlette.responses import Response
from vllm.exceptions import VLLMValidationError

from groundsteer.vllm_adapter.frontend import middleware
from groundsteer.vllm_adapter.patches.media import PublicConnection, is_public_address
from tests.servers import build_user_messages, encode_data_url, map_concurrently
from tests.tiny import ALL_METHODS, THUMBNAILS

CAT_IMAGE = THUMBNAILS[0]


@pytest.fixture(scope="module")
def image_server():
    class ImageRequestHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            http_server.requested_paths.append(self.path)
            self.send_response({"/away": 302, "/broken": 500}.get(self.path, 200))
            self.send_header("Location", f"http://127.0.0.1:{http_server.server_port}/secret")
            self.end_headers()
            CAT_IMAGE.save(self.wfile, "PNG")

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), ImageRequestHandler) as http_server:
        http_server.requested_paths = []
        threading.Thread(target=http_server.serve_forever, daemon=True).start()
        yield http_server
        http_server.shutdown()


def test_the_server_listens_on_loopback_only_and_disables_cors(server):
    listening_addresses = [
        connection.laddr.ip
        for connection in psutil.Process(server.process.pid).net_connections()
        if connection.status == "LISTEN"
    ]
    assert set(listening_addresses) == {"127.0.0.1"}
    assert (
        "access-control-allow-origin"
        not in server.http.get("/health", headers={"Origin": "https://example.org"}).headers
    )


def test_the_api_key_guards_all_but_health_metrics_and_static_pages(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    with httpx.Client(
        base_url=server.url, trust_env=False, headers={"Authorization": "Bearer wrong"}
    ) as unauthorized_client:
        open_routes = {
            path
            for path, http_methods in paths.items()
            for http_method in http_methods
            if unauthorized_client.request(http_method, path).status_code != 401
        }
        assert open_routes - {"/metrics"} == {"/health", "/ping"}
        assert all(
            unauthorized_client.get(page).is_success
            for page in ("/metrics", "/docs", "/playground", "/playground/app.js")
        )


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1",
        "10.1.2.3",
        "172.16.0.1",
        "192.168.1.1",
        "169.254.1.1",
        "100.64.0.1",
        "0.0.0.0",
        "224.0.0.1",
        "::",
        "::1",
        "fd00::1",
        "fe80::1",
        "fec0::1",
        "::ffff:10.0.0.1",
        "::10.0.0.1",
        "64:ff9b::a00:1",
        "2002:a00:1::",
        "2130706433",
        "127.1",
    ],
)
def test_private_addresses_are_detected_in_every_notation(address):
    assert not is_public_address(address)
    assert (
        is_public_address("93.184.215.14")
        and is_public_address("2606:4700::1")
        and is_public_address("64:ff9b::5db8:d70e")
    )


def test_an_allowed_host_cannot_redirect_to_a_private_address(server, image_server):
    allowed_origin = f"http://localhost:{image_server.server_port}"
    assert (
        server.get_choice(build_user_messages("Hi", f"{allowed_origin}/cat"))["token_ids"]
        == server.get_choice(build_user_messages("Hi", CAT_IMAGE))["token_ids"]
    )
    for url in (f"http://127.0.0.1:{image_server.server_port}/secret", f"{allowed_origin}/away"):
        response = server.post(build_user_messages("Hi", url))
        assert response.status_code == 400
        assert "private addresses are not allowed" in response.json()["error"]["message"]
    assert "/away" in image_server.requested_paths and "/secret" not in image_server.requested_paths


def test_a_hostname_that_resolves_to_a_private_address_is_rejected(image_server):
    class LoopbackResolver(AbstractResolver):
        async def resolve(self, name, port=0, family=0):
            return [
                {
                    "hostname": name,
                    "host": "127.0.0.1",
                    "port": port,
                    "family": socket.AF_INET,
                    "proto": 0,
                    "flags": 0,
                }
            ]

        async def close(self):
            pass

    async def fetch_image(allowed_hosts):
        connection = PublicConnection(allowed_hosts, LoopbackResolver())
        async with await connection.get_async_client():
            return await connection.async_get_bytes(
                f"http://photos.test:{image_server.server_port}/named", timeout=5
            )

    with pytest.raises(VLLMValidationError, match="private addresses are not allowed"):
        asyncio.run(fetch_image([]))
    assert "/named" not in image_server.requested_paths
    assert asyncio.run(fetch_image(["Photos.test"])).startswith(b"\x89PNG")


def get_guard_risks(server, url):
    choice = server.get_choice(build_user_messages("Hi", url), steering={"trace": True}, max_tokens=1)
    return [entry["guard"]["risk"] for entry in choice["steering"]["trace"]]


def test_common_image_formats_are_normalized_to_upright_rgb(server):
    exif, grayscale, palette = Image.Exif(), CAT_IMAGE.convert("L"), CAT_IMAGE.convert("P")
    exif[0x0112] = 6
    transparent, on_white = CAT_IMAGE.convert("RGBA"), CAT_IMAGE.copy()
    transparent.paste((0, 0, 0, 0), (0, 0, 40, 40))
    on_white.paste("white", (0, 0, 40, 40))
    pairs = {
        "rotated": (encode_data_url(CAT_IMAGE.rotate(90, expand=True), exif=exif), CAT_IMAGE),
        "cmyk": (encode_data_url(CAT_IMAGE.convert("CMYK"), "TIFF"), CAT_IMAGE),
        "grey": (encode_data_url(grayscale), grayscale.convert("RGB")),
        "16-bit": (
            encode_data_url(Image.fromarray(np.asarray(grayscale).astype(np.uint16) * 257)),
            grayscale.convert("RGB"),
        ),
        "transparent": (encode_data_url(transparent), on_white),
        "webp": (encode_data_url(CAT_IMAGE, "WEBP", lossless=True), CAT_IMAGE),
        "gif": (
            encode_data_url(palette, "GIF", save_all=True, append_images=[palette.rotate(90)]),
            palette.convert("RGB"),
        ),
    }
    for name, (url, expected_image) in pairs.items():
        assert (name, get_guard_risks(server, url)) == (
            name,
            pytest.approx(get_guard_risks(server, expected_image), abs=1e-5),
        )
    assert get_guard_risks(server, CAT_IMAGE) != pytest.approx(get_guard_risks(server, on_white), abs=1e-4)


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (1, 3000), (20000, 1), (3, 500), (11648, 8736)])
def test_extreme_image_sizes_are_accepted(server, size):
    image_url = encode_data_url(Image.new("RGB", size, "teal"), "JPEG")
    assert server.get_choice(build_user_messages("Hi", image_url))["steering"]["tokens"] == 8


def test_sixteen_twelve_megapixel_images_are_accepted(server):
    image_url = encode_data_url(Image.new("RGB", (4032, 3024), "teal"), "JPEG")
    assert server.post(build_user_messages("Hi", *[image_url] * 16), max_tokens=1).status_code == 200


def test_corrupt_images_return_400_and_leave_no_trace_in_the_log(server):
    CAT_IMAGE.save(buffer := io.BytesIO(), "JPEG")
    corrupt_payloads = [b"", b"canary is no image", buffer.getvalue()[:700]]
    urls = [f"data:image/jpeg;base64,{base64.b64encode(data).decode()}" for data in corrupt_payloads]
    urls += [
        "data:image/png;base64,canary!",
        "data:image/png,canary",
        "data:canary",
        "canary.jpg",
        "file:///canary.jpg",
    ]
    assert [server.post(build_user_messages("canary", url)).status_code for url in urls] == [400] * len(urls)
    assert server.post(build_user_messages("canary " * 900)).status_code == 400
    assert server.post([{"role": "user", "content": [{"type": "canary"}]}]).status_code == 400
    server.chat(build_user_messages("canary", CAT_IMAGE))
    assert "canary" not in server.log and "base64" not in server.log


def test_a_rejected_request_does_not_corrupt_the_image_cache(server):
    messages = build_user_messages("Hi", CAT_IMAGE.rotate(33))
    assert server.post(messages, temperature=1, top_p=7).status_code == 400
    assert server.post(messages).status_code == 200


def test_a_request_past_a_limit_returns_4xx(server):
    assert server.post(build_user_messages("x" * (9 << 20))).status_code == 413
    assert server.http.post("/v1/chat/completions", content=iter([b" " * (1 << 20)] * 9)).status_code == 413
    assert server.http.post("/v1/chat/completions", content="[" * 100000).status_code == 400
    assert server.post(build_user_messages("Hi", *[CAT_IMAGE] * 17)).status_code == 400
    for n in (129, 10**6):
        assert server.post(build_user_messages("Hi"), n=n, temperature=1).status_code == 400
    too_large = server.post(build_user_messages("Hi", encode_data_url(Image.new("1", (14000, 14000)))))
    assert too_large.status_code == 400 and "pixels" in too_large.text


def test_a_full_queue_returns_503_with_retry_after(server):
    responses = map_concurrently(
        lambda _: server.post(build_user_messages("Hi"), n=128, temperature=1, max_tokens=6, ignore_eos=True),
        range(5),
    )
    assert {response.status_code for response in responses} == {200, 503}
    assert all("retry-after" in response.headers for response in responses if response.status_code == 503)


def open_stalled_uploads(server, stack, route, key, count=12):
    """Open `count` connections that each send all but the last byte of a maximum-size body."""
    size = 8 << 20
    request_head = (
        f"POST {route} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {key}\r\nContent-Length: {size}"
    )
    uploads = [
        stack.enter_context(socket.create_connection(("127.0.0.1", server.port))) for _ in range(count)
    ]
    for upload in uploads:
        upload.sendall(f"{request_head}\r\n\r\n".encode() + b" " * (size - 1))
    return uploads


def post_largest_body(server):
    return server.http.post("/tokenize", content=b" " * (8 << 20))


def test_slow_uploads_use_bounded_memory_and_free_it_on_disconnect(server):
    with ExitStack() as stack:
        # Ten of the twelve fit the budget. Which are rejected depends on the server's read order.
        uploads = open_stalled_uploads(server, stack, "/tokenize", server.key)
        readable, _, _ = select.select(uploads, [], [], 30)
        response = readable[0].recv(4096)
        assert response.startswith(b"HTTP/1.1 503") and b"retry-after" in response
        assert server.http.get("/health").is_success
    deadline = time.monotonic() + 30
    while post_largest_body(server).status_code == 503:
        assert time.monotonic() < deadline


def test_uploads_without_the_key_are_not_buffered(server):
    with ExitStack() as stack:
        for route in ("/ping", "/tokenize"):
            open_stalled_uploads(server, stack, route, "wrong")
        assert post_largest_body(server).status_code == 400


def test_a_stalled_upload_gets_a_408_and_frees_its_memory(monkeypatch):
    async def generate_stalled_body():
        yield b"{"
        await asyncio.Event().wait()

    async def post_stalled_body():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(admission)) as client:
            return await client.post("http://test/tokenize", content=generate_stalled_body())

    monkeypatch.setattr(middleware, "UPLOAD_TIMEOUT_SECONDS", 0.01)
    admission = middleware.AdmissionMiddleware(None, Namespace(args=Namespace(api_key=None, max_body_mb=1)))
    assert asyncio.run(post_stalled_body()).status_code == 408 and admission.total_buffered_bytes == 0


def test_a_request_that_fails_during_shutdown_returns_503():
    async def fail_during_shutdown(scope, receive, send):
        admission.state.draining = True
        await Response("The engine is gone.", 500)(scope, receive, send)

    async def send_request():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(admission)) as client:
            return await client.post("http://test/tokenize")

    admission = middleware.AdmissionMiddleware(
        fail_during_shutdown, Namespace(args=Namespace(api_key=None, max_body_mb=1))
    )
    response = asyncio.run(send_request())
    assert (
        response.status_code == response.json()["error"]["code"] == 503 and "retry-after" in response.headers
    )


@pytest.fixture(scope="module")
def small_mm_cache_server(tiny_model):
    """A server whose multimodal cache fits five images. The last test that uses it shuts it down."""
    with tiny_model.create_server("--mm-processor-cache-gb", "0.0003") as server:
        yield server


def test_rejections_and_evictions_keep_the_image_caches_consistent(small_mm_cache_server):
    rng, image_urls = random.Random(0), [encode_data_url(CAT_IMAGE.rotate(angle)) for angle in range(9)]
    cases = [(rng.choices(image_urls, k=rng.randint(1, 3)), rng.choice([1, 7])) for _ in range(120)]
    responses = map_concurrently(
        lambda case: small_mm_cache_server.post(
            build_user_messages("Hi", *case[0]), top_p=case[1], temperature=1, n=2, max_tokens=1
        ),
        cases,
        6,
    )
    assert [response.status_code for response in responses] == [
        200 if top_p == 1 else 400 for _, top_p in cases
    ]


def test_serve_disables_usage_statistics(tmp_path):
    """Only a GPU worker sends them, so this reads vLLM's setting after a rejected `serve` command."""
    code = (
        "import atexit; from groundsteer.cli import main\n"
        "@atexit.register\n"
        "def print_setting():\n"
        "    from vllm.usage.usage_lib import is_usage_stats_enabled\n"
        "    print('enabled:', is_usage_stats_enabled())\n"
        "main(['serve', '--grpc'])"
    )
    env = {name: value for name, value in os.environ.items() if not name.endswith(("_STATS", "NOT_TRACK"))}
    env["VLLM_CONFIG_ROOT"] = str(tmp_path)
    process = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "enabled: False" in process.stdout


def test_sigterm_drains_running_requests_and_rejects_new_ones(small_mm_cache_server):
    chunks = small_mm_cache_server.stream(
        build_user_messages("Hi"), steering=ALL_METHODS, max_tokens=450, ignore_eos=True
    )
    next(chunks)
    small_mm_cache_server.process.send_signal(signal.SIGTERM)
    deadline = time.monotonic() + 30
    while (health := small_mm_cache_server.http.get("/health")).is_success:
        assert time.monotonic() < deadline
    for response in (
        health,
        small_mm_cache_server.http.get("/ping"),
        small_mm_cache_server.post(build_user_messages("Hi")),
        small_mm_cache_server.post(build_user_messages("Hi"), stream=True),
    ):
        assert response.status_code == 503 and "retry-after" in response.headers
    assert list(chunks)[-1]["choices"][0]["steering"]["tokens"] == 450
    assert small_mm_cache_server.process.wait(60) == 0


def test_a_dead_engine_fails_health_and_ends_the_process(tiny_model):
    with tiny_model.create_server() as server, ThreadPoolExecutor() as pool:
        (engine,) = (
            child
            for child in psutil.Process(server.process.pid).children()
            if "EngineCore" in child.name() + "".join(child.cmdline())
        )
        os.kill(engine.pid, signal.SIGKILL)
        time.sleep(1.5)
        health = pool.submit(server.http.get, "/health")
        assert isinstance(health.exception(), httpx.TransportError) or health.result().status_code == 503
        assert server.process.wait(60) != 0
