"""Where a run's metrics go as it trains: to TensorBoard, and to the caller's callback."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from carjax.devices import is_process_zero
from carjax.storage import writing_to

Callback = Callable[[int, dict[str, float]], object]


class MetricWriter:
    """Only process 0 writes. Without a `folder`, there are no TensorBoard events."""

    def __init__(self, folder: Path | None, callback: Callback | None = None) -> None:
        self._folder, self._callback = (folder, callback) if is_process_zero() else (None, None)
        self._events: Any = None
        self._task, self._earlier_steps, self.step = "", 0, 0

    def begin(self, task: str, resumed_step: int) -> None:
        """Starts the events of a run's next task, whose steps count from zero again."""
        self.close()
        self._task, self._earlier_steps = task, self._earlier_steps + self.step
        self.step = resumed_step
        if self._folder:
            with writing_to(self._folder):
                (self._folder / task).mkdir(exist_ok=True)
                self._events = EventsWriter(str(self._folder / task / "events"))
            # This tells TensorBoard to drop what a killed launch logged after its checkpoint.
            self._write(resumed_step + 1, session_log=SessionLog(status=SessionLog.START))

    def __call__(self, step: int, metrics: Mapping[str, float]) -> None:
        self.step = step
        for name, value in metrics.items():
            self._write(step, summary=summary.scalar(name, value))
        if self._callback and metrics:
            prefix = f"{self._task}/" if self._task else ""
            self._callback(self._earlier_steps + step, {prefix + n: v for n, v in metrics.items()})
        if self._events and self._folder:
            with writing_to(self._folder):
                self._events.flush()

    def close(self) -> None:
        events, self._events = self._events, None
        if events and self._folder:
            with writing_to(self._folder):
                events.close()

    def _write(self, step: int, **content: Any) -> None:
        if self._events and self._folder:
            with writing_to(self._folder):
                self._events.write_event(Event(step=step, wall_time=time.time(), **content))
