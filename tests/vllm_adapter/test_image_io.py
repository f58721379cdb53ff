"""Image decoding respects its limits, and the cache does not change its results."""

import io

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from vllm import envs
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.media import MediaDecodedBudget

from groundsteer.vllm_adapter import image_io
from groundsteer.vllm_adapter.image_io import CachingImageIO, DownscalingImageIO


@pytest.fixture(autouse=True)
def one_megabyte_cache():
    CachingImageIO.configure_cache(2**-10)


def encode_png(size, mode="RGBA"):
    Image.effect_mandelbrot(size, (-2, -1, 1, 1), 50).convert("RGB").convert(mode).rotate(30).save(
        buffer := io.BytesIO(), "PNG"
    )
    return buffer.getvalue()


def test_cached_image_equals_uncached_despite_mutation_and_other_options():
    data = encode_png((64, 48))
    for options in [{}, {"rgba_background_color": [9, 0, 0]}, {"image_mode": None}] * 2:
        image, uncached = (
            CachingImageIO(**options).load_bytes(data),
            DownscalingImageIO(**options).load_bytes(data),
        )
        assert (image.size, image.tobytes(), image.io_config) == (
            uncached.size,
            uncached.tobytes(),
            uncached.io_config,
        )
        image.media.thumbnail((8, 8))
    assert len(CachingImageIO.cache) == 3


def test_cache_hit_counts_against_request_limits(monkeypatch):
    data = encode_png((2000, 2))
    CachingImageIO().load_bytes(data)
    monkeypatch.setattr(envs, "VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES", 20000)
    media_io = CachingImageIO(decoded_budget=MediaDecodedBudget())
    media_io.load_bytes(data)
    with pytest.raises(ValueError, match="exceeds"):
        media_io.load_bytes(data)
    with pytest.raises(VLLMValidationError, match="size"):
        CachingImageIO(max_filesize_mb=1e-6).load_bytes(data)


@pytest.mark.parametrize("gigabytes", [0, 2**-10])
def test_cache_stays_within_its_capacity(gigabytes):
    CachingImageIO.configure_cache(gigabytes)
    for side in (200, 300, 900, 400, 250):
        assert CachingImageIO().load_bytes(encode_png((side, side))).size == (side, side)
        cached_bytes = sum(4 * image.width * image.height for image in CachingImageIO.cache.values())
        assert (cached_bytes > 0) == (gigabytes > 0) and cached_bytes <= gigabytes * 2**30


@pytest.mark.parametrize(("text_length", "max_entries"), [(0, 64), (300000, 3)])
def test_cache_size_includes_entry_overhead_and_png_text(text_length, max_entries):
    (png_info := PngInfo()).add_text("note", "x" * text_length, zip=True)
    for shade in range(200):
        Image.new("RGB", (4, 4), shade).save(buffer := io.BytesIO(), "PNG", pnginfo=png_info)
        CachingImageIO().load_bytes(buffer.getvalue())
    assert 0 < len(CachingImageIO.cache) <= max_entries


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "1", "I;16"])
def test_downscaling_in_strips_matches_a_single_resize(monkeypatch, mode):
    image = Image.effect_mandelbrot((700, 500), (-2, -1, 1, 1), 50)
    image = (
        Image.fromarray(np.asarray(image).astype(np.uint16) * 257) if mode == "I;16" else image.convert(mode)
    )
    (exif := Image.Exif())[0x0112] = 3
    image.rotate(30).save(buffer := io.BytesIO(), "PNG", exif=exif)
    full_size = DownscalingImageIO().load_bytes(buffer.getvalue()).media
    monkeypatch.setattr(image_io, "MAX_OUTPUT_PIXELS", 60000)
    downscaled = (
        DownscalingImageIO(decoded_budget=(budget := MediaDecodedBudget()))
        .load_bytes(buffer.getvalue())
        .media
    )
    assert downscaled.size == (289, 207) and budget.used == 4 * 289 * 207
    assert np.abs(np.asarray(downscaled, int) - np.asarray(full_size.resize(downscaled.size), int)).max() <= 2


def test_image_over_the_maximum_side_length_is_rejected():
    with pytest.raises(ValueError, match="65,535 on a side"):
        Image.new("1", (1, 70000)).save(buffer := io.BytesIO(), "PNG")
        DownscalingImageIO().load_bytes(buffer.getvalue())
