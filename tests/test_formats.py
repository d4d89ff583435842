"""Every release must open these. An archive is never changed: a new format gets a new one.

Each holds tiny models of the drawn sample, a run stopped halfway, and what they gave at the time.
"""

import json
import shutil
from pathlib import Path

import jax
import pytest

import carjax
from carjax.migrations import FORMAT_VERSION

FORMATS = Path(__file__).with_name("formats")


@pytest.fixture(params=sorted(FORMATS.iterdir()), ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def assert_holds(found, expected):
    """A later release may add keys, but must keep these, with their values."""
    found = dict(jax.tree.leaves_with_path(found))
    for path, value in jax.tree.leaves_with_path(expected):
        if "runners_up" in str(path) and path[-1].key == "label":  # Format 1's was the full name.
            full_name = (*path[:-1], jax.tree_util.DictKey("name"))
            path = full_name if found.get(full_name) == value else path
        close = pytest.approx(value, rel=0.01, abs=0.01) if isinstance(value, float) else value
        assert found[path] == close, path


def test_the_current_format_has_an_archive():
    assert (FORMATS / f"{FORMAT_VERSION}.tar.xz").exists()


def test_saved_models_answer_as_they_did(expected):
    first, second = expected["photos"]
    model = carjax.load("classes", closed_set=True)
    assert_holds(model.predict(first, detect=False)["cars"], expected["classes"])
    assert_holds(model.verify(first, second, detect=False), expected["verdict"])
    assert_holds(carjax.load("parts", closed_set=True).predict(first)["cars"], expected["parts"])


def test_a_checkpoint_resumes_to_the_same_end(expected, caplog):
    config = carjax.load_config("custom")
    began = json.loads(Path("unfinished/identity.json").read_text())["config"]
    carjax.override(config, {p: v for p, v in began.items() if not isinstance(v, list)})
    carjax.train(carjax.override(config, expected["config"]), "unfinished")
    assert "resuming from step" in caplog.text
    losses = json.loads(Path("unfinished/metrics.json").read_text())["losses"]
    assert_holds(losses["Training"], expected["losses"])
