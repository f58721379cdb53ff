"""Isolation between clients, on a model that accepts images, video and embeddings."""

import asyncio
import base64
import io
import math

import cv2
import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from groundsteer.vllm_adapter.patches.media import PublicMediaConnector
from tests.models import build_chat_template
from tests.servers import build_user_messages, encode_data_url, map_concurrently
from tests.tiny import ALL_METHODS, TinyModel

CHAT_ROUTE = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server with a small KV cache, so that blocks are reused quickly."""
    flags = "--enable-prompt-embeds", "--enable-mm-embeds", "--kv-cache-memory-bytes", "2M"
    chat_template = build_chat_template("<|vision_start|><|{{ part['type'] }}_pad|><|vision_end|>")
    with TinyModel(tmp_path_factory.mktemp("qwen"), "qwen2.5-vl").create_server(
        *flags, "--chat-template", chat_template
    ) as server:
        yield server


def build_part_messages(part):
    return [{"role": "user", "content": [part]}]


def get_logprobs(server, messages, **fields):
    return [token["logprob"] for token in server.get_choice(messages, **fields)["logprobs"]["content"]]


def encode_tensor(tensor):
    torch.save(tensor, buffer := io.BytesIO())
    return base64.b64encode(buffer.getvalue()).decode()


def build_image_part(color):
    return {
        "type": "image_url",
        "image_url": {"url": encode_data_url(Image.new("RGB", (64, 64 + color), color))},
    }


def build_video_part(color, directory, frames=4):
    writer = cv2.VideoWriter(
        str(path := directory / "clip.mp4"), cv2.VideoWriter_fourcc(*"mp4v"), 2, (64, 64)
    )
    for _ in range(frames):
        writer.write(np.full((64, 64, 3), color, np.uint8))
    writer.release()
    url = f"data:video/mp4;base64,{base64.b64encode(path.read_bytes()).decode()}"
    return {"type": "video_url", "video_url": {"url": url}}


def build_image_embeds_part(value):
    fields = {"image_embeds": torch.full((4, 64), value / 99), "image_grid_thw": torch.tensor([1, 4, 4])}
    return {
        "type": "image_embeds",
        "image_embeds": {key: encode_tensor(tensor) for key, tensor in fields.items()},
    }


def test_no_uuid_exposes_another_clients_media(server, tmp_path):
    for build_part in (
        build_image_part,
        build_image_embeds_part,
        lambda color: build_video_part(color, tmp_path),
    ):
        first, second, uuid_field = build_part(20), build_part(200), {"uuid": "photo-1"}
        first_logprobs = get_logprobs(server, build_part_messages(first | uuid_field))
        second_logprobs = get_logprobs(server, build_part_messages(second | uuid_field))
        assert second_logprobs == pytest.approx(get_logprobs(server, build_part_messages(second)), abs=1e-4)
        assert second_logprobs != pytest.approx(first_logprobs, abs=1e-4)
        uuid_only_messages = build_part_messages({"type": first["type"], first["type"]: None} | uuid_field)
        for route in (CHAT_ROUTE, "/invocations", "/tokenize"):
            assert server.post(uuid_only_messages, route).status_code == 400
        assert server.post([uuid_only_messages], f"{CHAT_ROUTE}/batch").status_code == 400


def test_a_single_frame_video_is_accepted(server, tmp_path):
    dark, light = (
        get_logprobs(server, build_part_messages(build_video_part(color, tmp_path, frames=1)))
        for color in (20, 200)
    )
    assert len(dark) == 8 and dark != light


@pytest.mark.parametrize("processor", [None, "Qwen2VLVideoProcessor", "Qwen3VLVideoProcessor"])
def test_every_frame_sampler_pads_a_single_frame_to_two(tmp_path, processor):
    url = build_video_part(20, tmp_path, frames=1)["video_url"]["url"]
    frames, metadata = asyncio.run(PublicMediaConnector().fetch_video_async(url, video_processor=processor))
    assert len(frames) == 2 and metadata["frames_indices"] == [0, 0]


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_embeddings_are_rejected(server, value):
    data = encode_tensor(torch.full((4, 64), value))
    for response in (
        server.http.post("/v1/completions", json={"prompt_embeds": data}),
        server.post(build_part_messages({"type": "prompt_embeds", "data": data})),
        server.post(build_part_messages(build_image_embeds_part(value))),
    ):
        assert response.status_code == 400 and "must be finite" in response.text


def test_sparse_and_expanded_embeddings_are_rejected(server):
    for tensor in (torch.zeros(400, 64).to_sparse(), torch.zeros(1, 64).expand(400, 64)):
        response = server.http.post("/v1/completions", json={"prompt_embeds": encode_tensor(tensor)})
        assert response.status_code == 400 and "in full" in response.text


def test_an_overflow_does_not_affect_other_requests(server):
    expected_logprobs = get_logprobs(server, build_user_messages("Hi"), cache_salt="before")
    # Finite in float64, infinite in the model's dtype. Together the requests write every KV cache block.
    for length in (480, 479, 478):
        embeds = encode_tensor(torch.full((length, 64), 1e300, dtype=torch.float64))
        fields = {
            "prompt_embeds": embeds,
            "max_tokens": 2,
            "steering": ALL_METHODS,
            "cache_salt": str(length),
        }
        assert server.http.post("/v1/completions", json=fields).status_code == 200
    for logprobs in map_concurrently(
        lambda salt: get_logprobs(server, build_user_messages("Hi"), cache_salt=salt), "abcd"
    ):
        assert logprobs == pytest.approx(expected_logprobs, abs=1e-4)
    for metric in ("risk", "entropy_nats", "beta"):
        assert math.isfinite(server.get_metric(f"groundsteer_{metric}_sum"))


def measure_peak_rss_growth(server, action):
    """Return the API process's peak RSS growth in MiB while `action` runs, and `action`'s result."""
    with open(f"/proc/{server.process.pid}/clear_refs", "w") as clear_refs:
        clear_refs.write("5")
    initial_rss, result = psutil.Process(server.process.pid).memory_info().rss, action()
    with open(f"/proc/{server.process.pid}/status") as status:
        (peak_kib,) = (int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    return (peak_kib >> 10) - (initial_rss >> 20), result


def test_an_overlong_prompt_is_not_fully_tokenized(server):
    text = "first " * 30 + "a b " * 2_000_000 + "last " * 30
    short_text = "first " * 30 + "last " * 30
    embeds = {"type": "prompt_embeds", "data": encode_tensor(torch.zeros(4, 64))}

    def chat_truncated(text, **fields):
        return server.chat(
            build_user_messages(text), truncate_prompt_tokens=20, return_token_ids=True, **fields
        )

    def send_requests():
        for side in (None, "left", "right"):
            long_token_ids, short_token_ids = (
                chat_truncated(prompt, truncation_side=side)["prompt_token_ids"]
                for prompt in (text, short_text)
            )
            assert long_token_ids == short_token_ids
        return [
            server.post(build_user_messages(text)),
            server.post([*build_user_messages(text), *build_part_messages(embeds)]),
            server.http.post("/tokenize", json={"prompt": text}),
            server.http.post("/v1/responses", json={"input": text, "truncation": "auto"}),
        ]

    growth_mib, responses = measure_peak_rss_growth(server, send_requests)
    assert [response.status_code for response in responses] == [400, 400, 400, 200] and growth_mib < 400


def test_concurrent_large_images_are_decoded_sequentially(server):
    urls = [encode_data_url(Image.new("RGBA", (9000, 9000 + index)), compress_level=1) for index in range(3)]
    growth_mib, responses = measure_peak_rss_growth(
        server, lambda: map_concurrently(lambda url: server.post(build_user_messages("Hi", url)), urls)
    )
    # Each image is 324 MB decoded, and about three times that if converted at full resolution.
    assert [response.status_code for response in responses] == [200] * 3 and growth_mib < 1500
