"""The table of examples that every source returns. Any label in it may be missing."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import polars as pl

from carjax.storage import fingerprint

LEVELS = ("make", "model", "year")
# Pixels of the upright photo, counted from 0, with x2 and y2 just past the car.
BOX = ("x1", "y1", "x2", "y2")
SHORTER_SIDE = pl.min_horizontal(pl.col("x2") - pl.col("x1"), pl.col("y2") - pl.col("y1"))
EMPTY_BOX = SHORTER_SIDE < 2
VIEWPOINTS = ("front", "rear", "side", "front-side", "rear-side")

TRAIN, VAL, TEST = "train", "val", "test"
# Models that the network is not trained on: CompCars' Parts II and III.
VERIFICATION_TRAIN, VERIFICATION_TEST = "verification_train", "verification_test"
SPLITS = (TRAIN, VAL, TEST, VERIFICATION_TRAIN, VERIFICATION_TEST)
SPLIT_WORDS: dict[str, str] = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
}

# Any further column is an attribute.
COLUMNS: dict[str, Any] = {
    "id": pl.Int64,  # The row's number in its source. Pairs refer to it.
    "image": pl.String,
    **dict.fromkeys(BOX, pl.Float64),
    **dict.fromkeys(LEVELS, pl.String),
    "class_rank": pl.Int64,  # The source's own order of classes, where it has one.
    "viewpoint": pl.String,
    "part": pl.String,
    "color": pl.String,
    "split": pl.String,
    "digest": pl.String,  # A hash of the photo's bytes, once they have been read.
    "group": pl.String,  # Shared by rows that must stay on one side of a split that carjax makes.
}
# Rows that share a value in one of these columns show one vehicle. They get no head.
IDENTITY_COLUMNS = ("vin", "plate", "vehicle_id", "listing")
# Entries of the config's `heads` that stand for no single column.
HEAD_ENTRIES = ("tree", "other")
PAIR_COLUMNS: dict[str, Any] = {
    "difficulty": pl.String,
    "first": pl.Int64,
    "second": pl.Int64,
    "same": pl.Boolean,
}
# A row for each part that shows in a photo, with the photo's size if the source states it.
PART_COLUMNS: dict[str, Any] = {
    "id": pl.Int64,
    "name": pl.String,
    **dict.fromkeys((*BOX, "width", "height"), pl.Float64),
}


def attribute_name(name: str) -> str:
    """Returns a name for an attribute that is none of carjax's own: `group` is `user_group`."""
    taken = name in (*COLUMNS, *IDENTITY_COLUMNS, *HEAD_ENTRIES) or name.startswith("_")
    return f"user_{name.lstrip('_')}" if taken else name


def examples(frame: pl.DataFrame) -> pl.DataFrame:
    """Turns a source's rows into the table of examples: numbered, and with all of `COLUMNS`.

    Further columns are kept as attributes. So is a source's `group`, since carjax fills its own.
    """
    filled_by_sources = {*COLUMNS, *IDENTITY_COLUMNS} - {"group"}
    renamed = {n: attribute_name(n) for n in frame.columns if n not in filled_by_sources}
    frame = frame.rename(renamed).with_columns(id=pl.int_range(pl.len()))
    return frame.select(
        *(
            (pl.col(name) if name in frame.columns else pl.lit(None)).cast(kind).alias(name)
            for name, kind in COLUMNS.items()
        ),
        *(name for name in frame.columns if name not in COLUMNS),
    )


def attribute_columns(table: pl.DataFrame) -> list[str]:
    """Returns the names of the columns that are attributes, and so may get a head."""
    return [name for name in table.columns if name not in (*COLUMNS, *IDENTITY_COLUMNS)]


def in_split(*splits: str) -> pl.Expr:
    """Returns an expression that is true for the rows in any of `splits`."""
    return pl.col("split").is_in(splits).fill_null(False)


@dataclass(frozen=True)
class Dataset:
    """A table of examples, with its verification pairs, its part boxes and its origin."""

    name: str
    root: Path
    table: pl.DataFrame
    pairs: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=PAIR_COLUMNS))
    split_name: str = "unofficial"
    synthetic: bool = False
    # Photos that were left out because they cannot be read, with the reason for each.
    unreadable: Mapping[str, str] = field(default_factory=dict)
    # Photos whose box is empty or off the photo, and which are therefore used whole.
    empty_boxes: tuple[str, ...] = ()
    # The ids of the test photos as the source lists them, before any was left out.
    listed_test_ids: tuple[int, ...] = ()
    parts: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=PART_COLUMNS))
    # Each image's upright width and height, once the photos have been read.
    sizes: pl.DataFrame = field(default_factory=pl.DataFrame)
    # How each of the user's columns or folder levels was read, such as {"Car Make": "make"}.
    reading: Mapping[str, str] = field(default_factory=dict)
    # The convention in which the user's boxes were read, such as xywh. Empty for a fixed layout.
    box_format: str = ""
    # The data as its annotations list it, if this is what is left once the photos have been read.
    listed: "Dataset | None" = None

    def rows(self, *splits: str) -> pl.DataFrame:
        """Returns the rows in any of `splits`."""
        return self.table.filter(in_split(*splits))

    def with_table(self, table: pl.DataFrame) -> Self:
        """Returns a copy with another table, less the pairs and parts whose photos are gone."""
        ids = table["id"].implode()
        pairs = self.pairs.filter(pl.col("first").is_in(ids) & pl.col("second").is_in(ids))
        parts = self.parts.filter(pl.col("id").is_in(ids))
        return replace(self, table=table, pairs=pairs, parts=parts)

    def split_sizes(self) -> dict[str, int]:
        """Returns the number of rows in each split that has any."""
        counts = dict(self.table["split"].value_counts().iter_rows())
        return {split: counts[split] for split in SPLITS if split in counts}

    def content_hash(self) -> str:
        """Hashes the photos' digests, labels, splits, pairs and parts, but not their paths."""
        tables = self.table.drop("image", "group"), self.pairs, self.parts
        return fingerprint(*(table.write_csv() for table in tables))

    def summary(self) -> dict[str, Any]:
        """Returns what `metrics.json` records about the data."""
        return {
            "name": self.name,
            "synthetic": self.synthetic,
            "split": self.split_name,
            "sizes": self.split_sizes(),
            "hash": self.content_hash(),
            "reading": dict(self.reading),
            "empty_boxes": len(self.empty_boxes),
            "unreadable": len(self.unreadable),
            "unreadable_photos": dict(self.unreadable),
        }
