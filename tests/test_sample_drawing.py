from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from PIL import Image
from scipy.io import loadmat

from carjax.synthetic import draw_sample
from carjax.synthetic.body import build_car
from carjax.synthetic.designs import models_of
from carjax.synthetic.photos import AZIMUTH_OF_VIEWPOINT, PAINTS, WEB_SIZE
from carjax.synthetic.render import SUPERSAMPLING, Camera, draw_mesh


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drawn")
    draw_sample(folder)
    return folder


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def listed(folder, name):
    return (folder / "data/train_test_split" / f"{name}.txt").read_text().splitlines()


def pairs(folder, difficulty):
    lines = listed(folder, f"verification/verification_pairs_{difficulty}")
    return [line.split() for line in lines]


def label(folder, path):
    text = (folder / "data/label" / path).with_suffix(".txt").read_text()
    viewpoint, _, *box = map(int, text.split())
    return viewpoint, box


def make_of(path):
    return path.split("/")[0]


def model_of(path):
    return path.split("/")[1]


def test_drawing_twice_gives_the_same_bytes(drawn, tmp_path):
    draw_sample(tmp_path)
    assert contents(tmp_path) == contents(drawn)


def test_parts_share_makes_but_no_model(drawn):
    parts = [
        listed(drawn, "classification/train") + listed(drawn, "classification/test"),
        listed(drawn, "verification/verification_train"),
        [path for a, b, _ in pairs(drawn, "medium") for path in (a, b)],
    ]
    for first, second in combinations(parts, 2):
        assert set(map(model_of, first)).isdisjoint(map(model_of, second))
        assert set(map(make_of, first)) == set(map(make_of, second))


@pytest.mark.parametrize("difficulty", ["easy", "medium", "hard"])
def test_pairs_are_distinct_and_positives_come_first(drawn, difficulty):
    rows = pairs(drawn, difficulty)
    assert [same for _, _, same in rows] == ["1"] * 120 + ["0"] * 120
    assert all((model_of(a) == model_of(b)) == (same == "1") for a, b, same in rows)
    assert len({frozenset((a, b)) for a, b, _ in rows if a != b}) == len(rows)


def test_easy_pairs_share_a_viewpoint_and_hard_pairs_a_make(drawn):
    assert all(label(drawn, a)[0] == label(drawn, b)[0] for a, b, _ in pairs(drawn, "easy"))
    assert all(make_of(a) == make_of(b) for a, b, _ in pairs(drawn, "hard"))
    assert pairs(drawn, "hard")[:120] == pairs(drawn, "medium")[:120]


def test_only_training_photos_lack_a_year_or_a_viewpoint(drawn):
    for split, gaps in (("train", 2), ("test", 0)):
        paths = listed(drawn, f"classification/{split}")
        assert sum("/unknown/" in path for path in paths) == gaps
        assert sum(label(drawn, path)[0] == -1 for path in paths) == gaps


def test_every_web_photo_has_a_box_inside_it(drawn):
    images = drawn / "data/image"
    paths = [path.relative_to(images) for path in images.rglob("*.jpg")]
    assert len(paths) == 760
    for path in paths:
        _, (x1, y1, x2, y2) = label(drawn, path)
        assert 1 <= x1 < x2 <= WEB_SIZE[0] and 1 <= y1 < y2 <= WEB_SIZE[1]


@pytest.mark.parametrize("azimuth", AZIMUTH_OF_VIEWPOINT.values())
def test_the_box_is_tight_around_the_car(azimuth):
    for model in models_of("I"):
        car = build_car(model, facelift=False)
        camera = Camera.orbiting(azimuth, 12).framing(car.points, WEB_SIZE, 0.8, np.full(2, 0.5))
        canvas = Image.new("RGB", [SUPERSAMPLING * side for side in WEB_SIZE])
        x1, y1, x2, y2 = draw_mesh(canvas, car, camera, PAINTS["red"])
        assert canvas.reduce(SUPERSAMPLING).getbbox() == (x1 - 1, y1 - 1, x2, y2)


def test_names_and_attributes_cover_exactly_the_drawn_models(drawn):
    drawn_ids = {int(folder.name) for folder in (drawn / "data/image").glob("*/*")}
    names = loadmat(drawn / "data/misc/make_model_name.mat")["model_names"][:, 0]
    assert {i for i, name in enumerate(names, 1) if name.size} == drawn_ids
    assert len(names) > len(drawn_ids)
    table = np.loadtxt(drawn / "data/misc/attributes.txt", skiprows=1)
    assert set(table[:, 0]) == drawn_ids
    assert Counter((table == 0).sum(1).tolist()) == {0: 30, 1: 1, 5: 1}


def test_every_model_has_close_ups_of_every_part(drawn):
    models = set(map(model_of, listed(drawn, "classification/train")))
    for part in range(1, 9):
        for split, count in (("train", 3), ("test", 2)):
            paths = listed(drawn, f"part/{split}_part_{part}")
            assert Counter(map(model_of, paths)) == dict.fromkeys(models, count)
            assert all((drawn / "data/part" / path).is_file() for path in paths)


def test_surveillance_colors_match_the_paint(drawn):
    root = drawn / "sv_data"
    rows = loadmat(root / "color_list.mat")["color_list"]
    colors = {path.item(): color.item() for path, color in rows}
    lists = [(root / f"{split}_surveillance.txt").read_text() for split in ("train", "test")]
    assert sorted(colors) == sorted("".join(lists).split())
    assert list(colors.values()).count(-1) == 1

    def mean_color(name):
        paths = [path for path, color in colors.items() if color == list(PAINTS).index(name)]
        return np.mean([np.mean(Image.open(root / "image" / path), (0, 1)) for path in paths], 0)

    assert [mean_color(name).argmax() for name in ("red", "green", "blue")] == [0, 1, 2]
