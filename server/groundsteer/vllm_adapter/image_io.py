"""Decodes and downscales images in common formats, identically for serving and for calibration."""

import math
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from sys import getsizeof
from threading import Lock
from typing import Any, ClassVar

from cachetools import LRUCache
from PIL import ExifTags, Image
from vllm import envs
from vllm.multimodal.image import ALLOWED_IMAGE_FORMATS, convert_image_mode, normalize_image
from vllm.multimodal.media import ImageMediaIO, MediaWithBytes

from calibration_artifacts.errors import UserError
from groundsteer.image_codecs import (
    Color,
    choose_background,
    convert_to_8_bit,
    load_pixels,
    open_single_image,
    translate_decode_errors,
)

IMAGE_FORMATS = (*ALLOWED_IMAGE_FORMATS, "HEIF")
# More than any supported model's input resolution. A larger image is downscaled before it is copied.
MAX_OUTPUT_PIXELS = 4096 * 4096
# Beyond this ratio, image processors reject the image or round its short side to zero.
MAX_ASPECT_RATIO = 50
# JPEG's limit, in pixels. Pillow allocates 8 bytes for every row, whatever its width.
MAX_SIDE_LENGTH = 65535
MAX_CACHE_BYTES = 256 << 20
STRIP_ROWS = 64
ICO_SIGNATURE = b"\0\0\1\0"


def _get_output_size(size: tuple[int, int]) -> tuple[int, int]:
    scale = max(1, math.prod(size) / MAX_OUTPUT_PIXELS) ** 0.5
    return max(1, int(size[0] / scale)), max(1, int(size[1] / scale))


def count_pixels(data: bytes) -> float:
    """Read the pixel count from the header. Infinite for an ICO file, which Pillow decodes on opening."""
    with translate_decode_errors(data):
        return (
            math.inf
            if data.startswith(ICO_SIGNATURE)
            else math.prod(open_single_image(data, IMAGE_FORMATS).size)
        )


