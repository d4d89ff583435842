"""A sheet of captioned photos, for the page, a notebook or a file."""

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
class Card:
    """`bars` are labels with their probabilities. `right` marks the heading as right or wrong."""

    pictures: list[bytes]
    heading: str
    lines: list[str] = field(default_factory=list)
    bars: list[tuple[str, float]] = field(default_factory=list)
    right: bool | None = None


@dataclass(frozen=True, repr=False)
class Sheet:
    title: str
    note: str
    cards: list[Card]
    wide: bool = False

    def __bool__(self) -> bool:
        return bool(self.cards)

    def _repr_html_(self) -> str:
        return fragment("sheet", self)

    def jpeg(self) -> bytes:
        width = max(len(card.pictures) for card in self.cards) * SIDE * (1 + self.wide)
        across = min(3 if self.wide else max(ACROSS * SIDE // width, 1), len(self.cards))
        drawn = [_drawn(card, width) for card in self.cards]
        rows = (drawn[n : n + across] for n in range(0, len(drawn), across))
        tops = [0, *accumulate(max(card.height for card in row) + GAP for row in rows)]
        sheet = Image.new("RGB", (across * (width + GAP), tops[-1]), "white")
        for n, card in enumerate(drawn):
            sheet.paste(card, (n % across * (width + GAP), tops[n // across]))
        return jpeg(sheet)


def _drawn(card: Card, width: int) -> Image.Image:
    side = width // len(card.pictures)
    photos = [ImageOps.contain(Image.open(io.BytesIO(p)), (side, side)) for p in card.pictures]
    texts = card.heading, *card.lines, *(f"{share:.0%} {label}" for label, share in card.bars)
    lines = [line for text in texts for line in textwrap.wrap(text, width // 7, max_lines=2)]
    top = max(photo.height for photo in photos) + 2
    drawn = Image.new("RGB", (width, top + LINE * len(lines)), "white")
    for n, photo in enumerate(photos):
        drawn.paste(photo, (n * side, 0))
    pen, font = ImageDraw.Draw(drawn), load_font(13)
    for n, line in enumerate(lines):
        pen.text((0, top + n * LINE), line, "black", font)
    return drawn
