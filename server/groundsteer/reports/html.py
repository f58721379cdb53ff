"""Renders a report as one self-contained HTML file."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from groundsteer.image_codecs import convert_to_rgb


class RenderedCompletion(NamedTuple):
    """A completion's text, split for highlighting, and a summary of its defects."""

    # (text, CSS class) pairs. The class is "present", "absent" or "".
    spans: list[tuple[str, str]]
    defect_summary: str


class GalleryExample(NamedTuple):
    """One image and prompt, with a completion for each setting name."""

    image_path: Path
    prompt: str
    completions: dict[str, RenderedCompletion]


class Gallery(NamedTuple):
    """A table of examples."""

    title: str
    note: str
    # What labelled the objects as present or absent; None if they are unlabelled.
    label_source: str | None
    examples: list[GalleryExample]


def create_figure(title: str, x_label: str, y_label: str) -> Axes:
    """Create a figure for `write_page`, and return its only axes."""
    axes = Figure(figsize=(5.6, 3.8), layout="constrained").subplots()
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)
    return axes


def escape_plot_text(text: str) -> str:
    """Escape dollar signs, which Matplotlib parses as math delimiters."""
    return text.replace("$", r"\$")


def _render_plot(axes: Axes) -> dict[str, str]:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize=8)
    cast(Figure, axes.figure).savefig(buffer := io.BytesIO(), format="svg")
    return {
        "title": axes.get_title(),
        "url": f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}",
    }


def _create_thumbnail_url(path: Path) -> str:
    with Image.open(path) as image:
        image.draft(None, (520, 520))
        thumbnail = convert_to_rgb(image)
    thumbnail.thumbnail((260, 260))
    thumbnail.save(buffer := io.BytesIO(), "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def write_page(
    path: Path,
    title: str,
    notes: list[str],
    plots: list[Axes],
    tables: dict[str, list[list[str]]],
    *,
    verdicts: dict[str, list[str]] | None = None,
    glossary: dict[str, str] | None = None,
    galleries: Sequence[Gallery] = (),
) -> None:
    """Write the report to `path`.

    `tables` maps a title to rows, the first of which is the header. `verdicts` maps a headline to its
    reasons, and `glossary` maps a term to its definition.
    """
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined
    )
    page = environment.get_template("page.html").render(
        title=title,
        notes=notes,
        plots=map(_render_plot, plots),
        tables=tables,
        verdicts=verdicts or {},
        glossary=glossary,
        galleries=galleries,
        create_thumbnail_url=_create_thumbnail_url,
    )
    # A file name need not be valid Unicode.
    path.write_text(page, encoding="utf-8", errors="replace")
