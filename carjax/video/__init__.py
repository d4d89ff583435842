"""Vehicles in video. This module loads quickly, and without the `video` extra."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carjax.errors import CarjaxError
from carjax.extras import require_extra

if TYPE_CHECKING:
    from carjax.inference.predictor import Predictor

SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".3gp", ".ogv"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".mxf", ".dav", ".h264", ".h265", ".hevc"),
)
DETECT_EVERY = 0.4


def is_video(path: str) -> bool:
    return path.lower().endswith(SUFFIXES) and not Path(path).is_dir()


def check_video_options(detect_every: float) -> None:
    require_extra("video", "av", "cv2")
    if not 0 <= detect_every <= 1:
        raise CarjaxError(f"The time between detections is 0 to 1 second, unlike {detect_every}.")


def track(
    model: "Predictor",
    video: str | os.PathLike[str],
    draw: str | os.PathLike[str] | None = None,
    detect_every: float = DETECT_EVERY,
) -> Iterator[dict[str, Any]]:
    """Yields a record for each vehicle of a video file, some time after it has left the picture.

    If the file is bad or cut short, the last record is `{"video": ..., "error": ...}`.

    Args:
      model: what `carjax.load` gives.
      draw: an MP4 file for the annotated video, which is written after the last vehicle is yielded.
      detect_every: the seconds between the frames on which the detector runs.
    """
    check_video_options(detect_every)
    from carjax.video.vehicles import vehicle_records

    path, drawn = Path(video).expanduser(), None if draw is None else Path(draw).expanduser()
    if drawn and (drawn.suffix.lower() != ".mp4" or drawn.resolve() == path.resolve()):
        raise CarjaxError(f"`draw` is an .mp4 file other than the video itself, unlike {draw}.")
    records = vehicle_records(model, path, drawn, detect_every)
    return ({"video": os.fspath(video)} | record for record in records)
