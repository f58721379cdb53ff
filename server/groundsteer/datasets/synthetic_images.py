"""Draws synthetic bar charts and dialog boxes, which contain none of a dataset's object classes."""

import random

from PIL import Image, ImageDraw, ImageFont

IMAGE_SIZE = 512
_CHARTS = {
    "Sales by region": ("North", "South", "East", "West"),
    "Visitors per month": ("Jan", "Feb", "Mar", "Apr", "May"),
    "Tickets by priority": ("Low", "Medium", "High"),
    "Revenue per quarter": ("Q1", "Q2", "Q3", "Q4"),
}
_DIALOGS = (
    ("Unsaved changes", "Save your changes before closing?", ("Discard", "Save")),
    ("Connection error", "The server did not respond.", ("Cancel", "Retry")),
    ("Update available", "Version 4.2 is ready to install.", ("Later", "Install")),
    ("Sign in", "Your session has expired.", ("Help", "Continue")),
)
_COLORS = ("steelblue", "seagreen", "darkorange", "indianred", "slateblue")


def draw_chart(rng: random.Random) -> Image.Image:
    """Draw a bar chart with a random title, color and values."""
    title, labels = rng.choice(list(_CHARTS.items()))
    image, color = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), "white"), rng.choice(_COLORS)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(22)
    draw.text((IMAGE_SIZE / 2, 40), title, "black", ImageFont.load_default(32), anchor="mm")
    draw.line([(40, 80), (40, 450), (490, 450)], "black", 2)
    bar_spacing = 440 / len(labels)
    for index, (label, value) in enumerate(zip(labels, rng.sample(range(10, 85, 5), len(labels)))):
        center_x, top = 45 + bar_spacing * (index + 0.5), 450 - 4 * value
        draw.rectangle((center_x - bar_spacing / 3, top, center_x + bar_spacing / 3, 449), color)
        draw.text((center_x, top - 16), str(value), "black", font, anchor="mm")
        draw.text((center_x, 472), label, "black", font, anchor="mm")
    return image


def draw_screenshot(rng: random.Random) -> Image.Image:
    """Draw a dialog box with a random message, color and vertical position."""
    title, message, buttons = rng.choice(_DIALOGS)
    image, color = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), "gainsboro"), rng.choice(_COLORS)
    draw, font, top = ImageDraw.Draw(image), ImageFont.load_default(24), rng.randrange(40, 230)
    draw.rectangle((30, top, 482, top + 240), "white", "grey")
    draw.rectangle((30, top, 482, top + 48), color)
    draw.text((46, top + 24), title, "white", font, anchor="lm")
    draw.text((46, top + 105), message, "black", font, anchor="lm")
    for left, label in zip((180, 330), buttons):
        draw.rounded_rectangle((left, top + 175, left + 135, top + 220), 6, "whitesmoke", "grey")
        draw.text((left + 67, top + 197), label, "black", font, anchor="mm")
    return image
