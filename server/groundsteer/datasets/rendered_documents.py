"""Renders synthetic documents with known field values."""

import random
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from groundsteer.datasets.document_contents import DocumentContent, generate_document_content
from groundsteer.datasets.field_labels import FieldRecord
from groundsteer.datasets.synthetic_images import IMAGE_SIZE

_FONT_FAMILIES = ("DejaVuSans", "DejaVuSansMono", "DejaVuSerif")
# The font size in pixels at difficulty 0 and at difficulty 1.
_FONT_SIZE_RANGE = (23, 8)
# The minimum distance of text from the edge, in pixels. It exceeds the displacement by rotation.
_MARGIN = 24
_MAX_ROTATION_DEGREES = 3

type Color = tuple[int, int, int]


class _Layout(Enum):
    """The position of a value relative to its key."""

    INLINE = auto()
    COLUMNS = auto()
    RIGHT_ALIGNED = auto()
    STACKED = auto()


class _Row(NamedTuple):
    """A line of text. A non-empty `value` is drawn in a second column."""

    text: str
    value: str = ""


@cache
def _load_font(name: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf"), size)


def _sample_color(rng: random.Random, low: int, high: int) -> Color:
    return rng.randint(low, high), rng.randint(low, high), rng.randint(low, high)


def _add_noise(image: Image.Image, standard_deviation: float, rng: random.Random) -> Image.Image:
    noise = np.random.default_rng(rng.getrandbits(32)).normal(0, standard_deviation, (*image.size, 1))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


def _add_shadow(image: Image.Image, strength: float, rng: random.Random) -> Image.Image:
    """Darken `image` by up to the fraction `strength`, with the distance from a random point."""
    y, x = np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE] / IMAGE_SIZE
    squared_distance = (x - rng.random()) ** 2 + (y - rng.random()) ** 2
    brightness = 1 - strength * squared_distance / squared_distance.max()
    return Image.fromarray((np.asarray(image) * brightness[..., None]).astype(np.uint8))


def _build_rows(content: DocumentContent, layout: _Layout, rng: random.Random) -> list[_Row]:
    format_key = rng.choice((str.upper, lambda key: key[0].upper() + key[1:]))
    blocks = []
    for key, value in content.printed_fields.items():
        if layout is _Layout.INLINE:
            blocks.append([_Row(f"{format_key(key)}: {value}")])
        elif layout is _Layout.STACKED:
            blocks.append([_Row(f"{format_key(key)}:"), _Row(f"  {value}")])
        else:
            blocks.append([_Row(format_key(key), value)])
    for line in content.distractor_lines:
        blocks.insert(rng.choice((0, len(blocks), rng.randint(0, len(blocks)))), [_Row(line)])
    return [row for block in blocks for row in block]


def _measure_rows(rows: list[_Row], font: ImageFont.FreeTypeFont) -> tuple[float, float]:
    """Return the x offset of the value column and the total width, in pixels."""
    value_offset = max((font.getlength(f"{row.text}  ") for row in rows if row.value), default=0)
    widths = (
        value_offset + font.getlength(row.value) if row.value else font.getlength(row.text) for row in rows
    )
    return value_offset, max(widths)


def _draw_text(
    image: Image.Image, content: DocumentContent, font_size: int, ink_color: Color, rng: random.Random
) -> None:
    """Draw `content` at `font_size`, or at the largest smaller size at which it fits."""
    layout, family = rng.choice(list(_Layout)), rng.choice(_FONT_FAMILIES)
    rows, line_spacing = _build_rows(content, layout, rng), rng.uniform(1.25, 1.9)
    # The title takes the height of three rows.
    row_count, available_size = len(rows) + 3, IMAGE_SIZE - 2 * _MARGIN
    font_size = min(font_size, int(available_size / row_count / line_spacing))
    while _measure_rows(rows, _load_font(family, font_size))[1] > available_size:
        font_size -= 1
    font, row_height = _load_font(family, font_size), font_size * line_spacing
    title_font = _load_font(f"{family}-Bold", round(1.3 * font_size))
    title = rng.choice((content.title, content.title.upper()))
    value_offset, text_width = _measure_rows(rows, font)
    text_width = max(text_width, title_font.getlength(title))
    width = min(text_width * rng.uniform(1, 1.4), available_size)
    left = _MARGIN + rng.uniform(0, available_size - width)
    top = _MARGIN + rng.uniform(0, available_size - row_count * row_height)

    draw = ImageDraw.Draw(image)
    title_x, title_anchor = rng.choice(((left, "la"), (left + width / 2, "ma")))
    draw.text((title_x, top), title, ink_color, title_font, title_anchor)
    if rng.random() < 0.5:
        draw.line((left, top + 2 * row_height, left + width, top + 2 * row_height), ink_color)
    if rng.random() < 0.4:
        draw.rectangle((left - 8, top - 8, left + width + 8, top + row_count * row_height), None, ink_color)
    is_right_aligned = layout is _Layout.RIGHT_ALIGNED
    value_x, value_anchor = (left + width, "ra") if is_right_aligned else (left + value_offset, "la")
    for row_index, row in enumerate(rows):
        y = top + (row_index + 2.5) * row_height
        draw.text((left, y), row.text, ink_color, font)
        draw.text((value_x, y), row.value, ink_color, font, value_anchor)


def _render_document(content: DocumentContent, rng: random.Random) -> Image.Image:
    """Render `content` at a random difficulty, which sets the font size, contrast, blur and noise."""
    difficulty = rng.random()
    paper_color, ink_level = _sample_color(rng, 232, 255), round(110 * difficulty * rng.random())
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), paper_color)
    font_size = round(float(np.interp(difficulty, (0, 1), _FONT_SIZE_RANGE)))
    _draw_text(image, content, font_size, _sample_color(rng, ink_level, ink_level + 30), rng)
    angle = difficulty * rng.uniform(-_MAX_ROTATION_DEGREES, _MAX_ROTATION_DEGREES)
    image = image.rotate(angle, Image.Resampling.BICUBIC, fillcolor=paper_color)
    image = image.filter(ImageFilter.GaussianBlur(difficulty * font_size * rng.uniform(0.06, 0.15)))
    image = _add_shadow(image, 0.4 * difficulty * rng.random(), rng)
    return _add_noise(image, 16 * difficulty * rng.random(), rng)


def render_documents(directory: Path, count: int, seed: int = 0) -> list[FieldRecord]:
    """Write `count` documents to `directory`. Each depends only on `seed` and its index."""
    directory.mkdir(parents=True, exist_ok=True)
    records = []
    for index in range(count):
        path = directory / f"document-{seed}-{index}.png"
        rng = random.Random(path.name)
        content = generate_document_content(rng)
        _render_document(content, rng).save(path, compress_level=1)
        records.append(FieldRecord(path, content.labels))
    return records
