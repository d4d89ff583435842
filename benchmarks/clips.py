"""Composes clips in which known cars cross and hide one another, and scores tracks on them."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from PIL import Image, ImageFilter

WIDTH, HEIGHT, RATE, CARS_IN_A_CLIP = 1280, 720, 30, 8


class Car(NamedTuple):
    photo: Path
    name: str
    cutout: Image.Image
    boxes: np.ndarray  # [frame, 4], which may lie outside the frame.


def compose(scenes: Path, split: str, seed: int, path: Path) -> list[Car]:
    """Writes a clip, and returns its cars. `scenes/labels.csv` gives photos, names and boxes.

    The `tuning` split has the even rows, and `test` the odd. Every other clip has a parked car,
    and every other pair a shaking camera.
    """
    with (scenes / "labels.csv").open() as file:
        rows = list(csv.DictReader(file))[split == "test" :: 2]
    random = np.random.default_rng([split == "test", seed])
    rows = [rows[(CARS_IN_A_CLIP * seed + n) % len(rows)] for n in range(CARS_IN_A_CLIP)]
    cutouts = [
        Image.open(scenes / row["image"])
        .convert("RGB")
        .crop([int(row[edge]) for edge in ("x1", "y1", "x2", "y2")])
        for row in rows
    ]
    boxes = np.array(list(_paths(cutouts, random, parked=seed % 2 == 1)))
    moving = boxes[seed % 2 :]
    in_view = ((moving[..., 2] > 0) & (moving[..., 0] < WIDTH)).any(0)
    boxes = boxes[:, : np.flatnonzero(in_view)[-1] + 2]
    phases = np.arange(boxes.shape[1])[:, None, None] / RATE * random.uniform(2, 12, (2, 3))
    shake = np.sin(phases).sum(-1) * 5 * (seed % 4 >= 2)
    boxes += np.tile(shake, 2)
    cars = [
        Car(scenes / row["image"], f"{row['make']} {row['model']} {row['year']}", cutout, own)
        for row, cutout, own in zip(rows, cutouts, boxes, strict=True)
    ]
    _write(cars, shake, random, path)
    return cars


def _paths(
    cutouts: list[Image.Image], random: np.random.Generator, parked: bool
) -> Iterator[np.ndarray]:
    """Yields each car's boxes, the farthest first. Two lanes run opposite ways, and overlap."""
    frames, direction = np.arange(60 * RATE), random.choice([-1, 1])
    lanes = [cutouts[parked:4], cutouts[4:]]
    if parked:
        x, height = random.uniform(300, 700), 300 * cutouts[0].height / cutouts[0].width
        yield np.tile([x, 400 - height, x + 300, 400], (len(frames), 1))
    for lane, widths, ground, way in zip(
        lanes, [(280, 360), (320, 420)], [450, 510], [direction, -direction], strict=True
    ):
        # A lane's cars speed up and slow down together, and grow or shrink as they go.
        speed = random.uniform(8, 18) * (1 + 0.3 * np.sin(frames / 40 + random.uniform(0, 6)))
        driven, growth = np.cumsum(speed) - 250, random.uniform(-0.25, 0.25)
        for cutout in lane:
            along = (driven / WIDTH).clip(0, 1) - 0.5
            width = random.uniform(*widths) * (1 + growth * along)
            x = driven if way > 0 else WIDTH - driven
            y = ground + random.uniform(-30, 30) + 200 * growth * along
            height = width * cutout.height / cutout.width
            yield np.stack([x - width / 2, y - height, x + width / 2, y], -1)
            driven = driven - random.uniform(650, 1000)


def _write(cars: list[Car], shake: np.ndarray, random: np.random.Generator, path: Path) -> None:
    margin = 20
    road = random.normal(110, 25, (HEIGHT + 2 * margin, WIDTH + 2 * margin, 1)).repeat(3, -1)
    road[:200] += (50, 80, 110)
    road = Image.fromarray(road.clip(0, 255).astype(np.uint8)).filter(ImageFilter.GaussianBlur(2))
    with av.open(path, "w") as clip:
        stream = clip.add_stream("h264", RATE, {"preset": "veryfast"}, width=WIDTH, height=HEIGHT)
        for n, (left, top) in enumerate((margin - shake).round()):
            frame = road.crop((left, top, left + WIDTH, top + HEIGHT))
            for car in cars:
                x1, y1, x2, y2 = car.boxes[n].round().astype(int).tolist()
                if x2 > 0 and x1 < WIDTH:
                    frame.paste(car.cutout.resize((x2 - x1, y2 - y1)), (x1, y1))
            clip.mux(stream.encode(av.VideoFrame.from_image(frame)))
        clip.mux(stream.encode())


def tracks_by_car(records: list[dict], cars: list[Car]) -> list[list[dict]]:
    """Gives each record to the car whose picture fills the most of its best box."""
    tracks: list[list[dict]] = [[] for _ in cars]
    for record in records:
        x1, y1, x2, y2 = map(round, record["box"])
        owners = _owners(cars, record["best_frame"])[y1:y2, x1:x2]
        if (owner := np.bincount(owners.ravel()).argmax()) < len(cars):
            tracks[owner].append(record)
    return tracks


def is_followed(car: int, cars: list[Car], record: dict) -> bool:
    """Tells whether a track lasts as long as its car is in plain view, and no longer than it could.

    A track that jumps from one car to another fails this.
    """
    boxes, frames = cars[car].boxes, np.arange(len(cars[car].boxes))
    in_frame = frames[(boxes[:, 2] > 0) & (boxes[:, 0] < WIDTH)]
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    plain = [n for n in in_frame if (_owners(cars, n) == car).sum() > 0.8 * areas[n]]
    first, last, slack = record["first_frame"], record["last_frame"], RATE / 2
    covers = not plain or (first <= plain[0] + slack and last >= plain[-1] - slack)
    return covers and first >= in_frame[0] and last <= in_frame[-1]


def _owners(cars: list[Car], frame: int) -> np.ndarray:
    """Returns the number of the car at each pixel, or the count of cars where there is none."""
    owners = np.full((HEIGHT, WIDTH), len(cars), np.uint8)
    for n, car in enumerate(cars):
        x1, y1, x2, y2 = car.boxes[frame].round().astype(int).clip(0)
        owners[y1:y2, x1:x2] = n
    return owners
