"""The CompCars web set (Yang, Luo, Loy and Tang 2015) and its part close-ups."""

import logging
import re
from pathlib import Path

import polars as pl
from ml_collections import ConfigDict

from carjax.data.pairs import RULES
from carjax.data.sources.layout import NotThere, cell_text, find, read_mat, read_text
from carjax.data.table import (
    BOX,
    PAIR_COLUMNS,
    TEST,
    TRAIN,
    VERIFICATION_TEST,
    VERIFICATION_TRAIN,
    VIEWPOINTS,
    Dataset,
    examples,
)
from carjax.errors import CarjaxError
from carjax.threads import map_ahead

log = logging.getLogger(__name__)

NAMES_FILE = "misc/make_model_name.mat"
OWN_FOLDERS = ("image", "label", "misc", "part", "train_test_split", "data", "sv_data")
OFFICIAL_SPLITS = {(16_016, 14_939): "official 50/50", (36_456, 15_627): "official 70/30"}
PART_SPLITS = {(11_059, 9_290): "official"}
PARTS = (
    *("headlight", "taillight", "fog light", "air intake"),
    *("console", "steering wheel", "dashboard", "gear lever"),
)
CAR_TYPES = (
    *("MPV", "SUV", "sedan", "hatchback", "minibus", "fastback", "estate", "pickup"),
    *("hardtop convertible", "sports", "crossover", "convertible"),
)
ATTRIBUTES = ("max_speed", "displacement", "doors", "seats", "type")
# Each photo has its own label file. On a cold or a network disk, the time goes to waiting.
LABELS_PER_TASK, TASKS_AHEAD = 1000, 32
WEB_PATH = r"\d+/\d+/[^/\s]+/[^/\s]+"
PART_PATH = r"\d+/\d+/[^/\s]+/[1-8]/[^/\s]+"


def read_web(root: Path, settings: ConfigDict) -> Dataset:
    """Reads the web set: Parts I to III, with viewpoints, boxes, attributes and pairs."""
    root = locate(root, NAMES_FILE, "data").parents[1]
    lists = {
        split: read_list(path, WEB_PATH) for split, path in _list_files(root, settings).items()
    }
    pairs = _read_pairs(root / "train_test_split/verification")
    lists[VERIFICATION_TEST] = (
        pl.concat([pairs["first"], pairs["second"]]).unique().sort().to_list()
    )
    listed = by_split(lists)
    table = _named(listed, root, "image").hstack(_read_labels(root / "label", listed["path"]))
    first_of_part_three = len(listed) - len(lists[VERIFICATION_TEST])
    ids = {path: n for n, path in enumerate(lists[VERIFICATION_TEST], first_of_part_three)}
    pairs = pairs.with_columns(pl.col("first", "second").replace_strict(ids).cast(pl.Int64))
    split_name = name_split(lists, OFFICIAL_SPLITS)
    return Dataset("compcars", root, examples(_with_attributes(table, root)), pairs, split_name)


def read_parts(root: Path, settings: ConfigDict) -> Dataset:
    """Reads the close-ups of the eight parts."""
    root = locate(root, NAMES_FILE, "data").parents[1]
    lists = {
        split: [
            path
            for part in range(1, len(PARTS) + 1)
            for path in read_list(
                root / f"train_test_split/part/{split}_part_{part}.txt", PART_PATH
            )
        ]
        for split in (TRAIN, TEST)
    }
    listed = by_split(lists)
    part = listed["path"].str.split("/").list.get(3).cast(pl.Int64)
    table = _named(listed, root, "part").with_columns(
        part=part.replace_strict(dict(enumerate(PARTS, 1)))
    )
    return Dataset(
        "compcars_parts", root, examples(table), split_name=name_split(lists, PART_SPLITS)
    )


def search(root: Path, marker: str) -> Path | None:
    """Finds a file below `root`, or above it while `root` is one of CompCars' own folders."""
    found = find(root, marker)
    return found or (search(root.parent, marker) if root.name in OWN_FOLDERS else None)


