"""Passes of a part finder over a data set: to fit its priors, to score it, to describe photos."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from carjax.config.defaults import CONSTRAINTS
from carjax.data.augmentation import Augmentation
from carjax.data.part_boxes import box_array
from carjax.data.pipeline import Inputs, Photos
from carjax.data.table import BOX, TEST, Dataset
from carjax.devices import on_any_host
from carjax.evaluators.loop import Passes
from carjax.feature_store import FeatureStore, keys_of
from carjax.inference.saved import SavedModel
from carjax.jobs.outcome import Located, Outcome
from carjax.models.backbone import COMPILER_OPTIONS, Weights, weights_digest
from carjax.parts import scoring, selective_search
from carjax.parts.finder import Detection, PartFinder, PartWeights
from carjax.parts.joint import Layout
from carjax.parts.priors import Priors
from carjax.parts.regions import as_grid
from carjax.progress import progress_bar
from carjax.storage import fingerprint
from carjax.threads import map_ahead
from carjax.training.feature_cache import Features, in_first_order
from carjax.training.prefix import Prefix

MOST_PRIOR_PHOTOS = 10_000


@dataclass
class PartExaminer:
    """Its methods take `inputs` for the table's rows, and the `stages` still to run on them."""

    finder: PartFinder
    dataset: Dataset
    passes: Passes

    @cached_property
    def whole_photos(self) -> Any:
        """The table without its boxes, since the finder is given none."""
        return self.dataset.table.with_columns(**dict.fromkeys(BOX, np.nan))

    @cached_property
    def truth(self) -> np.ndarray:
        return box_array(self.dataset, tuple(self.finder.names))

    @cached_property
    def proposals(self) -> np.ndarray | None:
        if self.finder.proposals == "learned":
            return None
        cropper, photos = self.finder.backbone.cropper(0), self.pixels().inputs
        keys, firsts, places = in_first_order(keys_of(self.dataset.table["digest"]))

        def search(row: int) -> np.ndarray:
            return selective_search.selective_search(photos[np.array([row])][0])[None]

        def compute(missing: np.ndarray) -> Iterator[np.ndarray]:
            with progress_bar("Selective search", len(missing), "photo") as bar:
                for boxes in map_ahead(search, firsts[missing], self.passes.workers):
                    yield boxes
                    bar.update()

        name = fingerprint(inspect.getsource(selective_search), astuple(cropper))
        return FeatureStore(name).gather(keys, (selective_search.COUNT, 4), compute)[places]

    def validated(
        self, stages: Weights, detectors: Any, inputs: Inputs, train: np.ndarray, val: np.ndarray
    ) -> tuple[PartWeights, dict[str, float]]:
        """Priors from the `train` rows, and thresholds and figures from the `val` rows."""
        train = train[:: len(train) // MOST_PRIOR_PHOTOS + 1]
        poses = self._detect(stages, detectors, inputs, train).pose
        priors = jax.device_get(_fit_priors(self.truth[train], poses))
        if not len(val):
            unchosen = np.full(len(CONSTRAINTS), scoring.UNVALIDATED_THRESHOLD, np.float32)
            return PartWeights(detectors, priors, unchosen), {}
        tallies = self._tally(priors, self._detect(stages, detectors, inputs, val), val)
        thresholds = scoring.best_thresholds(self.finder, tallies)
        metrics = scoring.part_metrics(self.finder, tallies, thresholds)
        named = {f"val/{name}": value for name, value in metrics.items()}
        return PartWeights(detectors, priors, thresholds), named

    def pixels(self) -> Prefix:
        return Prefix(
            Photos(self.whole_photos, self.finder.backbone.cropper(0)), {}, {}, Augmentation()
        )

    def examine(
        self, model: SavedModel, prefix: Prefix, described: np.ndarray, given_box: bool
    ) -> tuple[Outcome, Features]:
        """Tests the detectors if there are part boxes, and describes the rows `described`."""
        assert model.parts is not None
        stages, cached = model.variables.backbone, {}
        if isinstance(prefix.inputs, Features):
            early, late = self.finder.backbone.cut_after(self.finder.stage, stages)
            cached = {name: early[name] for name in early if name not in prefix.tuned}
            stages = {name: early[name] for name in prefix.tuned} | late
        tested, metrics = np.flatnonzero(self.dataset.table["split"] == TEST), {}
        if len(self.dataset.parts) and len(tested):
            found = self._detect(stages, model.parts.detectors, prefix.inputs, tested)
            tallies = self._tally(model.parts.priors, found, tested)
            metrics = scoring.part_metrics(self.finder, tallies, model.parts.thresholds)
        if not len(described):
            return Outcome(model, metrics), Features(np.empty((0, 0)), described)
        key = self.finder.backbone.prefix_key(cached, 0), inspect.getsource(selective_search)
        layouts, features = self._describe(
            stages, model.parts, prefix.inputs, described, given_box, key
        )
        at = np.searchsorted(described, tested)
        located = Located(tested, layouts.boxes[at], layouts.scores[at], self.truth[tested])
        return Outcome(model, metrics, located=located), features

    def _describe(
        self,
        stages: Weights,
        weights: PartWeights,
        inputs: Inputs,
        rows: np.ndarray,
        given_box: bool,
        key: Any,
    ) -> tuple[Layout, Features]:
        """The layouts and unweighted features of `rows`. `key` stands for what made `inputs`."""
        boxes = self.truth[:, 0] if given_box else np.full_like(self.truth[:, 0], np.nan)
        photos = zip(self.dataset.table["digest"].gather(rows), boxes[rows].tolist(), strict=True)
        keys, firsts, places = in_first_order(keys_of(photos))

        def load(rows: np.ndarray) -> tuple:
            return inputs[rows], self._proposals_of(rows), boxes[rows]

        def step(all_weights: tuple, batch: tuple) -> jax.Array:
            (boxes, scores), features = self.finder.describe(*all_weights, *batch)
            return jax.numpy.hstack([boxes.reshape(len(boxes), -1), scores, features])

        all_weights = self.finder.backbone.for_inference(stages), weights
        lowered = jax.jit(step).lower(all_weights, load(rows[:1]))
        name = fingerprint(lowered.as_text(), weights_digest(stages | {"parts": weights}), key)
        packed = FeatureStore(name).gather(
            keys,
            lowered.out_info.shape[1:],
            lambda missing: self._map(
                self._jit(step), all_weights, load, rows[firsts[missing]], "Describing parts"
            ),
            on_any_host,
        )
        kinds = len(self.finder.kinds)
        found, scores, features = np.hsplit(packed, [4 * kinds, 5 * kinds])
        layouts = Layout(found[places].reshape(-1, kinds, 4), scores[places])
        return layouts, Features(features, places)

    def _detect(self, stages: Weights, detectors: Any, inputs: Inputs, rows: np.ndarray) -> Any:
        early, _ = self.finder.backbone.cut_after(self.finder.stage, stages)
        batches = self._map(
            self._detect_step,
            (early, detectors),
            lambda rows: (inputs[rows], self._proposals_of(rows)),
            rows,
            "Detecting parts",
        )
        return _joined(batches, len(rows))

    def _tally(self, priors: Priors, found: Detection, rows: np.ndarray) -> scoring.Tally:
        def load(at: np.ndarray) -> tuple:
            return jax.tree.map(lambda array: array[at], found), self.truth[rows[at]]

        batches = self._map(self._tally_step, priors, load, np.arange(len(rows)), "Placing parts")
        return _joined(batches, len(rows))

    @cached_property
    def _detect_step(self) -> Any:
        def step(weights: tuple, batch: tuple) -> Detection:
            (stages, detectors), (inputs, proposals) = weights, batch
            grids = as_grid(self.finder.backbone.apply(stages, inputs))
            return jax.vmap(partial(self.finder.detect, detectors))(grids, proposals)

        return self._jit(step)

    @cached_property
    def _tally_step(self) -> Any:
        return self._jit(
            lambda priors, batch: jax.vmap(partial(scoring.tally, self.finder, priors))(*batch)
        )

    def _jit(self, step: Callable[[Any, Any], Any]) -> Any:
        everywhere = self.passes.devices.replicated
        return jax.jit(step, out_shardings=everywhere, compiler_options=COMPILER_OPTIONS)

    def _map(
        self,
        step: Any,
        weights: Any,
        load: Callable[[np.ndarray], Any],
        rows: np.ndarray,
        title: str,
    ) -> Iterator[Any]:
        weights = self.passes.devices.replicate(weights)
        return self.passes.map(
            lambda batch: step(weights, batch[0]), lambda at: load(rows[at]), len(rows), title
        )

    def _proposals_of(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self.proposals is None else self.proposals[rows]


_fit_priors = jax.jit(Priors.fitted)


def _joined(batches: Iterator[Any], count: int) -> Any:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays)[:count], *batches)