class DownscalingImageIO(ImageMediaIO):
    """Decodes an image to at most `MAX_OUTPUT_PIXELS`, with its EXIF orientation applied."""

    # None selects a background for each image. It is part of the cache keys, so it must differ from white.
    rgba_background_color: Color | None  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if "rgba_background_color" not in kwargs:
            self.rgba_background_color = None

    def load_bytes(self, data: bytes) -> MediaWithBytes:  # type: ignore[override]
        self._validate_encoded_size(len(data))
        with translate_decode_errors(data):
            image = open_single_image(data, IMAGE_FORMATS)
            self._check_size(image.size)
            if (size := _get_output_size(image.size)) != image.size:
                # A JPEG can be decoded at 1/2, 1/4 or 1/8 scale.
                image.draft(None, size)
            load_pixels(image)
            decoded = self.convert_image(image, size)
        return MediaWithBytes(decoded, data, self._io_config(True))

    def convert_image(self, image: Image.Image, size: tuple[int, int] | None = None) -> Image.Image:
        """Return an upright copy of `image` in `image_mode`, downscaled to `size` or `MAX_OUTPUT_PIXELS`."""
        # vLLM's `normalize_image` would suppress the error of a truncated file.
        image.load()
        size = size or _get_output_size(image.size)
        resized = self._downscale(image, size) if size != image.size else image
        return self._convert_image_mode(normalize_image(resized))

    def _check_size(self, size: tuple[int, int]) -> None:
        if 0 < envs.VLLM_MAX_IMAGE_PIXELS < math.prod(size) or max(size) > MAX_SIDE_LENGTH:
            raise UserError(
                f"The image is {size[0]} by {size[1]} pixels. Shrink it to at most "
                f"{envs.VLLM_MAX_IMAGE_PIXELS:,} in all and {MAX_SIDE_LENGTH:,} on a side."
            )
        if self.decoded_budget is not None:
            self.decoded_budget.charge(4 * math.prod(_get_output_size(size)))

    def _downscale(self, image: Image.Image, size: tuple[int, int]) -> Image.Image:
        """Resize in horizontal strips, because converting the full image would copy it several times."""
        scale, output = image.height / size[1], None
        background = self._get_background(image)
        # The bicubic kernel extends two output rows beyond a strip.
        margin = math.ceil(2 * scale) + 1
        for top in range(0, size[1], STRIP_ROWS):
            num_rows = min(STRIP_ROWS, size[1] - top)
            source_top, source_bottom = top * scale, min((top + num_rows) * scale, image.height)
            start, stop = max(0, int(source_top) - margin), min(image.height, int(source_bottom) + margin)
            strip = self._convert_colors(image.crop((0, start, image.width, stop)), background).resize(
                (size[0], num_rows),
                Image.Resampling.BICUBIC,
                (0, source_top - start, image.width, source_bottom - start),
            )
            output = output or strip.crop((0, 0, *size))
            output.paste(strip, (0, top))
        assert output is not None
        output.info = {}
        with suppress(Exception):  # as vLLM does for broken EXIF
            output.getexif()[ExifTags.Base.Orientation] = image.getexif()[ExifTags.Base.Orientation]
        return output

    def _get_background(self, image: Image.Image) -> Color:
        return self.rgba_background_color or choose_background(image)

    def _convert_colors(self, image: Image.Image, background: Color) -> Image.Image:
        image = convert_to_8_bit(image)
        if self.image_mode is None:
            return image
        if image.mode == "P" and image.has_transparency_data:
            # vLLM misses an alpha channel that is in the palette, and would drop it.
            image = image.convert("RGBA")
        return convert_image_mode(image, self.image_mode, background)

    def _convert_image_mode(self, image: Image.Image | MediaWithBytes[Image.Image]) -> Image.Image:
        image = image.media if isinstance(image, MediaWithBytes) else image
        image = self._convert_colors(image, self._get_background(image))
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size) or min(image.size) < 4:
            long_side = min(max(*image.size, 4), 4096)
            width, height = (
                max(4, long_side // MAX_ASPECT_RATIO, side * long_side // max(image.size))
                for side in image.size
            )
            image = image.resize((width, height))
        return image


def _estimate_entry_bytes(decoded: MediaWithBytes) -> int:
    # A small PNG can contain megabytes of compressed text. The constant is for the Python objects.
    metadata_bytes = sum(getsizeof(name) + getsizeof(value) for name, value in decoded.info.items())
    return 4 * decoded.width * decoded.height + len(decoded.original_bytes) + metadata_bytes + 16384


class CachingImageIO(DownscalingImageIO):
    """Caches decoded images, because a chat client sends them again with every message."""

    cache: ClassVar[LRUCache[Hashable, MediaWithBytes]] = LRUCache(0)
    lock = Lock()

    @classmethod
    def configure_cache(cls, processor_cache_gb: float) -> None:
        """Reset the cache, with a capacity of `processor_cache_gb` GiB or `MAX_CACHE_BYTES` if less."""
        cls.cache = LRUCache(min(MAX_CACHE_BYTES, processor_cache_gb * 2**30), _estimate_entry_bytes)

    def load_bytes(self, data: bytes) -> MediaWithBytes:  # type: ignore[override]
        key = data, self.image_mode, self.rgba_background_color, self.max_filesize_mb
        with self.lock:
            decoded = self.cache.get(key)
        if decoded is None:
            decoded = super().load_bytes(data)
            with self.lock, suppress(ValueError):  # larger than the whole cache
                self.cache[key] = decoded
        elif self.decoded_budget is not None:
            # A cache hit counts too, so that a request's limit does not depend on earlier requests.
            self._check_size(open_single_image(data, IMAGE_FORMATS).size)
        # Some models' processors resize in place.
        return replace(decoded, media=decoded.media.copy())
