"""The user's own photos, listed in a CSV table."""

import re
from pathlib import Path, PureWindowsPath

import polars as pl

from carjax.data.sources.spelling import one_spelling
from carjax.data.sources.spreadsheet import Cells, as_numbers, read_cells
from carjax.data.table import BOX, COLUMNS, SPLIT_WORDS, VIEWPOINTS
from carjax.errors import CarjaxError

SYNONYMS = {
    "image": "image_path image_file image_name file file_name filename filepath path photo",
    "make": "brand manufacturer",
    "year": "model_year",
    "color": "colour",
    "viewpoint": "view",
    "box": "bbox",
    "x1": "xmin x_min bbox_x1",
    "y1": "ymin y_min bbox_y1",
    "x2": "xmax x_max bbox_x2",
    "y2": "ymax y_max bbox_y2",
    "model": "class label",
    "max_speed": "maximum_speed",
}
VIEWPOINT_WORDS = (
    {view: view for view in VIEWPOINTS}
    | {str(n): view for n, view in enumerate(VIEWPOINTS, 1)}
    | dict(zip(("f", "r", "s", "fs", "rs"), VIEWPOINTS, strict=True))
    | {"back": "rear"}
)
MEASURES = ("max_speed", "displacement")
CATEGORIES = ("make", "model", "year", "color", "part", "doors", "seats", "type")
MOST_NUMERIC_CATEGORIES = 12


def read_photo_table(path: Path) -> pl.DataFrame:
    cells, columns = read_headed_table(path)
    found = [_photos(cells, columns.pop("image")), *_boxes(cells, columns)]
    for name, column in columns.items():
        if name == "split":
            found.append(_words(cells, column, SPLIT_WORDS).alias(name))
        elif name == "viewpoint":
            found.append(_words(cells, column, VIEWPOINT_WORDS | {"-1": None}).alias(name))
        elif name in CATEGORIES:
            found.append(categories(cells, column, name).alias(name))
        elif name in MEASURES:
            found.append(cells.numbers(column).replace(0, None).alias(name))
        elif name not in COLUMNS and name != "box":
            found.append(_attribute(cells, column).alias(name))
    return pl.DataFrame(found)


def is_heading(cell: str, column: str, synonyms: dict[str, str]) -> bool:
    return _plain(cell) in (column, *synonyms[column].split())


def read_headed_table(
    path: Path, needed: str = "image", synonyms: dict[str, str] = SYNONYMS
) -> tuple[Cells, dict[str, int]]:
    """The rows under the header, and each column's place by its standard name."""
    cells = read_cells(
        path, lambda cell: is_heading(cell, needed, synonyms), f"the `{needed}` column"
    )
    names = [_plain(cell or "") for cell in cells.frame.row(0)]
    for standard, others in synonyms.items():
        if standard not in names and (used := [n for n in others.split() if n in names]):
            names[names.index(used[0])] = standard
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise CarjaxError(f"{path} has two columns called {repeated[0]}. Keep one.")
    return cells.below_header(), {name: n for n, name in enumerate(names) if name}


def image_paths(cells: Cells, column: int) -> pl.Series:
    """Absolute paths. Relative ones start from the table's folder."""
    # carjax's own tables put an apostrophe before a name that a spreadsheet would run.
    paths = cells.text(column).str.replace(r"^'([=+@-])", "$1")
    paths = paths.str.replace_all("\\", "/", literal=True).alias("image")
    cells.refuse(paths.is_null(), column, "names no photo")
    folder = cells.path.parent
    on_drive = paths.str.contains(r"^([A-Za-z]:|/)/")
    if on_drive.any() and not Path(first := paths.filter(on_drive)[0]).exists():
        # A table from a Windows machine: find the folder there that is the table's folder here.
        tails = (
            first.removeprefix(p.as_posix()).lstrip("/")
            for p in PureWindowsPath(first).parents[::-1]
        )
        if tail := next((tail for tail in tails if (folder / tail).is_file()), None):
            paths = paths.str.strip_prefix(first.removesuffix(tail))
    absolute = paths.str.contains(r"^([A-Za-z]:)?/")
    return paths.zip_with(absolute, f"{folder}/" + paths.str.strip_prefix("./"))


def _photos(cells: Cells, column: int) -> pl.Series:
    """Refuses a row that is no photo at all, such as a line of totals."""
    paths = image_paths(cells, column)
    odd = ~paths.str.contains(r"\.\w+$")
    odd.scatter(odd.arg_true(), [not Path(path).is_file() for path in paths.filter(odd)])
    cells.refuse(odd, column, "names no photo")
    return paths


def _plain(header: str) -> str:
    """`Max speed (km/h)` becomes `max_speed`."""
    return re.sub(r"[\W_]+", "_", re.sub(r"\(.*\)", "", header.casefold())).strip("_")


def _boxes(cells: Cells, columns: dict[str, int]) -> list[pl.Series]:
    """The four edges, from four columns or from one."""
    if given := [edge for edge in BOX if edge in columns]:
        if len(given) < len(BOX):
            raise CarjaxError(
                f"{cells.path} has {', '.join(given)}, but a box needs x1, y1, x2, y2."
            )
        edges = pl.DataFrame([cells.numbers(columns[edge]).alias(edge) for edge in BOX])
        blanks = edges.select(pl.sum_horizontal(pl.all().is_null())).to_series()
        cells.refuse(blanks.is_between(1, 3), columns["x1"], "starts a box with an edge missing")
        return edges.get_columns()
    if "box" not in columns:
        return []
    numbers = cells.labels(columns["box"]).str.extract_all(r"-?\d+(\.\d+)?")
    cells.refuse(numbers.list.len() != len(BOX), columns["box"], "is not a box: x1 y1 x2 y2")
    return [numbers.list.get(n).cast(pl.Float64).alias(edge) for n, edge in enumerate(BOX)]


def _words(cells: Cells, column: int, meanings: dict[str, str | None]) -> pl.Series:
    words = _without_decimals(cells.labels(column)).str.to_lowercase().str.replace_all("[ _]", "-")
    allowed = ", ".join(dict.fromkeys(filter(None, meanings.values())))
    cells.refuse(~words.is_in(list(meanings)), column, f"is none of {allowed}")
    return words.replace(meanings)


def categories(cells: Cells, column: int, name: str) -> pl.Series:
    labels = cells.labels(column)
    cells.refuse(cells.text(column).str.contains("\n"), column, "runs over several lines")
    return one_spelling(labels if name in ("make", "model") else _without_decimals(labels))


def _without_decimals(labels: pl.Series) -> pl.Series:
    """A spreadsheet with one blank cell turns the year 2012 into 2012.0."""
    return labels.str.replace(r"^(-?\d+)[.,]0+$", "$1")


def _attribute(cells: Cells, column: int) -> pl.Series:
    """Numbers are a measure, unless they are a few whole ones, such as a count of cylinders."""
    labels = cells.labels(column)
    numbers = as_numbers(labels).drop_nulls()
    few = (numbers % 1 == 0).all() and numbers.n_unique() <= MOST_NUMERIC_CATEGORIES
    if few or len(numbers) < 0.9 * labels.count():
        return one_spelling(_without_decimals(labels))
    return cells.numbers(column)
