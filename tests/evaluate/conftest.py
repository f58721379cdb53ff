"""A mock OpenAI-compatible endpoint on loopback, and a directory of small images."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image


class MockEndpointHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.get_paths.append(self.path)
        listings = {"/v1/models": self.server.models, "/v1/steering/profiles": self.server.profiles}
        data = listings.get(self.path)
        self.send_json(*((self.server.missing_route_status, {}) if data is None else (200, {"data": data})))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        last_user_message = [message for message in body["messages"] if message["role"] == "user"][-1]
        response = self.server.respond(last_user_message["content"][-1]["text"], body)
        if isinstance(response, int):
            return self.send_json(response, {"error": "rejected"})
        if isinstance(response, tuple):
            return self.send_json(*response)
        fields = response if isinstance(response, dict) else {"message": {"content": response}}
        choice = {"message": {"content": ""}, "finish_reason": "stop"} | fields
        if choice["message"] is None:
            del choice["message"]
        self.send_json(200, {"choices": [choice], "usage": {"prompt_tokens": 9}} | self.server.extra_fields)

    def send_json(self, status, value):
        self.server.authorization_headers.add(self.headers["Authorization"])
        self.send_response(status)
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(value if isinstance(value, bytes) else json.dumps(value).encode())

    def log_message(self, *_):
        pass


class MockEndpoint(ThreadingHTTPServer):
    """Answers chat requests with `respond(prompt_text, request_body)`.

    That returns the completion's text, the choice's fields, an HTTP status, or (status, JSON value or bytes).
    """

    request_queue_size = 128

    def __init__(self, respond, profiles):
        super().__init__(("127.0.0.1", 0), MockEndpointHandler)
        self.respond, self.profiles, self.models = respond, profiles, [{"id": "mock-model"}]
        self.bodies, self.authorization_headers, self.extra_fields = [], set(), {}
        self.get_paths, self.missing_route_status = [], 404
        self.url = f"http://127.0.0.1:{self.server_port}"


@pytest.fixture
def start_endpoint():
    servers = []

    def start_server(respond, profiles=None):
        servers.append(server := MockEndpoint(respond, profiles))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    yield start_server
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def image_paths(tmp_path):
    (directory := tmp_path / "images").mkdir()
    for index in range(12):
        Image.new("RGB", (32, 32), (20 * index, 0, 0)).save(directory / f"{index:02}.png")
    return sorted(directory.iterdir())
