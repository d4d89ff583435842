"""Video, on clips of textured rectangles, which a stand-in for the detector finds by color."""

import csv
import io
import json
import tracemalloc
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

import carjax
from carjax import CarjaxError, extras
from carjax.inference import predictor
from carjax.models.detector import Detections
from carjax.video.decoding import Clip

WIDTH, HEIGHT, RATE = 320, 160, 30
PATTERN = cv2.resize(np.random.default_rng(0).uniform(0.65, 1, (8, 14)), (70, 40))[..., None]
RED, GREEN, BLUE = np.eye(3) * 255


class ColorDetector:
    """Boxes each visible patch of a primary color."""

    calls = 0

    def __init__(self, *_):
        pass

    @staticmethod
    def resize(photo, coarse):
        return np.asarray(photo.image(), int)

    def __call__(self, photos, pixels):
        ColorDetector.calls += len(photos)
        return list(map(self.find, pixels))

    def find(self, pixels):
        boxes = []
        for channel in range(3):
            mask = (2 * pixels[..., channel] - pixels.sum(-1) > 90).astype(np.uint8)
            patches = cv2.connectedComponentsWithStats(mask)[2][1:]
            boxes += [(x, y, x + w, y + h) for x, y, w, h, size in patches if size > 400]
        return Detections(np.reshape(boxes, (-1, 4)), np.full(len(boxes), 0.99))


@pytest.fixture(autouse=True)
def detector(monkeypatch):
    monkeypatch.setattr(predictor, "Detector", ColorDetector)


@pytest.fixture(scope="module")
def model(run):
    return carjax.load(run)


def picture(*cars, road=110):
    """Draws each (color, x, y), the last in front."""
    canvas = np.full((HEIGHT, WIDTH + 2000, 3), road, np.uint8)
    for color, x, y in cars:
        canvas[y : y + 40, 1000 + round(x) : 1070 + round(x)] = PATTERN * color
    return np.ascontiguousarray(canvas[:, 1000:-1000])


def crossing(count=120):
    """Red and green swap sides. Green hides red entirely on the way."""
    return [picture((RED, 5 + 2 * n, 60), (GREEN, 245 - 2 * n, 61)) for n in range(count)]


def write(path, pictures, codec="h264", prepare=None, times=None, **muxing):
    height, width = pictures[0].shape[:2]
    with av.open(path, "w", container_options=muxing) as file:
        options = {"g": "30"} | ({"preset": "ultrafast", "bf": "2"} if codec == "h264" else {})
        stream = file.add_stream(codec, RATE, options, width=width, height=height)
        if prepare:
            prepare(file, stream)
        for n, pixels in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = times[n] if times else n, Fraction(1, RATE)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def color_at(pictures, record):
    x1, y1, x2, y2 = map(round, record["box"])
    return "RGB"[pictures[record["best_frame"]][y1:y2, x1:x2].mean((0, 1)).argmax()]


@pytest.mark.parametrize("detect_every", [0.1, 0.4])
def test_cars_that_hide_each_other_keep_their_tracks(model, tmp_path, detect_every):
    pictures, ColorDetector.calls = crossing(), 0
    clip = write(tmp_path / "clip.mp4", pictures)
    records = list(carjax.track(model, clip, detect_every=detect_every))
    assert ColorDetector.calls == 4 / detect_every + 1
    assert {(r["track"], color_at(pictures, r)) for r in records} == {(1, "R"), (2, "G")}
    for record in records:
        span = [record[key] for key in ("first_frame", "last_frame", "first_time", "last_time")]
        assert span == [0, 119, 0, 3.967]
        x1, y1, x2, y2 = record["box"]
        assert [x2 - x1, y2 - y1] == pytest.approx([70, 40], abs=2)  # A view of the whole car.


def test_cars_of_one_color_are_told_apart_by_their_motion(model, tmp_path):
    # Between two detections each moves by more than its length, to near where the next one was.
    pictures = [picture(*[(RED, 7 * n - 110 * k - 70, 60) for k in range(4)]) for n in range(105)]
    records = list(carjax.track(model, write(tmp_path / "clip.mp4", pictures)))
    middles = [(r["first_frame"] + r["last_frame"]) / 2 for r in records]
    assert middles == pytest.approx([(195 + 110 * k) / 7 for k in range(4)], abs=7)


