"""Dynamic batching: photos that arrive while the model is busy go through it together."""

import asyncio
import ctypes
import platform
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from carjax.data.images import MAX_PIXELS, open_image
from carjax.threads import core_count

# A small file can hold a huge photo, so it is the pixels being decoded that must be limited.
PIXELS_AT_ONCE = MAX_PIXELS
PIXELS_BETWEEN_TRIMS = 50_000_000
# A small batch is largely padding, so while the model is busy, the next waits this long to fill.
GATHER_SECONDS = 0.03


class Stage(NamedTuple):
    """A function from a list of image files to a result for each."""

    run: Callable[[list[bytes]], list[Any]]
    batch_size: int


class _Job(NamedTuple):
    stage: Stage
    content: bytes
    pixels: int
    outcome: asyncio.Future[Any]


class Batcher:
    """Runs stages in threads, oldest photo first. An idle model takes a photo at once.

    Only the event loop touches its state, so it needs no lock.
    """

    def __init__(self, on_batch: Callable[[int], None]) -> None:
        self._on_batch = on_batch
        self._waiting: deque[_Job] = deque()
        self._running = self._running_pixels = self._untrimmed_pixels = 0
        self._worker_count = core_count()
        self._workers = ThreadPoolExecutor(self._worker_count)
        # Some formats are decoded as they are opened, so only one file is opened at a time.
        self._opener = ThreadPoolExecutor(1)

    async def submit(self, stage: Stage, content: bytes) -> Any:
        """Returns the stage's result for one image file. A bad header raises `UnreadablePhoto`."""
        loop = asyncio.get_running_loop()
        pixels = await loop.run_in_executor(self._opener, _pixel_count, content)
        job = _Job(stage, content, pixels, loop.create_future())
        self._waiting.append(job)
        self._schedule()
        outcome = await job.outcome
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _schedule(self) -> None:
        if self._running:
            asyncio.get_running_loop().call_later(GATHER_SECONDS, self._start_batches)
        else:
            self._start_batches()

    def _start_batches(self) -> None:
        while self._running < self._worker_count and (batch := self._take_batch()):
            self._on_batch(len(batch))
            self._running += 1
            outcomes = self._workers.submit(_run, batch[0].stage, [job.content for job in batch])
            asyncio.wrap_future(outcomes).add_done_callback(partial(self._finish, batch))

    def _take_batch(self) -> list[_Job]:
        """Takes the oldest job, and later ones of its stage, as far as their pixels fit."""
        batch: list[_Job] = []
        skipped = []
        while self._waiting and self._running_pixels + self._waiting[0].pixels <= PIXELS_AT_ONCE:
            job = self._waiting.popleft()
            if batch and job.stage != batch[0].stage:
                skipped.append(job)
                continue
            batch.append(job)
            self._running_pixels += job.pixels
            if len(batch) == job.stage.batch_size:
                break
        self._waiting.extendleft(reversed(skipped))
        return batch

    def _finish(self, batch: list[_Job], outcomes: asyncio.Future[list[Any]]) -> None:
        for job, outcome in zip(batch, outcomes.result(), strict=True):
            if not job.outcome.cancelled():
                job.outcome.set_result(outcome)
        self._running -= 1
        pixels = sum(job.pixels for job in batch)
        self._running_pixels -= pixels
        self._untrimmed_pixels += pixels
        if self._untrimmed_pixels > PIXELS_BETWEEN_TRIMS:
            self._untrimmed_pixels = 0
            self._workers.submit(_trim_heap)
        self._schedule()


def _run(stage: Stage, contents: list[bytes]) -> list[Any]:
    """Returns each photo's result, or the exception that it raises when it is run alone."""
    try:
        return stage.run(contents)
    except Exception as error:
        if len(contents) == 1:
            return [error]
    return [_run(stage, [content])[0] for content in contents]


def _trim_heap() -> None:
    """Gives freed memory back to the system. Unasked, glibc keeps gigabytes of decoded photos."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _pixel_count(content: bytes) -> int:
    width, height = open_image(content).size
    return width * height
