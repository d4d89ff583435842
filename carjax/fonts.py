"""The font for names that are drawn on photos."""

from typing import Any

from PIL import ImageFont


def load_font(size: int) -> Any:
    return ImageFont.load_default(size)
