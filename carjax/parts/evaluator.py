"""Runs a part model over a data set: to fit its priors, to score it, and to get features."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl

from carjax.config.defaults import CONSTRAINTS
from carjax.data.crops import Crops, Inputs
from carjax.data.part_boxes import box_array
from carjax.data.table import BOX, TEST, TRAIN, VAL
from carjax.devices import on_any_host
from carjax.evaluators.evaluator import Evaluation
from carjax.experiment import Experiment
from carjax.feature_store import FeatureStore, cache_key, keys_of
from carjax.models.backbone import DECODING, Weights
from carjax.models.boxes import iou
from carjax.models.forward import Batched
from carjax.parts import metrics, selective_search
from carjax.parts.joint import Configuration
from carjax.parts.model import Candidates, PartModel, PartWeights
from carjax.parts.priors import Priors
from carjax.parts.regions import as_grid
from carjax.progress import progress_bar
from carjax.threads import map_ahead

MAX_PRIOR_PHOTOS = 10_000


@dataclass(eq=False)
class PartsEvaluator:
    """Validates and tests a part model.

    Its methods take `inputs`, which has pixels or cached features for the table's rows, and the
    backbone `stages` that have yet to run on them.
    """

    experiment: Experiment
    model: PartModel

    @cached_property
    def whole_photos(self) -> pl.DataFrame:
        """The table without its boxes, since the detectors are given none."""
        return self.experiment.dataset.table.with_columns(**dict.fromkeys(BOX, np.nan))

    @cached_property
    def pixels(self) -> Crops:
        return Crops(self.whole_photos, self.model.backbone.cropper(0))

    @cached_property
    def truth(self) -> np.ndarray:
        return box_array(self.experiment.dataset, tuple(self.model.names))

    @cached_property
    def proposals(self) -> np.ndarray | None:
        """Selective search's boxes for every row, or None where proposals are learned."""
        if self.model.proposals == "learned":
            return None

        def search(row: int) -> np.ndarray:
            return selective_search.selective_search(self.pixels.load(np.array([row]))[0])[None]

        def compute(missing: np.ndarray) -> Iterator[np.ndarray]:
            with progress_bar("Selective search", len(missing), "photo") as bar:
                for boxes in map_ahead(search, missing):
                    yield boxes
                    bar.update()

        name = cache_key(selective_search, astuple(self.model.backbone.cropper(0)), DECODING)
        keys = keys_of(self.whole_photos["digest"])
        return FeatureStore(name).gather(keys, (selective_search.COUNT, 4), compute)

    def validate(
        self, stages: Weights, detectors: Any, inputs: Inputs
    ) -> tuple[Evaluation, PartWeights]:
        """Fits the priors on training photos, and the thresholds on validation photos."""
        train, val = self.rows(TRAIN), self.rows(VAL)
        train = train[:: len(train) // MAX_PRIOR_PHOTOS + 1]
        poses = self._detect(stages, detectors, inputs, train).pose
        priors = jax.device_get(_fit_priors(self.truth[train], poses))
        if not len(val):
            unchosen = np.full(len(CONSTRAINTS), metrics.UNVALIDATED_THRESHOLD, np.float32)
            return Evaluation(), PartWeights(detectors, priors, unchosen)
        counts = self._count(priors, self._detect(stages, detectors, inputs, val), val)
        thresholds = metrics.best_thresholds(self.model, counts)
        evaluation = Evaluation(metrics.part_metrics(self.model, counts, thresholds)).on(VAL)
        return evaluation, PartWeights(detectors, priors, thresholds)

    def test(
        self, all_stages: Weights, weights: PartWeights, inputs: Inputs, stages: Weights
    ) -> tuple[Evaluation, np.ndarray]:
        """Scores the detectors if the data has part boxes, and returns the classifier's features.

        With no heads to train, only the test photos' features are computed.
        """
        tested, measured = self.rows(TEST), {}
        if len(self.experiment.dataset.parts) and len(tested):
            found = self._detect(stages, weights.detectors, inputs, tested)
            counts = self._count(weights.priors, found, tested)
            measured = metrics.part_metrics(self.model, counts, weights.thresholds)
        rows = np.arange(len(self.truth)) if self.experiment.network.heads else tested
        if not len(rows):
            return Evaluation(measured), np.empty((0, 0))
        configurations, features = self._describe(all_stages, weights, inputs, stages, rows)
        of_tested = jax.tree.map(lambda array: array[np.searchsorted(rows, tested)], configurations)
        return Evaluation(measured, (partial(self._table, tested, of_tested),)), features

    def rows(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.experiment.masks[split].classes)

    def _describe(
        self,
        all_stages: Weights,
        weights: PartWeights,
        inputs: Inputs,
        stages: Weights,
        rows: np.ndarray,
    ) -> tuple[Configuration, np.ndarray]:
        """Returns the boxes and the unweighted features of `rows`, from the cache if it can."""
        config, backbone = self.experiment.config, self.model.backbone
        given = self.truth[:, 0] if config.parts.given_box else np.nan * self.truth[:, 0]

        def load(inputs: Inputs, rows: np.ndarray) -> tuple:
            return inputs.load(rows), self._proposals_of(rows), given[rows]

        def describe(params: tuple, batch: tuple) -> jax.Array:
            (boxes, scores), features = self.model.describe(*params, *batch)
            return jnp.hstack([boxes.reshape(len(boxes), -1), scores, features])

        def compute(missing: np.ndarray) -> Iterator[np.ndarray]:
            forward = Batched.from_config(describe, config)
            return forward.bind((backbone.for_inference(stages), weights)).stream(
                lambda n: load(inputs, rows[missing[n]]), len(missing), "Describing parts"
            )

        # The key starts from pixels, so that it does not matter which stages this run has cached.
        program = jax.jit(describe).lower((all_stages, weights), load(self.pixels, rows[:1]))
        cropping = astuple(backbone.cropper(0)), DECODING, selective_search
        store = FeatureStore(cache_key(program, all_stages, weights, cropping))
        keys = keys_of(zip(self.whole_photos["digest"][rows], given[rows].tolist(), strict=True))
        packed = store.gather(keys, program.out_info.shape[1:], compute, on_any_host)
        kinds = len(self.model.kinds)
        boxes, scores, features = np.hsplit(packed, [4 * kinds, 5 * kinds])
        return Configuration(boxes.reshape(-1, kinds, 4), scores), features

    def _detect(self, stages: Weights, detectors: Any, inputs: Inputs, rows: np.ndarray) -> Any:
        early, _ = self.model.backbone.cut_after(self.model.stage, stages)
        return self._detect_pass.bind((early, detectors)).over(
            lambda n: (inputs.load(rows[n]), self._proposals_of(rows[n])),
            len(rows),
            "Detecting parts",
        )

    def _count(self, priors: Priors, found: Candidates, rows: np.ndarray) -> metrics.Counts:
        return self._count_pass.bind(priors)((found, self.truth[rows]))

    @cached_property
    def _detect_pass(self) -> Batched:
        def detect(params: tuple, batch: tuple) -> Candidates:
            (stages, detectors), (inputs, proposals) = params, batch
            grids = as_grid(self.model.backbone.apply(stages, inputs))
            return jax.vmap(partial(self.model.detect, detectors))(grids, proposals)

        return Batched.from_config(detect, self.experiment.config)

    @cached_property
    def _count_pass(self) -> Batched:
        def count(priors: Priors, batch: tuple) -> metrics.Counts:
            return jax.vmap(partial(metrics.count_outcomes, self.model, priors))(*batch)

        return Batched.from_config(count, self.experiment.config)

    def _proposals_of(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self.proposals is None else self.proposals[rows]

    def _table(self, rows: np.ndarray, found: Configuration) -> dict[str, pl.DataFrame]:
        """Returns a row for each kind in each test photo, with the found and the true box."""
        kinds, truth = self.model.kinds, self.truth[rows]
        columns = {
            "id": self.whole_photos["id"].to_numpy()[rows].repeat(len(kinds)),
            "name": kinds * len(rows),
            "main": np.tile(self.model.main_parts, len(rows)),
            "correct": iou(found.boxes, truth).ravel() >= metrics.CORRECT_IOU,
            "score": found.scores.ravel(),
        }
        for prefix, boxes in (("", found.boxes), ("true_", truth)):
            columns |= {prefix + edge: boxes[..., n].ravel() for n, edge in enumerate(BOX)}
        return {"parts": pl.DataFrame(columns)}


_fit_priors = jax.jit(Priors.fitted)
