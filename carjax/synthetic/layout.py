"""Decides which photos the sample holds, and files them as CompCars does."""

from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from carjax.synthetic.body import build_car
from carjax.synthetic.closeups import PARTS, closeup
from carjax.synthetic.designs import MODELS, Model, Part, models_of
from carjax.synthetic.mesh import Color, Mesh
from carjax.synthetic.pairs import WebPhoto, pair_lists
from carjax.synthetic.parts import CocoFile, part_boxes
from carjax.synthetic.photos import AZIMUTH_OF_VIEWPOINT, PAINTS, surveillance_photo, web_photo
from carjax.synthetic.tables import write_cells, write_lines, write_misc

SEED = 2015
JPEG_QUALITY = 88

# Photos per model. Those of the web set cycle through both years and all five viewpoints.
CLASSIFICATION_PHOTOS = {"train": 40, "test": 10}
VERIFICATION_PHOTOS = 15
PHOTOS_WITH_PART_BOXES = {"train": 15, "test": 5}
CLOSEUPS_PER_PART = {"train": 3, "test": 2}
SURVEILLANCE_PHOTOS = {"train": 10, "test": 4}

SURVEILLANCE_MODELS = (9, 4, 22, 11, 1, 43, 10, 2)  # Web ids, in the order of surveillance ids.
# The real labels have gaps. These (model id, photo index) pairs occur only in training.
UNKNOWN_YEAR = {(1, 20), (10, 21)}
UNCERTAIN_VIEWPOINT = {(4, 23), (11, 24)}

Meshes = dict[tuple[Model, int], Mesh]


def draw_sample(folder: Path) -> None:
    """Writes `data`, `sv_data` and `part_boxes` in `folder`, with the same bytes each time."""
    meshes = {
        (model, year): build_car(model, facelift=year == model.years[1])
        for model in MODELS
        for year in model.years
    }
    web_rng, closeup_rng, surveillance_rng, part_rng = np.random.default_rng(SEED).spawn(4)
    write_misc(folder / "data/misc")
    _draw_web_set(folder / "data", meshes, web_rng)
    _draw_closeups(folder / "data", meshes, closeup_rng)
    _draw_surveillance(folder / "sv_data", meshes, surveillance_rng)
    _draw_part_boxes(folder / "part_boxes", meshes, part_rng)


def _draw_web_set(root: Path, meshes: Meshes, rng: np.random.Generator) -> None:
    """Writes the web photos of Parts I to III, with their lists and pairs."""

    def draw(part: Part, count: int) -> list[WebPhoto]:
        shots = product(models_of(part), range(count))
        return [_draw_web_photo(root, meshes, model, index, rng) for model, index in shots]

    lists = root / "train_test_split"
    for split, count in CLASSIFICATION_PHOTOS.items():
        write_lines(lists / f"classification/{split}.txt", [p.path for p in draw("I", count)])
    part_two = [photo.path for photo in draw("II", VERIFICATION_PHOTOS)]
    write_lines(lists / "verification/verification_train.txt", part_two)
    for difficulty, lines in pair_lists(draw("III", VERIFICATION_PHOTOS), rng).items():
        write_lines(lists / f"verification/verification_pairs_{difficulty}.txt", lines)


def _draw_web_photo(
    root: Path, meshes: Meshes, model: Model, index: int, rng: np.random.Generator
) -> WebPhoto:
    """Writes one web photo and its label file."""
    year, viewpoint = model.years[index % 2], index % len(AZIMUTH_OF_VIEWPOINT) + 1
    photo, box, _ = web_photo(meshes[model, year], viewpoint, _random_paint(rng), rng)
    year_folder = "unknown" if (model.id, index) in UNKNOWN_YEAR else year
    if (model.id, index) in UNCERTAIN_VIEWPOINT:
        viewpoint = -1
    path = _save(photo, root / "image", f"{model.make.id}/{model.id}/{year_folder}", rng)
    label = [str(viewpoint), "1", " ".join(map(str, box))]
    write_lines((root / "label" / path).with_suffix(".txt"), label)
    return WebPhoto(path, model, viewpoint)


def _draw_closeups(root: Path, meshes: Meshes, rng: np.random.Generator) -> None:
    """Writes the close-ups of the eight parts, and their lists."""
    for part, (split, count) in product(PARTS, CLOSEUPS_PER_PART.items()):
        paths = []
        for model, index in product(models_of("I"), range(count)):
            year = model.years[index % 2]
            photo = closeup(model, meshes[model, year], part, _random_paint(rng), rng)
            folder = f"{model.make.id}/{model.id}/{year}/{part}"
            paths.append(_save(photo, root / "part", folder, rng))
        write_lines(root / f"train_test_split/part/{split}_part_{part}.txt", paths)


def _draw_surveillance(root: Path, meshes: Meshes, rng: np.random.Generator) -> None:
    """Writes the surveillance photos, with their lists, colors and names."""
    by_id = {model.id: model for model in MODELS}
    models = [by_id[web_id] for web_id in SURVEILLANCE_MODELS]
    paints = list(PAINTS.values())
    colors: dict[str, np.integer] = {}
    for split, count in SURVEILLANCE_PHOTOS.items():
        paths = []
        for (sv_id, model), index in product(enumerate(models, 1), range(count)):
            color = rng.integers(len(paints))
            photo = surveillance_photo(meshes[model, model.years[index % 2]], paints[color], rng)
            paths.append(_save(photo, root / "image", str(sv_id), rng))
            colors[paths[-1]] = np.uint8(color)
        write_lines(root / f"{split}_surveillance.txt", paths)
    colors[next(iter(colors))] = np.int16(-1)  # Unrecognized.
    write_cells(root / "color_list.mat", color_list=sorted(colors.items()))
    names = [(model.make.name, model.name, np.uint16(model.id)) for model in models]
    write_cells(root / "sv_make_model_name.mat", sv_make_model_name=names)


def _draw_part_boxes(root: Path, meshes: Meshes, rng: np.random.Generator) -> None:
    """Writes photos with a COCO file of part boxes for each split."""
    for split, count in PHOTOS_WITH_PART_BOXES.items():
        listing = CocoFile()
        for model, index in product(models_of("I"), range(count)):
            year, viewpoint = model.years[index % 2], index % len(AZIMUTH_OF_VIEWPOINT) + 1
            car = meshes[model, year]
            photo, (x1, y1, x2, y2), camera = web_photo(car, viewpoint, _random_paint(rng), rng)
            image = {"file_name": _save(photo, root, split, rng), "year": year}
            listing.add(
                image | {"make": model.make.name, "model": model.name},
                {"car": [x1 - 1, y1 - 1, x2, y2], **part_boxes(car, camera)},
            )
        listing.write(root / f"{split}.json")


def _random_paint(rng: np.random.Generator) -> Color:
    return PAINTS[str(rng.choice(list(PAINTS)))]


def _save(photo: Image.Image, root: Path, folder: str, rng: np.random.Generator) -> str:
    """Saves a photo under a name of 14 hex digits, and returns its path below `root`."""
    path = f"{folder}/{rng.bytes(7).hex()}.jpg"
    (root / folder).mkdir(parents=True, exist_ok=True)
    photo.save(root / path, quality=JPEG_QUALITY)
    return path