def locate(root: Path, marker: str, archive: str) -> Path:
    """Finds a file as `search` does, or raises an error that says how to unpack `archive`."""
    if found := search(root, marker):
        return found
    if packed := find(root, f"{archive}.zip") or find(root, f"{archive}.z01"):
        raise CarjaxError(
            f"{packed.parent} holds CompCars still packed. In that folder, run"
            f" `zip -F {archive}.zip --out combined.zip && unzip -P PASSWORD combined.zip`"
            f" or `7z x {archive}.zip`. The password is in the download's instruction.txt."
        )
    raise NotThere(
        f"There is no CompCars under {root}: {archive}/{marker} was not found. Set data.root to"
        f" the folder that holds {archive}/, or leave it unset for the drawn sample."
    )


def read_list(path: Path, pattern: str) -> list[str]:
    """Returns the lines of a list file, each of which must match `pattern`."""
    lines, expected = [], re.compile(pattern)
    for number, line in enumerate(read_text(path).replace("\\", "/").splitlines(), 1):
        if line := " ".join(line.split()):
            if not expected.fullmatch(line):
                raise CarjaxError(
                    f"Line {number} of {path} is not in CompCars' form: {line[:80]!r}"
                )
            lines.append(line)
    return lines


def by_split(lists: dict[str, list[str]]) -> pl.DataFrame:
    """Turns lists of paths by split into a table with the columns `path` and `split`."""
    rows = [(path, split) for split, paths in lists.items() for path in paths]
    return pl.DataFrame(rows, {"path": pl.String, "split": pl.String}, orient="row")


def name_split(lists: dict[str, list[str]], official: dict[tuple[int, int], str]) -> str:
    """Names the split by its counts of training and test photos."""
    return official.get((len(lists[TRAIN]), len(lists[TEST])), "unofficial")


def _list_files(root: Path, settings: ConfigDict) -> dict[str, Path]:
    """Returns each split's list file: the download's own, or those in `data.split_lists`."""
    files = {
        split: root / f"train_test_split/classification/{split}.txt" for split in (TRAIN, TEST)
    }
    part_two = root / "train_test_split/verification/verification_train.txt"
    if settings.split_lists:
        folder = Path(settings.split_lists).expanduser()
        for split in (TRAIN, TEST):
            found = find(folder, f"classification_{split}.txt") or find(folder, f"{split}.txt")
            if not found:
                raise CarjaxError(f"data.split_lists: {folder} has no classification_{split}.txt.")
            files[split] = found
        part_two = find(folder, "test_attr_list*") or part_two
    return files | ({VERIFICATION_TRAIN: part_two} if part_two.exists() else {})


def _read_pairs(folder: Path) -> pl.DataFrame:
    """Returns the verification pairs, with paths in place of ids."""
    rows = [
        (difficulty, *line.split()[:2], line.endswith("1"))
        for difficulty in RULES
        if (path := folder / f"verification_pairs_{difficulty}.txt").exists()
        for line in read_list(path, f"{WEB_PATH} {WEB_PATH} [01]")
    ]
    return pl.DataFrame(
        rows, PAIR_COLUMNS | {"first": pl.String, "second": pl.String}, orient="row"
    )


def _named(listed: pl.DataFrame, root: Path, folder: str) -> pl.DataFrame:
    """Returns each listed photo's path, and the make, model and year that its folders give."""
    make_id, model_id, year = (pl.col("path").str.split("/").list.get(n) for n in range(3))
    table = listed.select(
        "split",
        image=pl.lit(f"{root / folder}/") + pl.col("path"),
        make_id=make_id.cast(pl.Int64),
        class_rank=model_id.cast(pl.Int64),
        # Beside years, the folders include `unknown` and 5008, which is a model's name.
        year=year.str.extract(r"^((?:19|20)\d\d)$"),
    )
    return with_names(table, root)


