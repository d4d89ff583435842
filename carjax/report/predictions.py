"""A run's `evidence/` folder: its per-example predictions, from which the report is drawn."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from carjax.data.table import BOX, TEST, Dataset
from carjax.data.taxonomy import full_name
from carjax.errors import CarjaxError
from carjax.storage import atomic_write, read_json, write_json

FOLDER = "evidence"
TRUE_BOX = tuple(f"true_{edge}" for edge in BOX)
SCHEMAS: dict[str, dict[str, Any]] = {
    # A row for each photo and answer. `score` is 1 or 0 for a class, or a measure's error.
    "answers": {
        "row": pl.Int64,
        **dict.fromkeys(("name", "truth", "predicted", "label"), pl.String),
        **dict.fromkeys(("probability", "true_value", "value", "score"), pl.Float64),
        "attribute": pl.Boolean,
        "runners_up": pl.List(pl.Struct({"label": pl.String, "probability": pl.Float64})),
    },
    "pairs": {
        "difficulty": pl.String,
        **dict.fromkeys(("first", "second"), pl.Int64),
        **dict.fromkeys(("same", "accepted"), pl.Boolean),
        "llr": pl.Float64,
    },
    "roc": {
        **dict.fromkeys(("difficulty", "method"), pl.String),
        **dict.fromkeys(("false_accepts", "true_accepts"), pl.Float64),
    },
    # Boxes are in normalized coordinates, and null for a part that is absent.
    "parts": {
        "row": pl.Int64,
        "name": pl.String,
        **dict.fromkeys(("main", "correct"), pl.Boolean),
        **dict.fromkeys((*BOX, "score", *TRUE_BOX), pl.Float64),
    },
}


@dataclass(frozen=True)
class SavedPredictions:
    """A run's per-example results, as tables that refer to `photos` by `row`.

    `embeddings` has a row for each of the first `len(embeddings)` photos.
    """

    about: dict[str, Any]
    photos: pl.DataFrame
    answers: pl.DataFrame
    pairs: pl.DataFrame
    roc: pl.DataFrame
    parts: pl.DataFrame
    embeddings: np.ndarray = field(repr=False)

    @classmethod
    def gather(
        cls,
        dataset: Dataset,
        tables: Iterable[tuple[str, pl.DataFrame]],
        embeddings: np.ndarray | None,
        about: dict[str, Any],
    ) -> Self:
        """Joins the evaluators' named tables, which refer to photos by their `id`.

        `photos` gets the test photos in their order, and then any others that the tables name.
        """
        stacked = {name: [pl.DataFrame(schema=schema)] for name, schema in SCHEMAS.items()}
        for name, table in tables:
            stacked[name].append(table.rename({"id": "row"}, strict=False))
        joined = {
            name: pl.concat(frames, how="diagonal_relaxed")
            .cast(pl.Schema(SCHEMAS[name]))
            .fill_nan(None)
            for name, frames in stacked.items()
        }
        named = pl.concat(
            [joined["answers"]["row"], joined["pairs"]["first"], joined["pairs"]["second"]]
        )
        others = dataset.table.filter(pl.col("id").is_in(named.implode()), pl.col("split") != TEST)
        photos = pl.concat([dataset.rows(TEST), others]).select(
            "id",
            pl.col("image").str.strip_prefix(f"{dataset.root}/"),
            pl.col(BOX).cast(pl.Float64),
            *("split", "make", "viewpoint"),
            row=pl.int_range(pl.len()),
            car=full_name("model"),
        )
        rows = pl.col(r"^(row|first|second)$").replace_strict(photos["id"], photos["row"])
        joined = {name: table.with_columns(rows) for name, table in joined.items()}
        embeddings = np.empty((0, 0)) if embeddings is None else embeddings
        return cls(about, photos, embeddings=embeddings, **joined)

    def save(self, run: Path) -> None:
        with atomic_write(run / FOLDER) as draft:
            write_json(draft / "about.json", self.about)
            np.save(draft / "embeddings.npy", self.embeddings.astype(np.float16))
            for name in ("photos", *SCHEMAS):
                getattr(self, name).write_parquet(draft / f"{name}.parquet")

    @classmethod
    def load(cls, run: Path) -> Self:
        folder = run / FOLDER
        if not folder.is_dir():
            raise CarjaxError(
                f"{run} has no {FOLDER}/ to report from. A sweep's points keep none: train that"
                " point as a run of its own."
            )
        try:
            tables = {
                n: pl.read_parquet(folder / f"{n}.parquet", glob=False)
                for n in ("photos", *SCHEMAS)
            }
            embeddings = np.load(folder / "embeddings.npy").astype(np.float32)
        except (pl.exceptions.PolarsError, ValueError, EOFError) as error:
            raise CarjaxError(f"{folder} is damaged: {error}") from error
        return cls(read_json(folder / "about.json"), embeddings=embeddings, **tables)

    @property
    def finest(self) -> str | None:
        """The name of the finest classifier level, such as `year`. Labelled ones come first."""
        answers = self.answers.remove("attribute")
        scored = answers.drop_nulls("score")
        names = (scored if len(scored) else answers)["name"].unique(maintain_order=True).to_list()
        preferred = (name for name in ("year", "model", "make", "color") if name in names)
        return next(preferred, next(iter(names), None))

    def answers_to(self, name: str | None) -> pl.DataFrame:
        """Returns the answers of one name, with each photo's make, model and viewpoint."""
        about = self.photos.select("row", "make", "car", "viewpoint")
        chosen = self.answers.filter(pl.col("name").eq_missing(name))
        return chosen.join(about, "row", maintain_order="left")
