"""SIGTERM, which a scheduler sends before it kills a job, as an exception that can be deferred."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STATUS = 128 + signal.SIGTERM  # As a shell reports it.

_received, _deferred = threading.Event(), threading.Event()


class Terminated(SystemExit):
    """Ends the program quietly. Handlers of `Exception`, such as a sweep's, let it pass."""

    def __init__(self) -> None:
        super().__init__(STATUS)

    def __str__(self) -> str:
        return "it was terminated"


@contextmanager
def handled() -> Iterator[None]:
    """Inside, SIGTERM raises `Terminated`, unless the program has a handler of its own."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _received.clear()


@contextmanager
def deferred() -> Iterator[None]:
    """Inside, SIGTERM only sets `received`. It is raised at the end of the block."""
    _deferred.set()
    try:
        yield
    finally:
        _deferred.clear()
    if received():
        raise Terminated


def received() -> bool:
    return _received.is_set()


def _handle(*_: object) -> None:
    if received():  # The first one is being dealt with.
        return
    _received.set()
    if not _deferred.is_set():
        raise Terminated
