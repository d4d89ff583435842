"""A student learns from a teacher run, with labels or without."""

import shutil

import numpy as np
import pytest
from conftest import CLASSES_ONLY, small
from PIL import Image, ImageOps
from scipy.stats import entropy

import carjax
from carjax import CarjaxError
from carjax.training.losses.distillation import _kl_divergence


def test_the_divergence_is_scipys():
    wanted, given = np.random.default_rng(0).uniform(size=(2, 5, 7)).astype(np.float32)
    np.testing.assert_allclose(_kl_divergence(wanted, given), entropy(wanted, given, axis=1), 1e-4)


def test_a_student_with_no_labels_answers_as_its_teacher(run, photos, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for n, photo in enumerate(photos[::3]):
        shutil.copy(photo, folder / f"{n}.jpg")
    changes = {"data.source": "unlabelled", "data.root": folder, "train.teacher": run.workdir}
    changes |= {"train.epochs": 30, "train.learning_rate": 0.03, "heads.tree.prior": 0.0}
    student = carjax.train(small("custom", changes), tmp_path / "student")
    first, second = (
        [record["cars"][0]["name"] for record in carjax.load(each).predict(photos[1::12], False)]
        for each in (run, student)
    )
    assert len(set(first)) > 10
    assert np.mean(np.equal(first, second)) > 0.7


def test_unlabelled_photos_add_to_training_but_never_copy_a_held_out_one(run, photos, tmp_path):
    (folder := tmp_path / "more").mkdir()
    for n in range(5):
        noise = np.random.default_rng(n).integers(256, size=(6, 8, 3), dtype=np.uint8)
        Image.fromarray(noise).resize((160, 120)).save(folder / f"{n}.jpg")
    tested = carjax.load_table(small()).filter(split="test")["image"][0]
    ImageOps.mirror(Image.open(tested)).save(folder / "copy.jpg", quality=95)
    changes = {"data.unlabelled": folder, "train.teacher": run.workdir, "train.epochs": 1}
    changes |= {"recipe": "finetune", "model.backbone": "tiny"}
    logged = {}
    student = carjax.train(
        small(changes=CLASSES_ONLY | changes), tmp_path / "student", lambda _, m: logged.update(m)
    )
    assert student.dataset["sizes"]["train"] == run.dataset["sizes"]["train"] + 5
    assert any(name.endswith("distillation/features") for name in logged)


def test_unlabelled_photos_need_a_teacher(tmp_path):
    with pytest.raises(CarjaxError, match=r"Set train\.teacher"):
        carjax.train(small(changes={"data.unlabelled": tmp_path}), tmp_path / "run")
