"""A folder of photos, indexed for search."""

import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from carjax.data.files import photo_stamp
from carjax.errors import CarjaxError
from carjax.feature_store import FeatureStore, cache_key, keys_of
from carjax.inference.inputs import NO_CAR, Photos, Scene, each_photo
from carjax.models.network import unit_length
from carjax.progress import progress_bar
from carjax.verification.verifier import Verifier

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Gallery:
    """A pair's score is a dot product plus a term for each photo alone, computed in advance."""

    images: list[str]
    projected: np.ndarray
    own_terms: np.ndarray
    verifier: Verifier

    @classmethod
    def index(
        cls,
        photos: Photos,
        embed: Callable[[list[str]], Iterator[Scene]],
        verifier: Verifier,
        dependencies: Any,
    ) -> Self:
        """Embeds the files that are not cached. `dependencies` are those of `embed`."""
        try:
            images = list(dict.fromkeys(map(os.fspath, each_photo(photos))))
        except TypeError as error:
            raise CarjaxError("A gallery is made of files or folders.") from error
        size = len(verifier.compact.ratios)

        def compute(missing: np.ndarray) -> Iterator[np.ndarray]:
            log.info("Embedding %d new or changed photos of %d.", len(missing), len(images))
            with progress_bar("Indexing", len(missing), "photo") as bar:
                for scene in embed([images[n] for n in missing]):
                    if scene.error:
                        log.warning("Left out %s: %s", scene.name, scene.error)
                        # That a photo has no car is remembered. A failure to read it may pass.
                        yield np.full((1, size), np.nan if scene.error == NO_CAR else np.inf)
                    else:
                        yield verifier.project(unit_length(scene.features))
                    bar.update()

        name = cache_key(dependencies, verifier.model)
        keys = keys_of((os.path.abspath(image), photo_stamp(image)) for image in images)  # noqa: PTH100
        projected = FeatureStore(name).gather(keys, (size,), compute)
        projected[np.isinf(projected[:, 0])] = np.nan
        return cls.of(images, projected, verifier)

    @classmethod
    def of(cls, images: list[str], projected: np.ndarray, verifier: Verifier) -> Self:
        """A row of NaN stands for a photo that is unreadable or shows no car."""
        own_terms = np.asarray(verifier.compact.own_terms(projected))
        if left_out := np.isnan(own_terms).sum():
            log.warning("Gallery photos that are unreadable or show no car: %d.", left_out)
        return cls(images, projected, own_terms, verifier)

    def best(self, query: np.ndarray, top: int) -> list[tuple[str, float]]:
        """Returns the `top` photos and their log-likelihood ratios, given a projected query."""
        verifier = self.verifier.compact
        costs = -(self.projected @ (query * np.asarray(verifier.shared_weights())) + self.own_terms)
        found = np.argpartition(costs, min(top, len(costs)) - 1)[:top]
        own = float(verifier.own_terms(query))
        ranked = sorted((costs[n], n) for n in found if not np.isnan(costs[n]))
        return [(self.images[n], own - float(cost)) for cost, n in ranked]
