"""Reads a video file's frames, upright and in sRGB, with PyAV."""

import threading
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import av.filter
import numpy as np
from av.video.reformatter import VideoReformatter

from carjax.data.images import HDR_TRANSFER_FUNCTIONS
from carjax.errors import CarjaxError

# A file is cut short if it ends this much before its header says.
MISSING_SECONDS, MISSING_FRAMES = 0.2, 2
TONE_MAPPING = "out_primaries=bt709:out_transfer=iec61966-2-1:intent=perceptual"


class UnreadableVideo(CarjaxError):
    """The message completes the sentence "The file is ..."."""


class Display:
    """Converts a stream's frames to what a player shows: upright, with square pixels, in sRGB."""

    def __init__(self, first: Any, stream: Any) -> None:
        self._size = round(first.width * (stream.sample_aspect_ratio or 1)), first.height
        self._matrix: np.ndarray = np.eye(2)
        if (matrix := first.side_data.get("DISPLAYMATRIX")) is not None:
            self._matrix = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2]
        self._tone_mapper, self._lock = None, threading.Lock()
        if first.color_trc in HDR_TRANSFER_FUNCTIONS:  # As recent phones record.
            self._tone_mapper = graph = av.filter.Graph()
            source, sink = graph.add_buffer(template=stream), graph.add("buffersink")
            graph.link_nodes(source, graph.add("scale", TONE_MAPPING), sink).configure()

    def rgb(self, stored: Any) -> np.ndarray:
        if self._tone_mapper:
            with self._lock:
                self._tone_mapper.vpush(stored)
                stored = self._tone_mapper.vpull()
        return self._convert(stored, self._size, "rgb24")

    def gray(self, stored: Any, longest_side: int) -> np.ndarray:
        scale = min(longest_side / max(self._size), 1)
        return self._convert(stored, [max(round(side * scale), 1) for side in self._size], "gray")

    def _convert(self, stored: Any, size: Sequence[int], pixel_format: str) -> np.ndarray:
        # A frame's own `reformat` keeps state, and two threads may convert the same frame.
        pixels = VideoReformatter().reformat(stored, size[0], size[1], pixel_format).to_ndarray()
        (a, b), (c, d) = self._matrix  # A point (x, y) is shown at (a x + c y, b x + d y).
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])


class Frame(NamedTuple):
    """A decoded frame. Its pixels are converted only when they are asked for."""

    number: int
    time: float  # In seconds since the first frame.
    stored: Any  # PyAV's frame.
    display: Display

    def rgb(self) -> np.ndarray:
        """Returns uint8 [height, width, 3]."""
        return self.display.rgb(self.stored)

    def gray(self, longest_side: int) -> np.ndarray:
        """Returns uint8 [height, width], reduced to at most `longest_side`."""
        return self.display.gray(self.stored, longest_side)


class Clip:
    """Iterating yields every frame that can be decoded. After that, `error` names any damage."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.error: str | None = None
        with self._open() as file:
            stream = file.streams.best("video")
            self.rate: Fraction = stream.guessed_rate or Fraction(25)
            self.frame_count: int | None = stream.frames or None  # As far as the header knows.

    def __iter__(self) -> Iterator[Frame]:
        self.error, frame = None, None
        with self._open() as file:
            stream = file.streams.best("video")
            stream.codec_context.thread_type = "NONE"  # With threads, damage may go unmarked.
            for number, stored in enumerate(self._decode(file, stream)):
                if frame is None:
                    display, time, origin = Display(stored, stream), 0.0, stored.time or 0
                elif stored.time is not None and stored.time - origin > time:
                    time = stored.time - origin
                else:  # A raw stream has no times, and in joined files they start again.
                    time += 1 / self.rate
                frame = Frame(number, time, stored, display)
                yield frame
        if frame is None:
            self.error = "a video with no frame that can be decoded"

    def _decode(self, file: Any, stream: Any) -> Iterator[Any]:
        """Yields PyAV's frames, and goes on past a bad packet."""
        end, count = 0.0, 0
        for packet in self._packets(file):
            if packet is not None and packet.pts is not None:  # Sound may outlast the picture.
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet is None or (packet.stream is stream and packet.size):
                try:
                    frames = stream.codec_context.decode(packet)
                    is_damaged = any(p.is_corrupt for p in [packet, *frames] if p is not None)
                except av.FFmpegError:
                    # A recording of a live stream may well start between two key frames.
                    frames, is_damaged = [], count > 0
                if is_damaged:
                    self.error = self.error or f"damaged or cut short, near frame {count}"
                for frame in frames:
                    frame.time_base = stream.time_base
                    yield frame
                count += len(frames)
        declared = ((file.duration or 0) + min(file.start_time or 0, 0)) / av.time_base
        if 0 < end < declared - max(MISSING_SECONDS, MISSING_FRAMES / float(self.rate)):
            self.error = f"cut short, after {end:.1f} of its {declared:.1f} seconds"

    def _packets(self, file: Any) -> Iterator[Any]:
        """Yields the packets of all streams, and then None, which flushes the decoder."""
        try:
            yield from file.demux()
        except av.FFmpegError as error:
            self.error = f"damaged or cut short ({error.strerror})"
        yield None

    def _open(self) -> Any:
        try:
            # FFmpeg would take some names for URLs, and follow those in a playlist.
            options = {"protocol_whitelist": "file"}
            file = av.open(self.path.absolute(), container_options=options)
        except FileNotFoundError as error:
            raise UnreadableVideo("missing") from error
        except av.FFmpegError as error:
            raise UnreadableVideo(
                f"not a video, or cut short before its index ({error.strerror})"
            ) from error
        if (stream := file.streams.best("video")) is None or stream.codec_context is None:
            file.close()
            raise UnreadableVideo("a file with no picture that can be decoded")
        return file
