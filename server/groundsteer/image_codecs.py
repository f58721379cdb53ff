"""Opens and converts image files, identically for serving, calibration and evaluation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BytesIO
from itertools import islice

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError
from pillow_heif import register_heif_opener

from calibration_artifacts.errors import UserError

register_heif_opener()

type Color = tuple[int, int, int]

ACCEPTED_FORMATS = "JPEG, PNG, WebP, GIF, HEIC, AVIF, TIFF or BMP"
# The extra frames of MPO, HEIF and PSD are gain maps, alternative shots or layers of one primary image.
# GIF and WebP are documented to yield their first frame.
PRIMARY_FRAME_FORMATS = frozenset({"MPO", "HEIF", "PSD", "GIF", "WEBP"})
MAX_TIFF_SUBFILES = 64
# The NewSubfileType bits of a reduced-resolution copy and of a transparency mask.
TIFF_AUXILIARY_BITS = 0b101
# The media types that every OpenAI-compatible endpoint accepts, by Pillow's format name.
PORTABLE_MEDIA_TYPES = {
    "JPEG": "image/jpeg",
    "MPO": "image/jpeg",
    "PNG": "image/png",
    "GIF": "image/gif",
    "WEBP": "image/webp",
}
# Gray levels in order of preference. The middle ones suit images with both light and dark content.
BACKGROUND_LEVELS = (255, 0, 128, 64, 192)
FULL_CONTRAST = 96
# A later background level must raise the mean contrast, from 0 to 1, by this much.
MIN_CONTRAST_GAIN = 0.05
HISTOGRAM_STRIP_ROWS = 256


def _describe_unidentified(data: bytes) -> str:
    header = data[:1024].lower()
    if not data:
        return "the data is empty"
    for name in ("JPEG", "PNG", "WEBP", "GIF", "HEIF", "AVIF", "TIFF", "BMP"):
        _, matches_signature = Image.OPEN[name]
        if matches_signature and matches_signature(data[:16]):
            return f"the {name} data is truncated or corrupt"
    for signature, name in ((b"<html", "HTML"), (b"<svg", "SVG"), (b"%pdf-", "PDF")):
        if signature in header:
            return f"the data is {name}, which is not a raster image format"
    return "the data is not in a supported image format"


@contextmanager
def translate_decode_errors(data: bytes) -> Iterator[None]:
    """Raise Pillow's errors for `data` as a UserError that names the cause and the accepted formats."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise UserError(f"Failed to load image: {error}") from error
    # Pillow raises SyntaxError for a broken PNG chunk, and the others come from individual decoders.
    except (OSError, SyntaxError, RuntimeError, EOFError) as error:
        Image.init()
        cause = _describe_unidentified(data)
        if not isinstance(error, UnidentifiedImageError):
            cause += f" ({str(error).strip()})"
        raise UserError(f"Failed to load image: {cause}. Use a complete {ACCEPTED_FORMATS} file.") from error


def _has_multiple_pages(image: Image.Image) -> bool:
    if image.format in PRIMARY_FRAME_FORMATS or not getattr(image, "is_animated", False):
        return False
    if image.format != "TIFF":
        return True
    try:
        for frame in islice(ImageSequence.Iterator(image), 1, MAX_TIFF_SUBFILES):
            if not frame.getexif().get(ExifTags.Base.NewSubfileType, 0) & TIFF_AUXILIARY_BITS:
                return True
    except (TypeError, KeyError) as error:
        raise OSError("invalid image file directory") from error
    reached_limit = image.tell() == MAX_TIFF_SUBFILES - 1
    image.seek(0)
    return reached_limit


def open_single_image(data: bytes, formats: Sequence[str] | None = None) -> Image.Image:
    """Parse the header of `data`. Raise UserError if decoding it would drop pages or frames."""
    image = Image.open(BytesIO(data), formats=None if formats is None else tuple(formats))
    if _has_multiple_pages(image):
        raise UserError(
            f"Failed to load image: the {image.format} file has more than one page or frame, and the model "
            "takes one per image. Supply each as a separate image."
        )
    return image


def load_pixels(image: Image.Image) -> None:
    """Decode `image` in place. Raise OSError if its data is truncated."""
    try:
        image.load()
    except ValueError as error:
        # The HEIF decoder and Pillow's raw decoder report truncated data this way.
        raise OSError(error) from error


def convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Rescale a 16-bit grayscale image to 8 bits. Return any other image unchanged."""
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit gray to 255, which turns the image white.
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    return image


def _compute_edge_histogram(image: Image.Image) -> np.ndarray:
    """Histogram of luminance, with each pixel weighted by its alpha step to a more transparent neighbor."""
    histogram = np.zeros(256)
    # Process strips of rows, because converting the full image would allocate several copies of it.
    for top in range(0, image.height, HISTOGRAM_STRIP_ROWS):
        bottom = min(top + HISTOGRAM_STRIP_ROWS + 1, image.height)
        strip = image.crop((0, top, image.width, bottom)).convert("RGBA")
        alpha = np.asarray(strip.getchannel("A"))
        if alpha.min() == alpha.max():
            continue
        padded = np.pad(alpha, 1, mode="edge")
        neighbors = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
        alpha_steps = alpha - np.minimum.reduce([alpha, *neighbors])
        is_edge = alpha_steps > 0
        histogram += np.bincount(np.asarray(strip.convert("L"))[is_edge], alpha_steps[is_edge], 256)
    return histogram


def choose_background(image: Image.Image) -> Color:
    """Return white, unless another gray level contrasts better with the content next to transparency."""
    best_level = BACKGROUND_LEVELS[0]
    if image.has_transparency_data and (histogram := _compute_edge_histogram(image)).any():
        best_contrast = -1.0
        for level in BACKGROUND_LEVELS:
            contrasts = np.minimum(abs(np.arange(256) - level) / FULL_CONTRAST, 1)
            if (contrast := np.average(contrasts, weights=histogram)) > best_contrast + MIN_CONTRAST_GAIN:
                best_level, best_contrast = level, contrast
    return best_level, best_level, best_level


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return an opaque 8-bit RGB image, with the EXIF orientation applied."""
    with suppress(Exception):  # as vLLM does for broken EXIF
        image = ImageOps.exif_transpose(image)
    image = convert_to_8_bit(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    flattened, foreground = Image.new("RGB", image.size, choose_background(image)), image.convert("RGBA")
    flattened.paste(foreground, mask=foreground)
    return flattened


def encode_portable_image(data: bytes) -> tuple[bytes, str]:
    """Return a still, opaque JPEG, PNG, GIF or WebP of the image, and its media type."""
    with translate_decode_errors(data):
        image = open_single_image(data)
        is_animation = image.format != "MPO" and getattr(image, "is_animated", False)
        # Endpoints differ in how they treat these, so they get the pixels that this server would decode.
        needs_conversion = is_animation or image.has_transparency_data or image.mode == "I;16"
        if image.format in PORTABLE_MEDIA_TYPES and not needs_conversion:
            return data, PORTABLE_MEDIA_TYPES[image.format]
        # As a PNG, a full-resolution HEIC would exceed the size limits of hosted endpoints.
        output_format = "JPEG" if image.format in ("HEIF", "AVIF") else "PNG"
        load_pixels(image)
        convert_to_rgb(image).save(buffer := BytesIO(), output_format, quality=95, icc_profile=None)
    return buffer.getvalue(), PORTABLE_MEDIA_TYPES[output_format]
