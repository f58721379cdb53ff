"""Bounds the memory of decoded images and videos across requests. Media that do not fit wait encoded."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from vllm.multimodal.media import ImageMediaIO, MediaIO, MediaWithBytes, VideoMediaIO
from vllm.multimodal.media.connector import global_thread_pool
from vllm.multimodal.video import VIDEO_LOADER_REGISTRY
from vllm.renderers import BaseRenderer

from groundsteer.vllm_adapter.image_io import MAX_OUTPUT_PIXELS, DownscalingImageIO, count_pixels

# Reserved for a video until its decoded size is known.
ESTIMATED_VIDEO_BYTES = 256 << 20
# An image that needs downscaling is first decoded at full size, so such images are decoded one at a time.
_large_image_executor = ThreadPoolExecutor(1)

type VideoDecoder = Callable[[], MediaWithBytes]


class MemoryBudget:
    """Tracks the bytes that each request holds from decoding until the model's processor has read them."""

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        # In the order of each request's first reservation.
        self.bytes_by_request: dict[object, int] = {}
        self._request: ContextVar[object] = ContextVar("media_budget_request", default=None)
        self._released = asyncio.Event()

    @contextmanager
    def track_request(self) -> Iterator[None]:
        """Attribute the reservations in this context to one request, and release them on exit."""
        token = self._request.set(request := object())
        try:
            yield
        finally:
            self._request.reset(token)
            if self.bytes_by_request.pop(request, None) is not None:
                self._released.set()
                self._released = asyncio.Event()

    async def reserve_bytes(self, num_bytes: int, is_slow: bool = False) -> None:
        """Wait until `num_bytes` fit. Slow decodes get half the capacity, so that they block no others."""
        request, limit = self._request.get(), self.capacity_bytes // 2 if is_slow else self.capacity_bytes
        # The oldest request never waits. Otherwise requests with partial reservations could deadlock.
        while (
            sum(self.bytes_by_request.values()) + num_bytes > limit
            and next(iter(self.bytes_by_request), request) is not request
        ):
            await self._released.wait()
        self.add_bytes(num_bytes)

    def add_bytes(self, num_bytes: int) -> None:
        """Adjust the current request's reservation without waiting. `num_bytes` may be negative."""
        if (request := self._request.get()) is not None:
            self.bytes_by_request[request] = self.bytes_by_request.get(request, 0) + num_bytes


MEDIA_BUDGET = MemoryBudget(1 << 30)


class MediaBudgetMixin(BaseRenderer):
    """Holds a request's reservation in `MEDIA_BUDGET` while its messages are rendered."""

    async def render_chat_async(self, *args: Any, **kwargs: Any) -> Any:
        with MEDIA_BUDGET.track_request():
            return await super().render_chat_async(*args, **kwargs)


class _EncodedImageIO(ImageMediaIO):
    """Returns the encoded bytes and the pixel count instead of decoding."""

    def load_bytes(self, data: bytes) -> tuple[bytes, float]:  # type: ignore[override]
        return data, count_pixels(data)


class _DeferredVideoIO(MediaIO[VideoDecoder]):
    """Returns a function that decodes the video instead of decoding it."""

    def __init__(self, video_io: VideoMediaIO) -> None:
        super().__init__(max_filesize_mb=video_io.max_filesize_mb)
        self.video_io = video_io

    def load_bytes(self, data: bytes) -> VideoDecoder:
        return partial(self.video_io.load_bytes, data)

    def load_base64(self, media_type: str, data: str) -> VideoDecoder:
        return partial(self.video_io.load_base64, media_type, data)

    def load_file(self, filepath: Path) -> VideoDecoder:
        return partial(self.video_io.load_file, filepath)


def _decode_video(video_io: VideoMediaIO, decode: VideoDecoder) -> MediaWithBytes:
    """Return at least two frames: models read frames in pairs, and some processors fail on a single one."""
    try:
        video = decode()
    except ZeroDivisionError:
        # Qwen2-VL's frame sampler rounds one frame down to zero. The generic sampler does not.
        video_io.video_loader = VIDEO_LOADER_REGISTRY.load("opencv")
        video = decode()
    frames, metadata = video.media
    if len(frames) == 0:
        raise ValueError("No frame of the video could be read.")
    if len(frames) > 1:
        return video
    overrides = {
        "frames_indices": list(metadata["frames_indices"]) * 2,
        "total_num_frames": max(2, metadata["total_num_frames"]),
        "do_sample_frames": False,
    }
    return replace(video, media=(frames[[0, 0]], metadata | overrides))


async def load_within_budget(fetch: Callable[[MediaIO], Awaitable], media_io: MediaIO) -> object:
    """Return `await fetch(media_io)`, but wait for `MEDIA_BUDGET` between fetching and decoding."""
    run_in_executor = asyncio.get_running_loop().run_in_executor
    if isinstance(media_io, DownscalingImageIO):
        data, num_pixels = await fetch(_EncodedImageIO(max_filesize_mb=media_io.max_filesize_mb))
        is_large = num_pixels > MAX_OUTPUT_PIXELS
        await MEDIA_BUDGET.reserve_bytes(4 * min(num_pixels, MAX_OUTPUT_PIXELS), is_slow=is_large)
        executor = _large_image_executor if is_large else global_thread_pool
        return await run_in_executor(executor, media_io.load_bytes, data)
    if isinstance(media_io, VideoMediaIO):
        decode = await fetch(_DeferredVideoIO(media_io))
        await MEDIA_BUDGET.reserve_bytes(ESTIMATED_VIDEO_BYTES, is_slow=True)
        video = await run_in_executor(global_thread_pool, _decode_video, media_io, decode)
        MEDIA_BUDGET.add_bytes(video.media[0].nbytes - ESTIMATED_VIDEO_BYTES)
        return video
    return await fetch(media_io)
