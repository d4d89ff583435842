"""A copy of a photo with its cars' boxes, names and parts."""

from typing import Any

from PIL import Image, ImageDraw

from carjax.data.photo import Photo, PhotoLike
from carjax.data.table import LEVELS
from carjax.fonts import load_font
from carjax.parts.drawing import draw_parts

INK, PAPER = "#10151c", "#ffd23f"
UNKNOWN_CAR = "unknown car"


def trusted_name(car: dict[str, Any]) -> str:
    """Returns the name as far as it is trusted, and the rest as a guess if any of it is."""
    if car.get("level", "any") is None:
        return UNKNOWN_CAR
    levels = [level for level in LEVELS if level in car and "range" not in car[level]]
    depth = levels.index(car["level"]) + 1 if car.get("level") else 0
    labels = [car[level]["label"] for level in levels]
    guess = f"({' '.join(labels[depth:])}?)" if labels[depth:] else ""
    return " ".join([*labels[:depth], guess]).strip()


def draw(photo: PhotoLike, cars: list[dict[str, Any]]) -> Image.Image:
    """Returns a copy of the photo with the boxes and names of `cars`, as `predict` gave them."""
    image = Photo.open(photo).image().copy()
    in_video = any("track" in car for car in cars)  # Traffic needs smaller captions.
    pen, size = ImageDraw.Draw(image), max(12, max(image.size) // (70 if in_video else 40))
    font, pad = load_font(size), size // 4
    for car in reversed(cars):
        draw_parts(image, car.get("parts", []))
        if car is not cars[0] and car.get("level", "any") is None:
            pen.rectangle(car["box"], outline=PAPER)  # More captions would bury the answers.
            if in_video:
                number = f"#{car['track']}"
                pen.text(car["box"][:2], number, PAPER, font, "ld", stroke_width=1, stroke_fill=INK)
            continue
        caption = ", ".join(filter(None, [trusted_name(car), car.get("color", {}).get("label")]))
        caption = f"#{car['track']} {caption}" if in_video else caption
        pen.rectangle(car["box"], outline=PAPER, width=max(2, size // 7))
        if not caption:
            continue
        width, height = font.getlength(caption) + 2 * pad, size + 2 * pad
        x, y = max(min(car["box"][0], image.width - width), 0), max(car["box"][1] - height, 0)
        pen.rectangle((x, y, x + width, y + height), PAPER)
        pen.text((x + pad, y + height / 2), caption, INK, font, anchor="lm")
    return image
