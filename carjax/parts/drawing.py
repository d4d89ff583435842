"""Part boxes on a photo."""

import zlib
from typing import Any

from PIL import Image, ImageDraw

from carjax.fonts import load_font


def draw_parts(image: Image.Image, parts: list[dict[str, Any]]) -> None:
    """Draws each part's `name` and `box`, in a color that is the same in every photo."""
    pen, size = ImageDraw.Draw(image), max(12, max(image.size) // 50)
    font = load_font(size)
    colors = [f"hsl({zlib.crc32(part['name'].encode()) % 360}, 100%, 72%)" for part in parts]
    for part, color in zip(parts, colors, strict=True):
        pen.rectangle(part["box"], outline=color, width=max(2, size // 6))
    for part, color in zip(parts, colors, strict=True):
        name, (x, y, _, _) = part["name"].replace("_", " "), part["box"]
        place = min(x + 3, image.width - font.getlength(name)), y + 2
        pen.text(place, name, color, font, stroke_width=max(1, size // 8), stroke_fill="black")
