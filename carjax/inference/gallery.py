"""A folder of photos, indexed for search."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from carjax.data.files import photo_stamp
from carjax.errors import CarjaxError
from carjax.feature_store import FeatureStore, keys_of
from carjax.inference.embedder import NO_CAR, Embedder, embed_largest
from carjax.inference.inputs import Photos, each_photo
from carjax.inference.verifier import Verifier
from carjax.models.backbone import weights_digest
from carjax.models.detector import Detector
from carjax.progress import progress_bar
from carjax.storage import fingerprint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Gallery:
    """The score is a product plus a term for each photo alone, which is worked out beforehand."""

    images: list[str]
    projected: np.ndarray
    own_terms: np.ndarray
    matcher: Verifier

    @classmethod
    def index(
        cls, photos: Photos, embedder: Embedder, detector: Detector | None, matcher: Verifier
    ) -> Self:
        try:
            images = list(dict.fromkeys(map(os.fspath, each_photo(photos))))  # type: ignore[arg-type]
        except TypeError as error:
            raise CarjaxError("A gallery is made of files or folders.") from error
        size = len(matcher.verifier.ratios)

        def compute(missing: np.ndarray) -> Iterator[np.ndarray]:
            log.info("Embedding %d new or changed photos of %d.", len(missing), len(images))
            with progress_bar("Indexing", len(missing), "photo") as bar:
                for image, found in embed_largest([images[n] for n in missing], embedder, detector):
                    if isinstance(found, str):
                        log.warning("Left out %s: %s", image, found)
                        # That a photo has no car is remembered. A failure to read it may pass.
                        yield np.full((1, size), np.nan if found == NO_CAR else np.inf)
                    else:
                        yield matcher.project(found[None])
                    bar.update()

        name = fingerprint(
            embedder.key,
            weights_digest(matcher.verifier._asdict()),
            detector and detector.key,
        )
        keys = keys_of((os.path.abspath(image), photo_stamp(image)) for image in images)  # noqa: PTH100
        projected = FeatureStore(name).gather(keys, (size,), compute)
        projected[np.isinf(projected[:, 0])] = np.nan
        return cls.of(images, projected, matcher)

    @classmethod
    def of(cls, images: list[str], projected: np.ndarray, matcher: Verifier) -> Self:
        """A row of NaN stands for a photo that is unreadable or shows no car."""
        own_terms = np.asarray(matcher.verifier.own_terms(projected))
        if left_out := np.isnan(own_terms).sum():
            log.warning("Gallery photos that are unreadable or show no car: %d.", left_out)
        return cls(images, projected, own_terms, matcher)

    def best(self, query: np.ndarray, top: int) -> list[tuple[str, float]]:
        verifier = self.matcher.verifier
        costs = -(self.projected @ (query * np.asarray(verifier.shared_weights())) + self.own_terms)
        found = np.argpartition(costs, min(top, len(costs)) - 1)[:top]
        own = float(verifier.own_terms(query))
        ranked = sorted((costs[n], n) for n in found if not np.isnan(costs[n]))
        return [(self.images[n], own - float(cost)) for cost, n in ranked]
