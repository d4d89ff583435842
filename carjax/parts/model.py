"""From a photo to its object, its parts and their features, in one pass of a backbone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from carjax.config.defaults import CONSTRAINTS
from carjax.errors import CarjaxError
from carjax.models.backbone import Backbone, Weights
from carjax.models.network import unit_length
from carjax.models.saved import SavedModel, Section
from carjax.parts.detectors import Detections, Detectors, best, learned_proposals, pose_of
from carjax.parts.joint import Configuration, best_configuration, log_constraint, with_object
from carjax.parts.priors import Mixture, Priors
from carjax.parts.regions import as_grid, pool_regions

OBJECT = "object"
CANDIDATES = 16
SLACK_PIXELS = 10
COARSEST_STRIDE = 20


class PartWeights(NamedTuple):
    detectors: Any
    priors: Priors
    thresholds: Any  # For each constraint, the score that a part must beat to be present.

    def to_dict(self) -> dict[str, Any]:
        priors = self.priors._asdict() | {"mixtures": self.priors.mixtures._asdict()}
        return self._asdict() | {"priors": priors}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        priors = saved["priors"] | {"mixtures": Mixture(**saved["priors"]["mixtures"])}
        return cls(**saved | {"priors": Priors(**priors)})


class Candidates(NamedTuple):
    """One photo's proposals, the best boxes for each kind, and the object's appearance."""

    proposals: jax.Array
    candidates: Detections
    pose: jax.Array


@dataclass(frozen=True, eq=False)
class PartModel:
    """The object and part detectors on a backbone. A "kind" is the object or one of the parts.

    `names` are the parts' names. The fields after it come from the config's `parts` section.
    """

    backbone: Backbone
    names: Sequence[str]
    stage: str
    proposals: str
    constraint: str
    main: str
    weight: float

    @classmethod
    def configured(cls, backbone: Backbone, names: Sequence[str], settings: ConfigDict) -> Self:
        maps, least = backbone.maps, backbone.image_size / COARSEST_STRIDE
        stage = settings.stage or ([n for n in maps if maps[n][0] >= least] or list(maps))[-1]
        if stage not in maps:
            raise CarjaxError(f"parts.stage is one of {', '.join(maps)}; not {stage!r}.")
        chosen = {key: settings[key] for key in ("proposals", "constraint", "main", "weight")}
        return cls(backbone, names, stage, **chosen)

    @classmethod
    def from_saved(cls, saved: SavedModel) -> tuple[Self, PartWeights]:
        assert saved.parts is not None
        model = cls(saved.network.backbone, **saved.parts.settings)
        return model, PartWeights.from_dict(saved.parts.arrays)

    def saved(self, weights: PartWeights) -> Section:
        settings = {key: value for key, value in vars(self).items() if key != "backbone"}
        return Section(settings, weights.to_dict())

    @property
    def kinds(self) -> list[str]:
        return [OBJECT, *self.names]

    @property
    def detectors(self) -> Detectors:
        return Detectors(len(self.kinds))

    @property
    def main_parts(self) -> np.ndarray:
        """For each kind, whether it is a main part."""
        words = [word.strip().casefold() for word in self.main.split(",") if word.strip()]
        named = [any(word in name for word in words) for name in self.names]
        return np.array([False, *(named if any(named) else [True] * len(named))])

    def init(self, seed: int) -> Any:
        side, channels = self.backbone.maps[self.stage]
        features = np.zeros((side, side, channels), np.float32)
        return jax.jit(self.detectors.init)(jax.random.key(seed), features)["params"]

    def detect(self, params: Any, features: jax.Array, proposals: Any) -> Candidates:
        """Runs the detectors on one photo's feature map. With None, it makes its own proposals."""
        detectors = self.detectors.bind({"params": params})
        grid = detectors.grid(features, False)
        if proposals is None:
            proposals = learned_proposals(detectors.of_cells(grid))
        candidates = best(detectors.of_regions(grid, proposals), CANDIDATES)
        return Candidates(proposals, candidates, pose_of(grid, candidates.boxes[0, 0]))

    def locate(
        self, found: Candidates, priors: Priors, constraint: str, box: jax.Array, threshold: Any
    ) -> Configuration:
        """Chooses one photo's boxes. `box` is a given object box, or NaN to detect the object."""
        candidates, slack = (
            with_object(found.candidates, box),
            SLACK_PIXELS / self.backbone.image_size,
        )
        table = log_constraint(constraint, candidates, priors, found.pose, slack)
        return best_configuration(candidates, table, threshold)

    def describe(
        self, stages: Weights, weights: PartWeights, inputs: jax.Array, proposals: Any, boxes: Any
    ) -> tuple[Configuration, jax.Array]:
        """Returns each photo's boxes and features, running `stages` on `inputs` first."""
        early, rest = self.backbone.cut_after(self.stage, stages)
        late, pooling = self.backbone.cut_after(list(self.backbone.maps)[-1], rest)
        fine = self.backbone.apply(early, inputs)
        last = self.backbone.apply(late, fine)
        threshold = weights.thresholds[CONSTRAINTS.index(self.constraint)]

        def one_photo(fine: jax.Array, last: jax.Array, proposals: Any, box: Any) -> tuple:
            found = self.detect(weights.detectors, fine, proposals)
            configuration = self.locate(found, weights.priors, self.constraint, box, threshold)
            return configuration, self._region_features(last, configuration.boxes)

        configurations, regions = jax.vmap(one_photo)(
            as_grid(fine), as_grid(last), proposals, boxes
        )
        whole = unit_length(self.backbone.apply(pooling, last))
        return configurations, jnp.concatenate([whole, regions], -1)

    def weighted(self, features: Any, weight: float | None = None) -> Any:
        """Returns the classifier's input. At a weight of zero, the parts' features are left out."""
        weight = self.weight if weight is None else weight
        of_object, of_parts = np.split(features, [self.feature_count(0)], -1)
        return np.concatenate([of_object, weight * of_parts], -1) if weight else of_object

    def feature_count(self, weight: float | None = None) -> int:
        regions = len(self._slots) if (self.weight if weight is None else weight) else 1
        return self.backbone.pooled_width + regions * list(self.backbone.maps.values())[-1][1]

    @property
    def _slots(self) -> np.ndarray:
        """A mask [slot, kind] of where each kind's features go. Left and right share a slot."""
        sideless = np.array([name.replace("left", "right") for name in self.kinds])
        return np.array([OBJECT, *dict.fromkeys(sideless[self.main_parts])])[:, None] == sideless

    def _region_features(self, grid: jax.Array, boxes: jax.Array) -> jax.Array:
        """Returns the object's features, then each main part's, with zeros if it is absent."""
        pooled = pool_regions(unit_length(grid), jnp.nan_to_num(boxes), 1)[:, 0, 0]
        slots = self._slots & ~jnp.isnan(boxes[:, 0])
        return unit_length(jnp.matmul(slots, pooled, precision="highest")).ravel()
