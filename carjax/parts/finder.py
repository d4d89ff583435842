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
from carjax.parts.detectors import Detectors, Guesses, best, learned_proposals, pose_of
from carjax.parts.joint import Layout, best_layout, log_constraint, with_object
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


class Detection(NamedTuple):
    proposals: jax.Array
    candidates: Guesses
    pose: jax.Array


@dataclass(frozen=True, eq=False)
class PartFinder:
    """All but `backbone` is saved as JSON. The fields are those of a config's `parts`."""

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

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "backbone"}

    @property
    def kinds(self) -> list[str]:
        return [OBJECT, *self.names]

    @property
    def detectors(self) -> Detectors:
        return Detectors(len(self.kinds))

    @property
    def main_parts(self) -> np.ndarray:
        """For each kind, whether it is one."""
        words = [word.strip().casefold() for word in self.main.split(",") if word.strip()]
        named = [any(word in name for word in words) for name in self.names]
        return np.array([False, *(named if any(named) else [True] * len(named))])

    def initial_parameters(self, seed: int) -> Any:
        side, channels = self.backbone.maps[self.stage]
        features = np.zeros((side, side, channels), np.float32)
        return jax.jit(self.detectors.init)(jax.random.key(seed), features)["params"]

    def detect(self, parameters: Any, features: jax.Array, proposals: Any) -> Detection:
        """For one photo, given its map at `stage` and, unless they are learned, its proposals."""
        detectors = self.detectors.bind({"params": parameters})
        grid = detectors.grid(features, False)
        if proposals is None:
            proposals = learned_proposals(detectors.of_cells(grid))
        candidates = best(detectors.of_regions(grid, proposals), CANDIDATES)
        return Detection(proposals, candidates, pose_of(grid, candidates.boxes[0, 0]))

    def locate(
        self, found: Detection, priors: Priors, constraint: str, box: jax.Array, threshold: Any
    ) -> Layout:
        """`box` is the object's if that is given, and otherwise NaN."""
        candidates, slack = (
            with_object(found.candidates, box),
            SLACK_PIXELS / self.backbone.image_size,
        )
        table = log_constraint(constraint, candidates, priors, found.pose, slack)
        return best_layout(candidates, table, threshold)

    def describe(
        self, stages: Weights, weights: PartWeights, inputs: jax.Array, proposals: Any, boxes: Any
    ) -> tuple[Layout, jax.Array]:
        """Each photo's layout and features. `stages` are those that `inputs` have yet to pass."""
        early, rest = self.backbone.cut_after(self.stage, stages)
        late, pooling = self.backbone.cut_after(list(self.backbone.maps)[-1], rest)
        fine = self.backbone.apply(early, inputs)
        last = self.backbone.apply(late, fine)
        threshold = weights.thresholds[CONSTRAINTS.index(self.constraint)]

        def one_photo(fine: jax.Array, last: jax.Array, proposals: Any, box: Any) -> tuple:
            found = self.detect(weights.detectors, fine, proposals)
            layout = self.locate(found, weights.priors, self.constraint, box, threshold)
            return layout, self._region_features(last, layout.boxes)

        layouts, regions = jax.vmap(one_photo)(as_grid(fine), as_grid(last), proposals, boxes)
        whole = unit_length(self.backbone.apply(pooling, last))
        return layouts, jnp.concatenate([whole, regions], -1)

    def weighted(self, features: Any, weight: float | None = None) -> Any:
        """What the classifier takes. At a weight of zero, the parts' features are left out."""
        weight = self.weight if weight is None else weight
        of_object, of_parts = np.split(features, [self.feature_count(0)], -1)
        return np.concatenate([of_object, weight * of_parts], -1) if weight else of_object

    def feature_count(self, weight: float | None = None) -> int:
        regions = len(self._places) if (self.weight if weight is None else weight) else 1
        return self.backbone.pooled_width + regions * list(self.backbone.maps.values())[-1][1]

    @property
    def _places(self) -> np.ndarray:
        """[place, kind]. Left and right share one, so that a light meets a light of either side."""
        sideless = np.array([name.replace("left", "right") for name in self.kinds])
        return np.array([OBJECT, *dict.fromkeys(sideless[self.main_parts])])[:, None] == sideless

    def _region_features(self, grid: jax.Array, boxes: jax.Array) -> jax.Array:
        """The object's, then each main part's, with zeros if it is absent."""
        pooled = pool_regions(unit_length(grid), jnp.nan_to_num(boxes), 1)[:, 0, 0]
        return unit_length((self._places & ~jnp.isnan(boxes[:, 0])) @ pooled).ravel()
