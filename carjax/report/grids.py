"""Chooses the photos that the report shows, and captions them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import polars as pl
from matplotlib import colormaps
from PIL import Image

from carjax.data.photo import Photo
from carjax.data.table import BOX
from carjax.errors import CarjaxError
from carjax.parts.drawing import draw_parts
from carjax.report.grid import ImageGrid, Tile
from carjax.report.pictures import SIDE, Pictures
from carjax.report.predictions import SavedPredictions
from carjax.report.tables import in_order

WRONG = pl.col("score") == 0
NEURONS, PHOTOS_PER_NEURON = 4, 5
# A function from a photo and its box to a small saliency map.
Explainer = Callable[[Photo, Any], np.ndarray]


@dataclass(frozen=True)
class ImageGrids:
    tested: SavedPredictions
    pictures: Pictures

    def confusions(self, count: int) -> ImageGrid:
        answers = self._answers().drop_nulls(["truth", "predicted"])
        typical = answers.sort("score", "probability").group_by("truth").last()
        mistakes = answers.filter(WRONG).sort("probability", descending=True, maintain_order=True)
        pairs = mistakes.group_by("truth", "predicted", maintain_order=True).agg(
            pl.first("row"), pl.len()
        )
        commonest = pairs.sort("len", descending=True, maintain_order=True).head(count)
        totals = dict(answers["truth"].value_counts().iter_rows())
        tiles = [
            Tile(
                [self.pictures.of(r) for r in (row, *typical.filter(truth=predicted)["row"])],
                truth,
                [f"taken for {predicted}", f"in {times} of its {totals[truth]} photos"],
            )
            for truth, predicted, row, times in commonest.iter_rows()
        ]
        note = "On the left a photo that was mistaken, and on the right one of the other class."
        return ImageGrid("The most confused pairs", note, tiles)

    def mistakes(self, count: int) -> ImageGrid:
        worst = (
            self._answers()
            .filter(WRONG)
            .sort("probability", "row", descending=True, nulls_last=True)
        )
        tiles = [
            Tile(
                [self.pictures.of(answer["row"])],
                answer["truth"],
                [self._file_name(answer["row"])],
                _ranking(answer)[:1],
            )
            for answer in worst.head(count).iter_rows(named=True)
        ]
        note = "The wrong answers of the highest probability. Some may be errors in the labels."
        return ImageGrid("The worst mistakes", note, tiles)

    def top5(self, count: int) -> ImageGrid:
        tiles = [
            Tile([self.pictures.of(a["row"])], self._heading(a), [], _ranking(a), _is_right(a))
            for a in _some(self._answers(), count)
        ]
        return ImageGrid(
            "Top-5 predictions", "Test photos drawn at random, under their labels.", tiles
        )

    def attributes(self, count: int) -> ImageGrid:
        answers = self.tested.answers.filter("attribute").drop_nulls("score")
        tiles = []
        for photo in _some(answers.select("row").unique().sort("row"), count):
            lines = [
                f"{a['name'].replace('_', ' ')}: {_shown(a['label'], a['value'])}"
                f" ({_shown(a['truth'], a['true_value'])})"
                for a in answers.filter(row=photo["row"]).iter_rows(named=True)
            ]
            tiles.append(Tile([self.pictures.of(photo["row"])], self._car(photo["row"]), lines))
        return ImageGrid("Attributes of some photos", "The truth is in brackets.", tiles)

    def pairs(self) -> ImageGrid:
        tiles = []
        for difficulty in in_order(self.tested.pairs["difficulty"].unique()):
            for same in (True, False):
                pairs = self.tested.pairs.filter(difficulty=difficulty, same=same)
                ranked = pairs.sort("llr", descending=not same, maintain_order=True)
                for kind, place in (("typical", len(ranked) // 2), ("worst", 0)):
                    _, first, second, _, accepted, llr = ranked.row(place)
                    names = " and ".join(dict.fromkeys(map(self._car, (first, second))))
                    verdict = f"called {'the same' if accepted else 'different'}, at {llr:.1f}"
                    title = f"{difficulty}: the {kind} pair of {'one model' if same else 'two'}"
                    photos = [self.pictures.of(first), self.pictures.of(second)]
                    tiles.append(Tile(photos, title, [names, verdict], right=accepted == same))
        return ImageGrid("Example pairs", "With Joint Bayesian's log-likelihood ratios.", tiles)

    def neurons(self, numbers: Sequence[int] | None) -> ImageGrid:
        features, note = self.tested.embeddings, "Each row is one of the pooled features."
        if not len(features):
            numbers = []
        elif numbers is None:
            numbers = np.argsort(-features.var(0), kind="stable")[:NEURONS].tolist()
            note += " These vary the most over the test photos."
        tiles = []
        for number in numbers:
            if number not in range(features.shape[1]):
                raise CarjaxError(f"Neurons are from 0 to {features.shape[1] - 1}, not {number}.")
            rows = np.argsort(-features[:, number], kind="stable")[:PHOTOS_PER_NEURON].tolist()
            names = "; ".join(dict.fromkeys(map(self._car, rows)))
            tiles.append(Tile(list(map(self.pictures.of, rows)), f"neuron {number}", [names]))
        return ImageGrid("The photos that most excite a neuron", note, tiles)

    def attention(self, count: int, explain: Explainer | None) -> ImageGrid:
        def overlaid(row: int) -> Image.Image:
            assert explain is not None
            return _with_heat(self.pictures.crop(row), explain(*self.pictures.source(row)))

        tiles = []
        for answer in _some(self._answers(), count):
            row, name = answer["row"], f"attention {answer['row']}"
            if explain or name in self.pictures.kept:
                photos = [self.pictures.of(row), self.pictures.made(name, partial(overlaid, row))]
                tiles.append(Tile(photos, answer["predicted"] or "", right=_is_right(answer)))
        note = "Covering a bright region lowers the score of the answer the most."
        return ImageGrid("Where the model looked", note, tiles)

    def parts(self, count: int) -> ImageGrid:
        def drawn(row: int, found: pl.DataFrame) -> Image.Image:
            photo = self.pictures.crop(row, 2 * SIDE)
            boxes = found.select(BOX).to_numpy() * (photo.size * 2)
            named = zip(found["name"], boxes.tolist(), strict=True)
            draw_parts(photo, [{"name": name, "box": box} for name, box in named])
            return photo

        parts, tiles = self.tested.parts, []
        for photo in _some(parts.select("row").unique().sort("row"), count):
            own = parts.filter(row=photo["row"])
            found = own.filter(pl.col("main") | (pl.int_range(pl.len()) == 0)).drop_nulls("x1")
            main, lines = own.filter("main"), []
            if visible := main["true_x1"].count():
                invented = len(main.filter(pl.col("true_x1").is_null()).drop_nulls("x1"))
                lines = [f"{main['correct'].sum()} of {visible} found; {invented} false"]
            picture = self.pictures.made(
                f"parts {photo['row']}", partial(drawn, photo["row"], found)
            )
            tiles.append(Tile([picture], self._file_name(photo["row"]), lines))
        note = "The object and its main parts, in test photos drawn at random."
        return ImageGrid("Detected parts", note, tiles, wide=True)

    def _answers(self) -> pl.DataFrame:
        return self.tested.answers_to(self.tested.finest)

    def _heading(self, answer: dict[str, Any]) -> str:
        return answer["truth"] or self._file_name(answer["row"])

    def _car(self, row: int) -> str:
        return self.tested.photos["car"][row] or self._file_name(row)

    def _file_name(self, row: int) -> str:
        """Returns the file's name without its folders, since the page may be shared."""
        return PurePath(self.tested.photos["image"][row]).name


def _some(table: pl.DataFrame, count: int) -> list[dict[str, Any]]:
    return table[np.random.default_rng(0).permutation(len(table))[:count]].to_dicts()


def _ranking(answer: dict[str, Any]) -> list[tuple[str, float]]:
    others = [(other["label"], other["probability"]) for other in answer["runners_up"] or []]
    return [(answer["predicted"] or "no answer", answer["probability"] or 0), *others]


def _is_right(answer: dict[str, Any]) -> bool | None:
    return None if answer["score"] is None else bool(answer["score"])


def _shown(label: str | None, value: float | None) -> str:
    return str(label) if value is None else f"{float(f'{value:.3g}'):g}"


def _with_heat(photo: Image.Image, heat: np.ndarray) -> Image.Image:
    smooth = np.asarray(Image.fromarray(heat).resize(photo.size, Image.Resampling.BICUBIC))
    colors = colormaps["inferno"](smooth / max(smooth.max(), 1e-12), bytes=True)[..., :3]
    return Image.blend(photo.convert("L").convert("RGB"), Image.fromarray(colors), 0.6)
