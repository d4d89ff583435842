"""Finds a table's box columns, and converts their convention to corners."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import polars as pl

from carjax.data.sources.headers import BOX_MEANINGS, find_header, header_key
from carjax.data.sources.spreadsheet import Column
from carjax.data.table import BOX
from carjax.errors import CarjaxError

FORMATS = ("xyxy", "xywh", "cxcywh", "yxyx")
FORMAT_CHOICES = (
    "xyxy (two corners), xywh (the top left corner and the size, as in COCO), cxcywh (the center"
    " and the size, as in YOLO) or yxyx, in pixels or followed by _normalized or _percent"
)
START = ("x1 xmin minx left xtl x", "y1 ymin miny top ytl y")
END = ("x2 xmax maxx right xbr", "y2 ymax maxy bottom ybr")
CENTER = ("cx xc xcenter centerx xcentre centrex", "cy yc ycenter centery ycentre centrey")
SIZE = ("w width", "h height")
# The headers of a box's four numbers, and the format that they state.
LAYOUTS = {
    ("x0", "y0", "x1", "y1"): "xyxy",
    (*START, *END): "xyxy",
    (*CENTER, *SIZE): "cxcywh",
    (*START, *SIZE): "xywh",
}
PREFIXES = ("bbox", "box", "boundingbox", "bb", "")
BOX_WORD = "(?:bounding|b)?box(?:es)?"
NUMBER = r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
MAX_NORMALIZED = 1.5  # Numbers up to this are normalized: as pixels, the box would be empty.


@dataclass(frozen=True)
class Boxes:
    corners: pl.DataFrame  # x1, y1, x2, y2: in pixels, or from 0 to 1 if the format has a suffix.
    format: str
    headers: list[str]


def read_boxes(
    columns: Mapping[str, Column], meanings: Mapping[str, str], box_format: str
) -> Boxes | None:
    """Reads the box from four columns or from one, among those that have no other meaning."""
    names = {meanings[header]: header for header in meanings if meanings[header] in BOX_MEANINGS}
    chosen = set(names.values())
    names |= {h: h for h in columns if h not in meanings and h not in names}
    headers, stated = _find_box(names, single="box" in meanings.values())
    if unused := chosen - set(headers):
        raise CarjaxError(
            f"data.columns makes {min(unused)!r} part of a box, which needs one column that is"
            " `box`, or all of x1, y1, x2, y2, or of x, y, w, h, or of cx, cy, w, h."
        )
    if not headers:
        if box_format:
            raise CarjaxError("data.box_format is set, but no column is a box. See data.columns.")
        return None
    numbers = _numbers([columns[header] for header in headers])
    box_format = _format(numbers, headers, stated, box_format.lower())
    return Boxes(_corners(numbers, box_format), box_format, headers)


def _find_box(names: dict[str, str], single: bool) -> tuple[list[str], str]:
    """Returns the box's headers, and the format that they state, or "" if they state none."""
    if single:
        return [names["box"]], _format_in_header(names["box"])

    def find(words: str) -> str | None:
        return find_header(names, (p + word for p in PREFIXES for word in words.split()))

    has_end = find("x2 y2 xmax ymax")
    for layout, stated in LAYOUTS.items():
        found = [names[name] for words in layout if (name := find(words))]
        if len(found) == len(BOX) and (stated == "xyxy" or not has_end):
            return found, stated
    if lone := has_end or find("x1 y1 xmin ymin"):
        raise CarjaxError(
            f"The table has {names[lone]!r}, but a box needs x1, y1, x2 and y2. Name its columns"
            " with data.columns, or make that one `ignore`."
        )
    for header in names.values():
        if (stated := _format_in_header(header)) or re.fullmatch(BOX_WORD, header_key(header)):
            return [header], stated
    return [], ""


def _format_in_header(header: str) -> str:
    """Returns the format that one column's header states, as in `bbox (x, y, w, h)`, or ""."""
    letters = re.sub(r"[\W_]|px|pixels", "", header.casefold())
    if letters == "box":
        return "xyxy"
    rest = re.sub(f"^{BOX_WORD}", "", letters)
    for layout, stated in LAYOUTS.items():
        if re.fullmatch("".join(f"({words.replace(' ', '|')})" for words in layout), rest):
            return stated
    return rest if rest in FORMATS else ""


def _numbers(columns: list[Column]) -> pl.DataFrame:
    """Returns each box's four numbers as the columns a, b, c and d."""
    if len(columns) == 1:
        labels = columns[0].labels.replace("[]", None)
        lists = labels.str.extract_all(NUMBER)
        columns[0].refuse(lists.list.len() != len(BOX), "is not a box of four numbers")
        return pl.DataFrame({v: lists.list.get(n).cast(pl.Float64) for n, v in enumerate("abcd")})
    numbers = pl.DataFrame({v: column.numbers() for v, column in zip("abcd", columns, strict=True)})
    blanks = numbers.select(pl.sum_horizontal(pl.all().is_null())).to_series()
    columns[0].refuse(blanks.is_between(1, 3), "starts a box with an edge missing")
    return numbers


def _format(numbers: pl.DataFrame, headers: list[str], stated: str, given: str) -> str:
    """Returns the boxes' format: the one `given` by the user, or else `stated` by the headers."""
    if given and not re.fullmatch(f"({'|'.join(FORMATS)})(_normalized|_percent)?", given):
        raise CarjaxError(f"data.box_format is {FORMAT_CHOICES}; not {given!r}.")
    values = pl.concat(numbers.get_columns()).drop_nulls().to_numpy()
    largest = values.max(initial=0)
    normalized = 0 < largest <= MAX_NORMALIZED
    # YOLO's x and y are a center, and Label Studio's are in percent.
    percent = largest <= 100 and (values % 1).any()
    bare_xy = header_key(headers[0]) in [prefix + "x" for prefix in PREFIXES]
    unclear_xy = stated == "xywh" and (normalized or (bare_xy and percent))
    if len(values) and not given and (not stated or unclear_xy):
        raise CarjaxError(
            f"The boxes under {', '.join(map(repr, headers))} can be read in more than one way."
            f" Set data.box_format to {FORMAT_CHOICES}."
        )
    box_format = given or stated or "xyxy"
    return f"{box_format}_normalized" if normalized and box_format in FORMATS else box_format


def _corners(numbers: pl.DataFrame, box_format: str) -> pl.DataFrame:
    layout, _, unit = box_format.partition("_")
    a, b, c, d = (pl.col(name) / (100 if unit == "percent" else 1) for name in "abcd")
    corners = {
        "xyxy": (a, b, c, d),
        "yxyx": (b, a, d, c),
        "xywh": (a, b, a + c, b + d),
        "cxcywh": (a - c / 2, b - d / 2, a + c / 2, b + d / 2),
    }[layout]
    return numbers.select(**dict(zip(BOX, corners, strict=True)))
