"""Progress bars, on standard error."""

import logging
import sys

from tqdm.auto import tqdm


def progress_bar(
    description: str, total: int | None, unit: str, done: int = 0, delay: float = 0.5
) -> tqdm:
    """Returns a bar that shows only if INFO is logged, and redraws seldom outside a terminal."""
    return tqdm(
        desc=description,
        total=total,
        initial=done,
        unit=unit,
        delay=delay,
        smoothing=0.1,
        mininterval=0.2 if sys.stderr.isatty() else 10,
        disable=not logging.getLogger("carjax").isEnabledFor(logging.INFO),
    )


class _AboveTheBars(logging.Handler):
    """Writes log lines through tqdm, so that they do not break a bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), sys.stderr)


def show_progress() -> None:
    """Prints carjax's log and bars, unless the program has set that logger's level itself."""
    log = logging.getLogger("carjax")
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
        log.addHandler(_AboveTheBars())
        log.propagate = False
