"""An image grid of captioned tiles, for the page, a notebook or a file."""

import io
import textwrap
from dataclasses import dataclass, field
from itertools import accumulate

from PIL import Image, ImageDraw, ImageOps

from carjax.fonts import load_font
from carjax.report.page import fragment
from carjax.report.pictures import SIDE, jpeg

ACROSS, GAP, LINE = 4, 12, 16


@dataclass(frozen=True)
class Tile:
    """One cell of an image grid: some JPEG pictures and their caption.

    `bars` are labels with their probabilities. `right` marks the heading as right or wrong.
    """

    pictures: list[bytes]
    heading: str
    lines: list[str] = field(default_factory=list)
    bars: list[tuple[str, float]] = field(default_factory=list)
    right: bool | None = None


@dataclass(frozen=True, repr=False)
class ImageGrid:
    title: str
    note: str
    tiles: list[Tile]
    wide: bool = False

    def __bool__(self) -> bool:
        return bool(self.tiles)

    def _repr_html_(self) -> str:
        return fragment("grid", self)

    def jpeg(self) -> bytes:
        width = max(len(tile.pictures) for tile in self.tiles) * SIDE * (1 + self.wide)
        across = min(3 if self.wide else max(ACROSS * SIDE // width, 1), len(self.tiles))
        drawn = [_drawn(tile, width) for tile in self.tiles]
        rows = (drawn[n : n + across] for n in range(0, len(drawn), across))
        tops = [0, *accumulate(max(tile.height for tile in row) + GAP for row in rows)]
        grid = Image.new("RGB", (across * (width + GAP), tops[-1]), "white")
        for n, tile in enumerate(drawn):
            grid.paste(tile, (n % across * (width + GAP), tops[n // across]))
        return jpeg(grid)


def _drawn(tile: Tile, width: int) -> Image.Image:
    side = width // len(tile.pictures)
    photos = [ImageOps.contain(Image.open(io.BytesIO(p)), (side, side)) for p in tile.pictures]
    texts = tile.heading, *tile.lines, *(f"{share:.0%} {label}" for label, share in tile.bars)
    lines = [line for text in texts for line in textwrap.wrap(text, width // 7, max_lines=2)]
    top = max(photo.height for photo in photos) + 2
    drawn = Image.new("RGB", (width, top + LINE * len(lines)), "white")
    for n, photo in enumerate(photos):
        drawn.paste(photo, (n * side, 0))
    pen, font = ImageDraw.Draw(drawn), load_font(13)
    for n, line in enumerate(lines):
        pen.text((0, top + n * LINE), line, "black", font)
    return drawn
