"""Working ahead in threads. Pillow and XLA both release the interpreter's lock."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

MAX_THREADS = 32
PREFETCH_BYTES = 1_000_000_000


def core_count() -> int:
    return min(os.process_cpu_count() or 1, MAX_THREADS)


def map_ahead[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    ahead: int | None = None,
    workers: int | None = None,
    result_bytes: int = 1,
) -> Iterator[Result]:
    """Like `map`, but computed ahead in threads. The items may be an endless stream.

    Args:
      ahead: how many results may wait in memory. By default, two for each worker.
      workers: the number of threads. By default, one for each core.
      result_bytes: the size of one result. Fewer wait if they would pass `PREFETCH_BYTES`.
    """
    workers = workers or core_count()
    ahead = min(ahead or 2 * workers, max(PREFETCH_BYTES // result_bytes, 1))
    waiting: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
