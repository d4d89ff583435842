"""`carjax.Report(run)`: a run's tables, plots and photos, one at a time or as report.html."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import polars as pl

from carjax.errors import CarjaxError
from carjax.models.saved import SavedModel
from carjax.report import plots
from carjax.report.grid import ImageGrid
from carjax.report.grids import ImageGrids
from carjax.report.headlines import headline_table, headlines
from carjax.report.page import write_page
from carjax.report.pictures import Pictures
from carjax.report.plot import Plot
from carjax.report.predictions import SavedPredictions
from carjax.report.saliency import Saliency
from carjax.report.summary import REPORT, read_summary
from carjax.report.tables import Table, in_order, result_tables
from carjax.storage import write_bytes

PathLike = str | os.PathLike[str]
GROUPS = ("level", "viewpoint", "make")
MAX_ATTRIBUTES = 12
# A saliency map takes 26 passes of the backbone, so a large backbone gets fewer maps.
MAX_MAPS, MAPPED_PARAMETERS = 4, 400_000_000


@dataclass(frozen=True)
class Section:
    title: str
    tables: list[Table]
    plots: list[tuple[str, bytes]]
    grids: list[ImageGrid]


class Report:
    """A run's tables, plots and image grids. A plot is None if the run has nothing to show.

    Args:
      run: a finished run, or its folder.
      root: where the photos are now, if they have moved.
      model: the model that was tested, if the folder does not hold it or it is already loaded.
    """

    def __init__(
        self,
        run: PathLike,
        root: PathLike | None = None,
        *,
        model: SavedModel | None = None,
    ) -> None:
        self.workdir, self._model = Path(run).expanduser(), model
        self.summary = read_summary(self.workdir)
        self.tested = SavedPredictions.load(self.workdir)
        root = None if root is None else Path(root).expanduser()
        if root and not root.is_dir():
            raise CarjaxError(f"{root} is not a folder.")
        self._pictures = Pictures(self.workdir, self.tested, root)
        self._grids = ImageGrids(self.tested, self._pictures)

    def headlines(self) -> Table:
        return headline_table(headlines(self.summary, self.tested))

    def losses(self) -> Plot | None:
        return plots.losses(self.summary["losses"])

    def validation(self) -> Plot | None:
        return plots.validation(self.summary["history"])

    def accuracy_by(self, group: str) -> Plot | None:
        if group not in GROUPS:
            raise CarjaxError(f"Accuracy is by one of {', '.join(GROUPS)}; not {group!r}.")
        return plots.accuracy_by(self.tested, group)

    def reliability(self) -> Plot | None:
        return plots.reliability(self.tested)

    def trust(self) -> Plot | None:
        return plots.trust(self.tested)

    def attribute(self, name: str) -> Plot | None:
        return plots.attribute(self.tested, name)

    def roc(self, difficulty: str = "medium") -> Plot | None:
        return plots.roc(self.tested, difficulty)

    def feature_map(self) -> Plot | None:
        return plots.feature_map(self.tested)

    def confusions(self, count: int = 8) -> ImageGrid:
        return self._grids.confusions(count)

    def mistakes(self, count: int = 12) -> ImageGrid:
        return self._grids.mistakes(count)

    def top5(self, count: int = 12) -> ImageGrid:
        return self._grids.top5(count)

    def attributes(self, count: int = 6) -> ImageGrid:
        return self._grids.attributes(count)

    def pairs(self) -> ImageGrid:
        return self._grids.pairs()

    def neurons(self, numbers: Sequence[int] | None = None) -> ImageGrid:
        return self._grids.neurons(numbers)

    def attention(self, count: int | None = None) -> ImageGrid:
        if count is None:
            count = min(max(MAPPED_PARAMETERS // self.summary["parameters"], 1), MAX_MAPS)
        explains = (
            self._model or (self.workdir / "model").is_dir()
        ) and self.tested.parts.is_empty()
        return self._grids.attention(
            count, (lambda *photo: self._saliency(*photo)) if explains else None
        )

    def parts(self, count: int = 9) -> ImageGrid:
        return self._grids.parts(count)

    def write(self) -> Path:
        """Writes report.html, and each of its plots and grids under `figures/`."""
        attributes = self.tested.answers.filter(pl.col("attribute"))["name"]
        attributes = attributes.unique(maintain_order=True).head(MAX_ATTRIBUTES)
        difficulties = in_order(self.tested.roc["difficulty"].unique())
        contents: dict[str, dict[str, Plot | ImageGrid | None]] = {
            "Training": {"losses": self.losses(), "validation": self.validation()},
            "Classification": {
                **{f"accuracy_by_{group}": self.accuracy_by(group) for group in GROUPS},
                "reliability": self.reliability(),
                "trust": self.trust(),
                "confusions": self.confusions(),
                "mistakes": self.mistakes(),
                "top5": self.top5(),
            },
            "Attributes": {
                **{f"attribute_{name}": self.attribute(name) for name in attributes},
                "attributes": self.attributes(),
            },
            "Verification": {f"roc_{d}": self.roc(d) for d in difficulties}
            | {"pairs": self.pairs()},
            "Retrieval": {},
            "Other metrics": {},
            "Features": {
                "feature_map": self.feature_map(),
                "neurons": self.neurons(),
                "attention": self.attention(),
            },
            "Parts": {"parts": self.parts()},
        }
        sections = [self._section(title, figures) for title, figures in contents.items()]
        self._pictures.save()
        write_page(
            self.workdir / REPORT,
            "run.html",
            run=self.summary,
            backbone=_without_folders(self.summary["backbone"]),
            headlines=headlines(self.summary, self.tested),
            sections=[s for s in sections if s.tables or s.plots or s.grids],
        )
        return self.workdir / REPORT

    def _section(self, title: str, figures: Mapping[str, Plot | ImageGrid | None]) -> Section:
        tables = [
            t for t in result_tables(self.summary["metrics"], True) if t.title.startswith(title)
        ]
        section = Section(title, tables, [], [])
        for name, figure in figures.items():
            if isinstance(figure, Plot):
                self._save(name, "pdf", figure.rendered("pdf"))
                section.plots.append(
                    (figure.title, self._save(name, "svg", figure.rendered("svg")))
                )
            elif figure:
                self._save(name, "jpg", figure.jpeg())
                section.grids.append(figure)
        return section

    def _save(self, name: str, suffix: str, content: bytes) -> bytes:
        plain = re.sub(r"\W+", "_", name)[:60]
        write_bytes(self.workdir / "figures" / f"{plain}.{suffix}", content)
        return content

    @cached_property
    def _saliency(self) -> Saliency:
        return Saliency(self._model or SavedModel.load(self.workdir))


def _without_folders(backbone: str) -> str:
    """Drops the folders from a backbone's path, since the page may be shared."""
    kind, at, source = (
        ("", "", backbone) if Path(backbone).is_absolute() else backbone.partition("@")
    )
    return kind + at + (Path(source).name if Path(source).is_absolute() else source)