def with_names(table: pl.DataFrame, root: Path) -> pl.DataFrame:
    """Adds make and model names for `make_id` and for `class_rank`, which is the model's id."""
    makes = _read_names(root, "make").rename({"id": "make_id"})
    models = _read_names(root, "model").rename({"id": "class_rank"})
    table = table.join(
        makes.with_columns(_disambiguated("make", "make_id")),
        "make_id",
        "left",
        maintain_order="left",
    ).join(models, "class_rank", "left", maintain_order="left")
    if len(unnamed := table.filter(pl.col("make").is_null() | pl.col("model").is_null())):
        raise CarjaxError(f"{root / NAMES_FILE} has no name for {unnamed['image'][0]}.")
    return table.with_columns(_disambiguated("model", "class_rank", "make_id")).drop("make_id")


def _read_names(root: Path, level: str) -> pl.DataFrame:
    cells = read_mat(root / NAMES_FILE, f"{level}_names").ravel()
    return pl.DataFrame({"id": range(1, len(cells) + 1), level: list(map(cell_text, cells))})


def _disambiguated(name: str, number: str, *parents: str) -> pl.Expr:
    """Adds the id to a name that an earlier id has too: two makes are called Lotus."""
    repeated = pl.col(number) > pl.col(number).min().over(name, *parents)
    return pl.when(repeated).then(pl.format("{} ({})", name, number)).otherwise(name).alias(name)


def _read_labels(folder: Path, paths: pl.Series) -> pl.DataFrame:
    """Returns the viewpoint and the box of each photo."""
    files = [f"{folder}/{path.rpartition('.')[0]}.txt" for path in paths]
    batches = [files[n : n + LABELS_PER_TASK] for n in range(0, len(files), LABELS_PER_TASK)]
    read = map_ahead(lambda batch: list(map(_read_label, batch)), batches, TASKS_AHEAD)
    rows = [row for batch in read for row in batch]
    labels = pl.DataFrame(rows, dict.fromkeys(("viewpoint", *BOX), pl.Int64), orient="row")
    if missing := labels["x1"].null_count():
        log.warning("Photos used whole because they have no file in %s: %d.", folder, missing)
    viewpoint = pl.col("viewpoint").replace_strict(dict(enumerate(VIEWPOINTS, 1)), default=None)
    return labels.with_columns(viewpoint, pl.col("x1", "y1") - 1)


def _read_label(path: str) -> tuple[int | None, ...]:
    """Returns the viewpoint and the box in one label file, or nulls if it is missing."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (twice as fast as Path)
            viewpoint, _boxes, x1, y1, x2, y2 = map(int, file.read().split()[:6])
    except FileNotFoundError:
        return (None,) * 5
    except ValueError as error:
        raise CarjaxError(f"{path} should hold a viewpoint, a count and a box.") from error
    return viewpoint, x1, y1, x2, y2


def _with_attributes(table: pl.DataFrame, root: Path) -> pl.DataFrame:
    """Adds each model's speed, displacement, doors, seats and type, where they are known."""
    path = root / "misc/attributes.txt"
    if not path.exists():
        log.info("There is no %s, so the photos have no attributes.", path)
        return table
    lines = read_list(path, r"(?i:model_id).*|\d+( \d+(\.\d*)?){5}")
    rows = [list(map(float, line.split())) for line in lines if line[0].isdigit()]
    values = pl.DataFrame(
        rows, dict.fromkeys(("class_rank", *ATTRIBUTES), pl.Float64), orient="row"
    )
    values = values.with_columns(pl.col(ATTRIBUTES).replace(0, None))  # Zero means unknown.
    values = values.cast(dict.fromkeys(("class_rank", "doors", "seats", "type"), pl.Int64))
    values = values.unique("class_rank", keep="last").with_columns(
        pl.col("doors").cast(pl.String),
        pl.col("type").replace_strict(dict(enumerate(CAR_TYPES, 1)), default=None),
        seats=pl.when(pl.col("seats") > 5).then(pl.lit(">5")).otherwise(pl.col("seats").cast(str)),
    )
    return table.join(values, "class_rank", "left", maintain_order="left")
