import json

import numpy as np
import polars as pl
import pytest
from checkpoint_files import write_siglip
from scipy.special import softmax

import carjax
from carjax import CarjaxError
from carjax.data.sources.car_names import parse_labels
from carjax.inference.catalog import load_catalog
from carjax.models.heads import Categorical
from carjax.models.scaler import Scaler
from carjax.models.text import TextTower
from carjax.training.head_init import best_prior_weight


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    return str(write_siglip(tmp_path_factory.mktemp("weights") / "siglip"))


def test_the_catalog_has_a_thousand_distinct_models():
    names = [f"{entry.make} {entry.model}".casefold() for entry in load_catalog()]
    assert len(set(names)) == len(names) >= 1000


def test_labels_as_people_type_them(tmp_path):
    lines = ["Land Rover Range Rover 2012", "", ' "Audi,  A4" ', "audi a4", "2019 Kia Rio"]
    text = "\ufeff" + "\r\n".join([*lines, "Peugeot 2008", "tractor"])
    (tmp_path / "labels.txt").write_bytes(text.encode())
    assert parse_labels(tmp_path / "labels.txt", {e.make for e in load_catalog()}) == [
        ("Land Rover", "Range Rover", "2012"),
        ("Audi", "A4", None),
        ("Kia", "Rio", "2019"),
        ("Peugeot", "2008", None),
        (None, "tractor", None),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "Name\nAudi A4 2012\nLand Rover Defender\n",
        "Our fleet;;\n\nYear;Brand;Model\n2012.0;Audi;A4\n;;\n;Land Rover;Defender\n",
        ",make,model,year,count\n0,Audi,A4,2012,7\n1,Land Rover,Defender,n/a,3\n",
    ],
)
def test_a_header_and_other_columns_are_no_labels(text, tmp_path):
    (tmp_path / "labels.csv").write_text(text)
    expected = [("Audi", "A4", "2012"), ("Land Rover", "Defender", None)]
    assert parse_labels(tmp_path / "labels.csv", {e.make for e in load_catalog()}) == expected


def test_answers_are_the_softmax_of_cosines_with_names_embedded_once(
    siglip, photos, cli, tmp_path, monkeypatch
):
    names = ["Audi A4", "Audi A6", "Rover Van"]
    (tmp_path / "names.txt").write_text("\n".join(names))
    options = ["--backbone", siglip, "--labels", tmp_path / "names.txt", "--precision", "float32"]
    options.append("--closed-set")
    (car,) = json.loads(cli("predict", *options, "--no-detect", "--json", photos[0])[1])["cars"]
    monkeypatch.setattr(TextTower, "_compute", None)
    model = carjax.load(backbone=siglip, labels=names, precision="float32", closed_set=True)
    texts = TextTower.of(model.model.network.backbone).embed(names)
    (features,) = model.embed(photos[0], detect=False)
    expected = softmax(np.exp(4) * texts @ features / np.linalg.norm(features))
    assert car["name"] == names[expected.argmax()]
    assert car["model"]["probability"] == pytest.approx(expected.max(), abs=1e-4)
    assert {"label", "probability"} <= set(car["color"]) & set(car["attributes"]["type"])


def test_a_backbone_without_a_text_tower_says_so():
    with pytest.raises(CarjaxError, match="no text tower"):
        carjax.load(backbone="tiny_vit")


def test_a_head_can_start_as_the_zero_shot_classifier():
    rng = np.random.default_rng(0)
    embeddings, kernel = rng.normal(1, 1, (200, 16)), rng.normal(size=(16, 3))
    for classes in (None, np.arange(200) % 3):
        scaler = Scaler.fitted(embeddings, classes)
        layer = scaler.equivalent_layer(kernel)
        outputs = scaler(embeddings) @ layer["kernel"] + layer["bias"]
        np.testing.assert_allclose(outputs, embeddings @ kernel, atol=1e-4)


@pytest.mark.parametrize(("meaningful", "share"), [(True, 0.4), (False, 0)])
def test_names_count_only_as_far_as_they_fit_the_photos(meaningful, share):
    embeddings = np.random.default_rng(0).normal(size=(300, 3))
    table = pl.DataFrame({"color": embeddings.argmax(1) if meaningful else np.arange(300) % 3})
    head = Categorical("color", ("0", "1", "2"))
    assert best_prior_weight(head, 10 * np.eye(3), 0.4, table, embeddings) == share


def test_eval_with_no_run_tests_zero_shot_on_the_datas_classes(siglip, photos, cli, tmp_path):
    names = ["Audi A4", "Audi A6", "Rover Van"] * 4
    table = pl.DataFrame({"image": list(map(str, photos[:600:50])), "name": names})
    makes, models = zip(*map(str.split, names), strict=True)
    table.select("image", make=pl.Series(makes), model=pl.Series(models)).write_csv(
        tmp_path / "t.csv"
    )
    options = [
        f"custom:backbone={siglip},eval.report=false",
        f"--config.data.root={tmp_path}/t.csv",
    ]
    assert cli("eval", "--config", *options, "--workdir", tmp_path / "eval")[0] == 0
    model = carjax.load(backbone=siglip, labels=names, closed_set=True)
    records = model.predict(table["image"], detect=False)
    expected = np.mean(
        [record["cars"][0]["name"] for record in records] == table["name"].to_numpy()
    )
    metrics = json.loads((tmp_path / "eval/metrics.json").read_text())["metrics"]
    assert metrics["test/model/top1"] == pytest.approx(expected)
