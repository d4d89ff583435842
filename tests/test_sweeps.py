import numpy as np
import polars as pl
import pytest
from checkpoint_files import write_siglip
from conftest import QUICK, SMALL, flags, small
from stanford_files import write_devkit

import carjax
from carjax.config.loading import SHIPPED, run_config_file
from carjax.config.recipes import RECIPES
from carjax.jobs.run_folder import Run
from carjax.jobs.sweep import named_sweep
from carjax.jobs.vote import vote
from carjax.models.registry import BACKBONES

CONFIGS = sorted(path.stem for path in SHIPPED.glob("*.py"))
TESTED_ELSEWHERE = ("part_rcnn", "cars196_retrieval", "distill")
SWEEPS = [
    (name, key[6:])
    for name in CONFIGS
    for key in run_config_file(name)
    if key.startswith("sweep_") and name not in TESTED_ELSEWHERE
]


@pytest.fixture(scope="module")
def shrunk(photos, sample, tmp_path_factory):
    write_devkit(devkit := tmp_path_factory.mktemp("data") / "devkit", photos)
    roots = {"stanford_cars": devkit, "custom": sample / "sv_data/image"}
    return lambda name, changes: small(
        name, QUICK | {"data.root": roots.get(name.split(":")[0])} | changes
    )


@pytest.mark.parametrize(
    "name",
    [
        *(name for name in CONFIGS if name not in TESTED_ELSEWHERE),
        *(f"{name}:recipe=paper" for name in ("compcars", "color", "stanford_cars")),
        "stanford_cars:recipe=bottlenecks",
    ],
)
def test_every_config_runs(name, shrunk, tmp_path):
    run = carjax.train(shrunk(name, {}), tmp_path)
    assert [
        value
        for key, value in run.metrics.items()
        if key.startswith("test/") and key.endswith("top5")
    ]


@pytest.mark.parametrize(
    ("name", "sweep"),
    [pytest.param(*s, marks=() if s[1] == "hierarchy" else pytest.mark.slow) for s in SWEEPS],
)
def test_every_sweep_runs(name, sweep, shrunk, tmp_path):
    verifying = {"verifier.enabled": True, "verifier.folds": 2} if "verif" in sweep else {}
    config = shrunk(name, verifying | ({"model.frozen": "none"} if sweep == "scratch" else {}))
    points, conclude = named_sweep(name, sweep, config)
    assert {point.get("model.backbone", "tiny") for point in points} <= set(BACKBONES)
    tiny = [point | {"model.backbone": "tiny"} for point in points if not point.get("seed")]
    result = carjax.sweep(config, tiny, tmp_path, conclude=conclude)
    assert result.failures == {}
    assert result.table.select(pl.col(r"^test/(model|color)/top1$")).null_count().row(0)[0] == 0
    if sweep == "parts":
        assert "vote" in result.table["data.part"]
    if sweep == "verifier":
        assert result.rank_by.endswith("/eer")
        assert result.table["verification/hard/svm/auc"].count() == 2


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_config_takes_every_recipe(recipe):
    assert {carjax.load_config(f"{name}:recipe={recipe}").recipe for name in CONFIGS} == {recipe}


def test_a_grid_survives_a_failure_skips_what_is_done_and_averages_seeds(cli, tmp_path):
    changes = flags(SMALL | QUICK | {"model.backbone": write_siglip(tmp_path / "siglip")})
    command = ["train", "--config", "compcars", *changes, "--workdir", tmp_path / "sweep"]
    command += ["--grid", "train.learning_rate=1e9,0.01", "--grid", "seed=0,1"]
    assert cli(*command, "--sweep_index", 3)[0] == 0
    status, output, errors = cli(*command)
    assert status == 1
    assert errors.count("already finished") == 1
    assert "seed=1 (--sweep_index 1) failed: Training diverged" in errors
    runs = [Run.read(file.parent) for file in tmp_path.glob("sweep/*/metrics.json")]
    figures = [run.metrics["test/year/ece"] for run in runs]
    (row,) = pl.read_csv(tmp_path / "sweep/sweep.csv").to_dicts()
    expected = [2, np.mean(figures), np.std(figures, ddof=1)]
    assert [row["seeds"], row["test/year/ece"], row["test/year/ece/std"]] == pytest.approx(expected)
    assert "±" in output
    assert (tmp_path / "sweep/sweep.png").read_bytes().startswith(b"\x89PNG")
    # A point keeps no frozen weights and no checkpoints, and still opens.
    assert not list(tmp_path.glob("sweep/*0.01*/checkpoints"))
    assert b"block_0" not in (runs[0].workdir / "model/weights.safetensors").read_bytes()
    assert carjax.load(runs[0]).model.variables.backbone["block_0"]


def test_a_typo_in_the_last_point_stops_the_sweep_before_the_first(tmp_path):
    with pytest.raises(carjax.CarjaxError, match="no field sed"):
        carjax.sweep(small(), [{"seed": 0}, {"sed": 1}], tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_vote_goes_to_the_majority_and_then_to_the_surer():
    def part(*answers):
        rows = [("M", "a", "M", model, probability) for model, probability in answers]
        return pl.DataFrame(
            rows,
            ["make", "model", "predicted_make", "predicted_model", "model_probability"],
            orient="row",
        )

    parts = [
        part(("a", 0.3), ("a", 0.9), ("a", 0.2)),
        part(("a", 0.3), ("b", 0.5), ("b", 0.5)),
        part(("b", 1.0), ("c", 0.5), ("b", 0.5), ("b", 1.0)),
    ]
    assert vote(parts)["test/model/top1"] == pytest.approx(2 / 3)
