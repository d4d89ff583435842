"""`python tests/make_format_archive.py` writes the archive for a new format, before its release."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import carjax
from carjax.data.sources import sample_folder
from carjax.migrations import FORMAT_VERSION
from carjax.training.checkpoints import Checkpoints

FORMATS = Path(__file__).resolve().with_name("formats")
SMALL = {"model.backbone": "tiny", "train.epochs": 2, "eval.report": False}
HALFWAY = 6


def train(name, changes, workdir):
    return carjax.train(carjax.override(carjax.load_config(name), changes), workdir)


def rounded(weights):
    """Keeps few distinct values, so that the archive is small."""
    step = np.std(weights) or 1
    return (np.round(weights / step) * step + 0).astype(weights.dtype)


def write_archive(scratch):
    """It takes format 1's drawn photos, and the same settings for the unfinished run."""
    shutil.unpack_archive(FORMATS / "1.tar.xz", scratch / "first", filter="data")
    (folder := scratch / "archive").mkdir()
    os.chdir(folder)
    shutil.copytree(scratch / "first/photos", "photos")
    earlier = json.loads((scratch / "first/expected.json").read_text())
    parts = {"model.image_size": 32, "data.root": sample_folder() / "part_boxes"}
    for name, config, changes in (("classes", "compcars", {}), ("parts", "part_rcnn", parts)):
        saved = carjax.load(train(config, SMALL | changes, scratch / name)).model
        if saved.parts:
            detectors = jax.tree.map(rounded, saved.parts.arrays["detectors"])
            saved.parts.arrays["detectors"] = detectors
        saved.save(Path(name))
    (first, second), model = earlier["photos"], carjax.load("classes", closed_set=True)
    whole = train("custom", earlier["config"], scratch / "whole").workdir
    save = Checkpoints.save

    def save_and_stop(checkpoints, step, *state):
        save(checkpoints, step, *state)
        if step >= HALFWAY:
            raise KeyboardInterrupt

    with mock.patch.object(Checkpoints, "save", save_and_stop):
        try:
            train("custom", earlier["config"], "unfinished")
        except KeyboardInterrupt:
            for file in [*Path("unfinished").glob("events*"), *Path("unfinished").glob(".*")]:
                file.unlink()
    expected = earlier | {
        "classes": model.predict(first, detect=False)["cars"],
        "verdict": model.verify(first, second, detect=False),
        "parts": carjax.load("parts", closed_set=True).predict(first)["cars"],
        "losses": json.loads((whole / "metrics.json").read_text())["losses"]["Training"],
    }
    Path("expected.json").write_text(json.dumps(expected))
    shutil.make_archive(FORMATS / str(FORMAT_VERSION), "xztar", folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_archive(Path(scratch))
