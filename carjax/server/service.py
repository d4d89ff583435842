"""What the server computes: the predictor's calls, on uploads, through one batcher."""

import asyncio
import io
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from carjax.data.images import UnreadablePhoto
from carjax.data.photo import Photo
from carjax.errors import CarjaxError
from carjax.inference.groups import group_size
from carjax.inference.inputs import Photos
from carjax.inference.predictor import Predictor
from carjax.models.detector import SHAPES
from carjax.models.forward import ACCELERATOR_BATCH_SIZE, on_cpu
from carjax.server.batching import Batcher, Stage
from carjax.server.uploads import Upload

log = logging.getLogger(__name__)

PREVIEW_SIDE = 1600


class Service:
    """Compiles the model and indexes any gallery as it is made, so that no request waits."""

    def __init__(
        self,
        predictor: Predictor,
        gallery: Photos | None,
        detect: bool,
        on_batch: Callable[[int], None],
    ) -> None:
        self._predictor, self._detects, self._batcher = predictor, detect, Batcher(on_batch)
        self._gallery = None if gallery is None else predictor.gallery(gallery, detect)
        self._predict, self._embed = (
            {mode: Stage(partial(run, detect=mode), group_size(mode)) for mode in (False, True)}
            for run in (predictor.predict, self._stream_features)
        )
        self._compile()

    async def predict(self, uploads: list[Upload], detect: bool | None) -> list[dict[str, Any]]:
        """Returns a record for each photo. That of a bad one has its `error`."""
        stage = self._predict[self._detection(detect)]

        async def record(upload: Upload) -> dict[str, Any]:
            try:
                return await self._batcher.submit(stage, upload.content) | {"image": upload.name}
            except UnreadablePhoto as error:
                return {"image": upload.name, "error": str(error)}

        return await _gather(*map(record, uploads))

    async def verify(
        self, uploads: list[Upload], detect: bool | None, false_accept_rate: float | None
    ) -> dict[str, Any]:
        threshold = self._predictor.verifier.calibrator.threshold_at(false_accept_rate)
        features = await self._features(uploads, detect, ["The first photo", "The second photo"])
        return await asyncio.to_thread(self._predictor.verify_features, features, threshold)

    async def search(
        self, uploads: list[Upload], detect: bool | None, top: int, false_accept_rate: float | None
    ) -> list[dict[str, Any]]:
        if self._gallery is None:
            raise CarjaxError("This server has no gallery. Start it with --gallery DIR.")
        threshold = self._predictor.verifier.calibrator.threshold_at(false_accept_rate)
        features = await self._features(uploads, detect, ["The photo"])
        search = self._predictor.search_features
        return await asyncio.to_thread(search, features, self._gallery, top, threshold)

    async def preview(self, upload: Upload) -> tuple[bytes, tuple[int, int]]:
        """Returns a small upright JPEG file, which any browser shows, and the photo's own size."""
        return await self._batcher.submit(Stage(_previews, 1), upload.content)

    def abilities(self) -> dict[str, bool]:
        return {
            "detect": self._detects,
            "verify": self._predictor.model.verifier is not None,
            "search": self._gallery is not None,
        }

    def _detection(self, asked: bool | None) -> bool:
        if asked and not self._detects:
            raise CarjaxError("This server has no detector: it was started with --no-detect.")
        return self._detects if asked is None else asked

    async def _features(
        self, uploads: list[Upload], detect: bool | None, names: list[str]
    ) -> np.ndarray:
        """Returns a row for each photo's largest car. There must be a photo for each of `names`."""
        if len(uploads) != len(names):
            raise CarjaxError(f"The number of photos must be {len(names)}, not {len(uploads)}.")
        stage = self._embed[self._detection(detect)]

        async def row(upload: Upload, name: str) -> np.ndarray:
            try:
                features, error = await self._batcher.submit(stage, upload.content)
            except UnreadablePhoto as unreadable:
                error = unreadable
            if error:
                raise CarjaxError(f"{name}: {error}")
            return features

        return np.concatenate(await _gather(*map(row, uploads, names)))

    def _stream_features(self, photos: list[bytes], detect: bool) -> list[Any]:
        scenes = self._predictor.stream_features(photos, detect)
        return [(scene.features, scene.error) for scene in scenes]

    def _compile(self) -> None:
        """Runs every program that a request may need: each photo shape, at each batch size."""
        log.info("Compiling the model.")
        blanks = [np.zeros((*shape, 3), np.uint8) for shape in SHAPES]  # Both passes run on them.
        counts = [1] if on_cpu() else [1, 4, 16, 64, ACCELERATOR_BATCH_SIZE]
        for count in counts:
            self._predictor.predict(blanks[:1] * count, detect=False)
            if self._detects and count <= group_size(detect=True):
                for blank in blanks:
                    self._predictor.detect([blank] * count)
        if self._predictor.model.verifier is not None:
            features = self._predictor.embed(blanks[:2], detect=False)
            self._predictor.verify_features(features, 0)
            if self._gallery is not None:
                self._predictor.search_features(features[:1], self._gallery, 1, 0)


async def _gather(*awaitables: Any) -> list[Any]:
    """As `asyncio.gather`, but raises only once all have ended and let go of their photos."""
    results = await asyncio.gather(*awaitables, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def _previews(contents: list[bytes]) -> list[tuple[bytes, tuple[int, int]]]:
    photo, file = Photo.open(contents[0]), io.BytesIO()
    scale = min(PREVIEW_SIDE / max(photo.size), 1)
    pixels = photo.resized(*(max(round(side * scale), 1) for side in photo.size))
    Image.fromarray(pixels).save(file, "JPEG", quality=90)
    return [(file.getvalue(), photo.size)]
