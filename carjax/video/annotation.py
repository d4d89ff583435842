"""The annotated video. It takes a second pass, since a vehicle is named only when it has left."""

import itertools
import json
import sqlite3
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from carjax.inference.drawing import draw
from carjax.models.boxes import area
from carjax.progress import progress_bar
from carjax.storage import atomic_write
from carjax.video.decoding import Clip
from carjax.video.observations import Observation

TIME_BASE = Fraction(1, 90_000)
ENCODING = {"preset": "veryfast", "crf": "21", "colorspace": "bt709", "color_range": "tv"}


class Annotations:
    """Every frame's boxes, in a temporary database on disk, so that memory stays flat."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(
            "CREATE TABLE boxes (frame, vehicle, box, PRIMARY KEY (frame, vehicle));"
            "CREATE TABLE records (vehicle PRIMARY KEY, record);"
        )

    def add_step(self, vehicle: int, start: Observation, end: Observation) -> None:
        """Adds a vehicle's boxes from one of its detections to the next, on a straight line."""
        frames = range(start.frame, end.frame + 1)
        boxes = np.linspace(start.box, end.box, len(frames))
        rows = zip(frames, itertools.repeat(vehicle), map(np.ndarray.tobytes, boxes))
        self._database.executemany("INSERT OR IGNORE INTO boxes VALUES (?, ?, ?)", rows)

    def add_record(self, vehicle: int, record: dict[str, Any]) -> None:
        self._database.execute("INSERT INTO records VALUES (?, ?)", (vehicle, json.dumps(record)))

    def write(self, clip: Clip, path: Path) -> None:
        """Writes H.264 with the clip's own timing, upright, and with no sound."""
        frames = iter(clip)
        if (first := next(frames, None)) is None:
            return
        height, width = (side + side % 2 for side in first.rgb().shape[:2])  # As H.264 needs.
        with (
            atomic_write(path) as draft,
            av.open(draft, "w", "mp4", container_options={"movflags": "faststart"}) as file,
            progress_bar("Drawing", clip.frame_count, "frame") as bar,
        ):
            stream = file.add_stream(
                "h264", clip.rate, ENCODING, width=width, height=height, time_base=TIME_BASE
            )
            for frame in itertools.chain([first], frames):
                drawn = av.VideoFrame.from_image(draw(frame.rgb(), self._cars(frame.number)))
                drawn = drawn.reformat(width, height, "yuv420p", None, "ITU709", dst_color_range=1)
                drawn.pts, drawn.time_base = round(frame.time / TIME_BASE), TIME_BASE
                file.mux(stream.encode(drawn))
                bar.update()
            file.mux(stream.encode())

    def close(self) -> None:
        self._database.close()

    def _cars(self, frame: int) -> list[dict[str, Any]]:
        """Returns a frame's vehicles as `predict` gives a photo's cars, the largest first."""
        query = "SELECT record, box FROM boxes JOIN records USING (vehicle) WHERE frame = ?"
        rows = [
            (json.loads(r), np.frombuffer(b)) for r, b in self._database.execute(query, [frame])
        ]
        rows.sort(key=lambda row: -area(row[1]))
        return [record | {"box": box.tolist()} for record, box in rows]
