import importlib
import json
import re
import subprocess
import sys

import pytest
from conftest import QUICK, REPOSITORY, SMALL, finish, flags, launch, small
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import carjax


def test_the_manuals_own_backbone_head_and_source_train_and_predict(sample, photos, tmp_path):
    page = (REPOSITORY / "docs/extending.md").read_text()
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.S):
        (tmp_path / name).write_text(code)
    root = f"--config.data.root={sample}/sv_data/image"
    finish(
        launch(
            "--config",
            tmp_path / "my_config.py",
            root,
            "--config.train.epochs=1",
            "--workdir",
            tmp_path / "run",
        )
    )
    assert (
        "attributes/kilobytes/mae"
        in json.loads((tmp_path / "run/metrics.json").read_text())["metrics"]
    )
    command = [
        sys.executable,
        "-m",
        "carjax",
        "predict",
        "--run",
        "run",
        "--no-detect",
        "--json",
        photos[0],
    ]
    refused = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "--plugin" in refused.stderr
    (car,) = json.loads(subprocess.check_output([*command, "--plugin", "my_parts"], cwd=tmp_path))[
        "cars"
    ]
    assert car["attributes"]["kilobytes"]["value"] > 0


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    """The manual's loss, metric and head, imported as a user's modules are."""
    folder, page = (
        tmp_path_factory.mktemp("plugins"),
        (REPOSITORY / "docs/extending.md").read_text(),
    )
    sys.path.append(str(folder))
    for name, code in re.findall(
        r"```python\n# (my_loss|my_metric|my_head)\.py\n(.*?)```", page, re.S
    ):
        assert len(code.splitlines()) <= 30
        (folder / f"{name}.py").write_text(code)
        importlib.import_module(name)
    yield folder
    sys.path.remove(str(folder))


def test_a_loss_a_metric_and_a_head_reach_every_output(plugins, photos, tmp_path, cli):
    changes = SMALL | QUICK | {"eval.report": True, "model.frozen": "layer1_0", "train.epochs": 4}
    changes |= {"losses": "heads,contrastive", "loss.contrastive.temperature": 0.2}
    changes |= {"evaluators": "classification,neighbors", "heads.tree.kind": "mlp_tree"}
    command = ["train", "--config", "compcars", "--workdir", tmp_path, *flags(changes)]
    status, output, errors = cli(*command)
    assert status == 0, errors
    metrics = json.loads((tmp_path / "metrics.json").read_text())["metrics"]
    assert "val/neighbors/entropy" in metrics
    for shown in (output, (tmp_path / "report.html").read_text()):
        assert re.search(rf"neighbors/purity\D+{metrics['test/neighbors/purity']:.4f}", shown)
    logged = EventAccumulator(str(tmp_path)).Reload().Scalars("train/loss/contrastive")
    assert logged[-1].value < logged[0].value
    model = carjax.load(tmp_path)
    assert model.model.variables.heads["tree"]["first"].shape == (32, 256)
    assert model.predict(photos[0], detect=False)["cars"][0]["name"]

    assert "present code" not in cli(*command)[1]
    with (plugins / "my_loss.py").open("a") as file:
        file.write("# An edit.\n")
    assert "not made by the present code: my_loss changed" in cli(*command)[1]


@pytest.mark.parametrize(("metric", "descending"), [("entropy", False), ("purity", True)])
def test_a_sweep_ranks_a_plugins_metric_in_its_own_direction(
    plugins, tmp_path_factory, metric, descending
):
    config = small(changes=QUICK | {"evaluators": ["neighbors"], "data.val_fraction": 0.3})
    points, name = carjax.grid({"model.image_size": [16, 32]}), f"val/neighbors/{metric}"
    result = carjax.sweep(config, points, tmp_path_factory.getbasetemp() / "ranked", rank_by=name)
    assert result.table[name].n_unique() == 2
    assert result.table[name].is_sorted(descending=descending)
    assert "test/neighbors/entropy" in result._repr_html_()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"losses": ["heads", "contrastive"]}, "only the embeddings.*model.frozen=none"),
        ({"losses": ["heads", "absent"]}, "no loss called 'absent'.*--plugin"),
        ({"loss.contrastive.temperature": 1}, "until contrastive is added to losses"),
        ({"evaluators": ["neighbors"], "evaluator.neighbors.kk": 1}, "no setting kk. It has: k"),
    ],
)
def test_a_plugin_that_is_misconfigured_is_refused(plugins, tmp_path, changes, message):
    with pytest.raises(carjax.CarjaxError, match=message):
        carjax.train(small(changes=QUICK | changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()
