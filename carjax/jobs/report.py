"""`carjax.Report(run)`: a run's tables, plots and photos, one at a time or as report.html."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from carjax.errors import CarjaxError
from carjax.inference.saliency import Saliency
from carjax.inference.saved import SavedModel
from carjax.jobs.run_folder import METRICS, REPORT, Run
from carjax.report import plots
from carjax.report.evidence import Evidence
from carjax.report.headlines import headline_table, headlines
from carjax.report.page import write_page
from carjax.report.pictures import Pictures
from carjax.report.plot import Plot
from carjax.report.sheet import Sheet
from carjax.report.sheets import Sheets
from carjax.report.tables import Table, in_order, result_tables
from carjax.storage import atomic_write, read_json

PathLike = str | os.PathLike[str]
GROUPS = ("level", "viewpoint", "make")
MOST_ATTRIBUTES = 12
# A map takes 26 passes of the backbone, so a large backbone gets fewer maps.
MOST_MAPS, MAPPED_PARAMETERS = 4, 400_000_000


@dataclass(frozen=True)
class Section:
    title: str
    tables: list[Table]
    plots: list[tuple[str, bytes]]
    sheets: list[Sheet]


class Report:
    """Plots are Matplotlib figures, or None where the run has nothing to show.

    Args:
      run: a finished run, or its folder.
      root: where the photos are now, if they have moved.
      summary, model: what the folder will hold, from a run that is still writing it.
    """

    def __init__(
        self,
        run: PathLike,
        root: PathLike | None = None,
        *,
        summary: dict[str, Any] | None = None,
        model: SavedModel | None = None,
    ) -> None:
        self.workdir, self._model = Path(run).expanduser(), model
        self.summary = summary or read_json(Run.read(self.workdir).workdir / METRICS)
        self.evidence = Evidence.load(self.workdir)
        root = None if root is None else Path(root).expanduser()
        if root and not root.is_dir():
            raise CarjaxError(f"{root} is not a folder.")
        self._pictures = Pictures(self.workdir, self.evidence, root)
        self._sheets = Sheets(self.evidence, self._pictures)

    def headlines(self) -> Table:
        return headline_table(headlines(self.summary, self.evidence))

    def losses(self) -> Plot | None:
        return plots.losses(self.summary["losses"])

    def validation(self) -> Plot | None:
        return plots.validation(self.summary["history"])

    def accuracy_by(self, group: str) -> Plot | None:
        if group not in GROUPS:
            raise CarjaxError(f"Accuracy is by one of {', '.join(GROUPS)}; not {group!r}.")
        return plots.accuracy_by(self.evidence, group)

    def reliability(self) -> Plot | None:
        return plots.reliability(self.evidence)

    def attribute(self, name: str) -> Plot | None:
        return plots.attribute(self.evidence, name)

    def roc(self, difficulty: str = "medium") -> Plot | None:
        return plots.roc(self.evidence, difficulty)

    def feature_map(self) -> Plot | None:
        return plots.feature_map(self.evidence)

    def confusions(self, count: int = 8) -> Sheet:
        return self._sheets.confusions(count)

    def mistakes(self, count: int = 12) -> Sheet:
        return self._sheets.mistakes(count)

    def top5(self, count: int = 12) -> Sheet:
        return self._sheets.top5(count)

    def attributes(self, count: int = 6) -> Sheet:
        return self._sheets.attributes(count)

    def pairs(self) -> Sheet:
        return self._sheets.pairs()

    def neurons(self, numbers: Sequence[int] | None = None) -> Sheet:
        return self._sheets.neurons(numbers)

    def attention(self, count: int | None = None) -> Sheet:
        if count is None:
            count = min(max(MAPPED_PARAMETERS // self.summary["parameters"], 1), MOST_MAPS)
        explains = (
            self._model or (self.workdir / "model").is_dir()
        ) and self.evidence.parts.is_empty()
        return self._sheets.attention(count, (lambda *p: self._saliency(*p)) if explains else None)

    def parts(self, count: int = 9) -> Sheet:
        return self._sheets.parts(count)

    def write(self) -> Path:
        """Writes report.html, and each of its plots and sheets under `figures/`."""
        attributes = self.evidence.answers.filter(pl.col("attribute"))["name"]
        attributes = attributes.unique(maintain_order=True).head(MOST_ATTRIBUTES)
        difficulties = in_order(self.evidence.roc["difficulty"].unique())
        contents: dict[str, dict[str, Plot | Sheet | None]] = {
            "Training": {"losses": self.losses(), "validation": self.validation()},
            "Classification": {
                **{f"accuracy_by_{group}": self.accuracy_by(group) for group in GROUPS},
                "reliability": self.reliability(),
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
            headlines=headlines(self.summary, self.evidence),
            sections=[s for s in sections if s.tables or s.plots or s.sheets],
        )
        return self.workdir / REPORT

    def _section(self, title: str, figures: Mapping[str, Plot | Sheet | None]) -> Section:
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
                section.sheets.append(figure)
        return section

    def _save(self, name: str, suffix: str, content: bytes) -> bytes:
        plain = re.sub(r"\W+", "_", name)[:60]
        with atomic_write(self.workdir / "figures" / f"{plain}.{suffix}") as draft:
            draft.write_bytes(content)
        return content

    @cached_property
    def _saliency(self) -> Saliency:
        return Saliency(self._model or SavedModel.load(self.workdir))


def _without_folders(backbone: str) -> str:
    """The page is sent to other people, who have no use for this machine's paths."""
    kind, at, source = backbone.rpartition("@")
    return kind + at + (Path(source).name if Path(source).is_absolute() else source)
