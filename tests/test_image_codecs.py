"""Real-world image files are decoded without losing content, or rejected with the cause."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, TiffImagePlugin

from groundsteer.datasets.images import check_readable, find_images
from groundsteer.image_codecs import choose_background, encode_portable_image
from groundsteer.vllm_adapter import image_io
from groundsteer.vllm_adapter.image_io import CachingImageIO, DownscalingImageIO, count_pixels

RED, BLUE = (Image.new("RGB", (64, 48), color) for color in ("red", "blue"))
NOISE = Image.effect_noise((128, 96), 60).convert("RGB")


def encode_image(image, file_format="PNG", **options):
    image.save(buffer := io.BytesIO(), file_format, **options)
    return buffer.getvalue()


def decode_image(data, **options):
    return DownscalingImageIO(**options).load_bytes(data).media


def draw_text(*colors):
    image = Image.new("RGBA", (300, 80 * len(colors)))
    for index, color in enumerate(colors):
        ImageDraw.Draw(image).text((10, 80 * index), "GARDEN", color, font_size=60)
    return image


def test_heic_exif_orientation_is_applied():
    image = RED.copy()
    image.paste("blue", (0, 0, 32, 48))
    (exif := Image.Exif())[0x0112] = 6
    decoded = decode_image(encode_image(image, "HEIF", exif=exif.tobytes()))
    assert decoded.size == (48, 64)
    assert decoded.getpixel((24, 8)) == pytest.approx((0, 0, 255), abs=8)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(
    "colors", ["white", "black", "yellow", "lightgray", "gray", "cyan", "navy", "white black"]
)
def test_text_on_transparency_contrasts_with_the_background(colors, mode):
    data = encode_image(draw_text(*colors.split()).convert(mode))
    decoded = decode_image(data)
    luminance = np.asarray(decoded.convert("L"), int)
    for line in np.split(luminance, len(colors.split())):
        assert np.percentile(abs(line - luminance[0, 0]), 95) > 90
    assert Image.open(io.BytesIO(encode_portable_image(data)[0])).tobytes() == decoded.tobytes()


def test_white_text_inside_a_dark_shape_keeps_the_white_background():
    image = Image.new("RGBA", (320, 100))
    image.paste("black", (5, 5, 315, 95))
    image.alpha_composite(draw_text("white"), (10, 10))
    assert choose_background(image) == (255, 255, 255)


def test_a_downscaled_image_has_one_background(monkeypatch):
    image = Image.new("RGBA", (600, 900))
    image.paste(draw_text("white"))
    monkeypatch.setattr(image_io, "MAX_OUTPUT_PIXELS", 60000)
    assert not np.asarray(decode_image(encode_image(image)))[:, -1].any()


def test_an_explicit_background_is_used_and_cached_separately():
    CachingImageIO.configure_cache(2**-10)
    data = encode_image(draw_text("white"))
    automatic = CachingImageIO().load_bytes(data)
    explicit = CachingImageIO(rgba_background_color=[255] * 3).load_bytes(data)
    assert (automatic.getpixel((0, 0)), explicit.getpixel((0, 0))) == ((0, 0, 0), (255, 255, 255))
    assert automatic.io_config != explicit.io_config


@pytest.mark.parametrize("file_format", ["TIFF", "PNG", "AVIF"])
def test_multiple_pages_are_rejected(file_format, tmp_path):
    data = encode_image(RED, file_format, save_all=True, append_images=[BLUE])
    (tmp_path / "scan.tiff").write_bytes(data)
    for read in (decode_image, count_pixels, lambda _: check_readable(find_images(tmp_path))):
        with pytest.raises(ValueError, match=f"{file_format} file has more than one page"):
            read(data)


@pytest.mark.parametrize("file_format", ["GIF", "WEBP", "MPO", "HEIF"])
def test_the_primary_frame_is_decoded(file_format):
    data = encode_image(RED, file_format, save_all=True, append_images=[BLUE])
    for encoded in (data, encode_portable_image(data)[0]):
        assert decode_image(encoded).getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=8)


def test_tiff_thumbnail_is_not_counted_as_a_page():
    with TiffImagePlugin.AppendingTiffWriter(buffer := io.BytesIO()) as writer:
        RED.save(writer, "TIFF")
        writer.newFrame()
        BLUE.resize((8, 6)).save(writer, "TIFF", tiffinfo={254: 1})
        writer.newFrame()
        assert decode_image(buffer.getvalue()).tobytes() == RED.tobytes()


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "empty"), (b'<?xml version="1.0"?><svg/>', "SVG"), (b"%PDF-1.7", "PDF"), (b"text", "not in a")],
)
def test_unsupported_format_is_reported(data, cause):
    with pytest.raises(ValueError, match=f"is {cause}.*JPEG, PNG"):
        count_pixels(data)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "GIF", "HEIF", "AVIF", "TIFF", "BMP"])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF", "ignore:Truncated")
def test_truncated_file_is_reported_with_its_format(file_format):
    data = encode_image(NOISE, file_format)
    for length in (20, 100, len(data) // 2):
        with pytest.raises(ValueError, match=rf"(?s){file_format} data is truncated.*JPEG, PNG") as raised:
            decode_image(data[:length])
        assert "BytesIO" not in str(raised.value)