def test_a_vehicle_too_small_to_name_is_only_tracked(run, tmp_path, cli):
    pictures = [cv2.resize(p, None, fx=0.7, fy=0.7) for p in crossing(20)]
    clip = write(tmp_path / "clip.mp4", pictures)
    records = list(carjax.track(carjax.load(run), clip, draw=tmp_path / "drawn.mp4"))
    assert [(record["level"], "make" in record) for record in records] == [(None, False)] * 2
    assert all("make" in record for record in carjax.track(carjax.load(run, closed_set=True), clip))
    assert "too small" in " ".join(cli("predict", "--run", run.workdir, clip)[1].split())


def test_answers_are_pooled_over_a_few_views(model, tmp_path):
    pictures = [picture((RED, 100, 60), road=(0, 60, 255)[n // 12]) for n in range(25)]
    clip = write(tmp_path / "clip.mkv", pictures, "ffv1")
    (record,) = carjax.track(model, clip)
    views = [frame.rgb() for frame in Clip(clip) if frame.number % 12 == 0]
    features = model.embed(views)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    pooled, *alone = model.classify([features.mean(0), *features])
    assert record["name"] == pooled["name"] and set(record) > set(pooled)
    assert record["familiarity"] == pytest.approx(pooled["familiarity"], abs=1e-3)
    assert all(abs(record["familiarity"] - car["familiarity"]) > 1e-3 for car in alone)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_frames_are_upright(tmp_path, degrees, mirrored):
    upright = picture((RED, 10, 10))
    stored = np.rot90(upright[:, ::-1] if mirrored else upright, -degrees // 90).copy()

    def flag(_, stream):  # Counterclockwise, and then mirrored.
        stream.set_display_rotation(degrees, hflip=mirrored)

    (frame,) = Clip(write(tmp_path / "phone.mov", [stored], prepare=flag))
    assert np.abs(frame.rgb().astype(int) - upright).mean() < 3
    assert frame.gray(160).shape == (80, 160)


def test_wide_pixels_and_uneven_times_are_honored(tmp_path):
    def widen(_, stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    clip = write(tmp_path / "clip.mp4", crossing(4), prepare=widen, times=[30, 31, 45, 90])
    frames = list(Clip(clip))
    assert [frame.time for frame in frames] == pytest.approx([0, 1 / 30, 0.5, 2])
    assert frames[0].rgb().shape == (HEIGHT, 480, 3)


def test_a_phones_high_dynamic_range_keeps_its_colors(tmp_path):
    def as_hlg(_, stream):
        context = stream.codec_context
        context.pix_fmt, context.color_trc, context.color_primaries = "yuv420p10le", 18, 9

    # Pure sRGB red in BT.2020's primaries, on the HLG curve. Taken as sRGB, it is a dull brown.
    light = 0.265 * np.array([0.6274, 0.0691, 0.0164])
    signal = [0.17883 * np.log(12 * light[0] - 0.28467) + 0.55991, *np.sqrt(3 * light[1:])]
    red = np.full((64, 64, 3), 255 * np.array(signal)).astype(np.uint8)
    (frame,) = Clip(write(tmp_path / "hdr.mov", [red], prepare=as_hlg))
    brightest, *others = frame.rgb()[32, 32].tolist()
    assert brightest > 120 and max(others) < 0.23 * brightest  # It is 0.36 in the signal.


def with_longer_sound(file, _):
    sound = file.add_stream("aac", 8000, layout="mono")
    silence = av.AudioFrame.from_ndarray(np.zeros((1, 48000), np.float32), "fltp", "mono")
    silence.sample_rate, silence.pts = 8000, 0
    file.mux([*sound.encode(silence), *sound.encode()])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("clip.mp4", {"movflags": "faststart"}),
        ("clip.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("clip.mkv", {}),
        ("clip.mkv", {"prepare": with_longer_sound}),
        ("clip.avi", {"codec": "mpeg4"}),
        ("clip.ts", {}),
        ("clip.h264", {}),
    ],
)
def test_a_cut_file_gives_the_vehicles_so_far_and_an_error(model, tmp_path, name, options):
    path = write(tmp_path / name, crossing(), **options)
    whole = Clip(path)
    assert [frame.time for frame in whole] == pytest.approx(np.arange(120) / RATE, abs=1e-3)
    assert whole.error is None
    with av.open(path) as file:
        key_frames = [p.pos + p.size // 2 for p in file.demux(video=0) if p.is_keyframe]
    path.write_bytes(path.read_bytes()[: key_frames[1]])
    *vehicles, last = carjax.track(model, path)
    assert [(v["first_frame"], 25 < v["last_frame"] < 32) for v in vehicles] == [(0, True)] * 2
    assert set(last) == {"video", "error"} and "cut short" in last["error"]


def test_memory_does_not_grow_with_the_length(model, tmp_path):
    def peak(laps):
        lap = [picture((BLUE, 20, 110), (RED, 6 * n - 70, 20)) for n in range(90)]
        clip = write(tmp_path / f"{laps}.mp4", lap * laps)
        tracemalloc.start()
        count = sum(1 for _ in carjax.track(model, clip))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert count == laps + 1
        return most

    assert peak(24) < peak(8) + 3e6  # The further sampled frames alone would be 18 MB.


def test_the_command_prints_and_draws(run, photos, tmp_path, cli):
    def on_its_side(_, stream):
        stream.set_display_rotation(90)

    pictures = [np.rot90(pixels, -1).copy() for pixels in crossing(40)]
    clip = write(tmp_path / "CLIP.MOV", pictures, prepare=on_its_side)
    predict = ("predict", "--run", run.workdir)
    status, output, _ = cli(*predict, "--json", "--draw", tmp_path / "drawn", clip, photos[0])
    red, green, photo = map(json.loads, output.splitlines())
    assert status == 0 and red["video"] == str(clip) and photo["image"] == str(photos[0])
    frames = list(Clip(Path(red["drawn"])))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(40) / RATE)
    drawn = frames[18].rgb().astype(int)  # Between two detections.
    assert drawn.shape == (HEIGHT, WIDTH, 3)
    yellow = (drawn[96:104, :, :2].min(-1) - drawn[96:104, :, 2] > 40).any(0)  # The lower edges.
    edges = np.flatnonzero(np.diff(yellow))
    assert edges == pytest.approx([41, 111, 209, 279], abs=3)
    rows = list(csv.DictReader(io.StringIO(cli(*predict, "--csv", clip)[1])))
    assert [(row["track"], row["last_frame"]) for row in rows] == [("1", "39"), ("2", "39")]
    assert rows[1]["make"] == green["make"]["label"]
    assert cli(*predict, clip)[1].count("0.0 to 1.3") == 2


def test_bad_files_get_their_reason_and_the_rest_go_on(run, tmp_path, cli):
    whole = write(tmp_path / "road.mp4", [picture()] * 20)
    (tmp_path / "words.mp4").write_text("words")
    (tmp_path / "no index.mp4").write_bytes(whole.read_bytes()[:800])
    unknown = whole.read_bytes().replace(b"avc1", b"what").replace(b"avcC", b"free")
    (tmp_path / "codec.mp4").write_bytes(unknown)
    with av.open(tmp_path / "sound.mp4", "w") as file:
        with_longer_sound(file, None)
    reasons = {"words": "not a video", "no index": "cut short", "sound": "no picture"}
    reasons |= {"codec": "no picture", "gone": "missing", "road": "no car"}
    files = [tmp_path / f"{name}.mp4" for name in reasons]
    status, output, errors = cli("predict", "--run", run.workdir, *files)
    assert status == 1 and "files that could not be used: 5" in errors
    for line, reason in zip(output.splitlines(), reasons.values(), strict=True):
        assert reason in line


def test_mistakes_are_refused_before_any_work(model, cli, monkeypatch):
    predict = ("predict", "--run", "nowhere", "clip.mp4")
    assert "Drop --no-detect" in cli(*predict, "--no-detect")[2]
    assert "0 to 1 second" in cli(*predict, "--detect-every", "5")[2]
    with pytest.raises(CarjaxError, match="other than the video"):
        carjax.track(model, "clip.mp4", draw="./clip.mp4")
    monkeypatch.setattr(extras, "find_spec", lambda module: None)
    assert 'pip install ".[video]"' in cli(*predict)[2]
