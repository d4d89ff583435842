"""carjax replaces only what it wrote, and notices when that is damaged."""

import errno
import shutil

import numpy as np
import pytest
from conftest import QUICK, small

import carjax
from carjax import CarjaxError
from carjax.storage import atomic_write, create_once, remove_drafts, writing_to


@pytest.mark.parametrize(
    "name", ["trained_photos.npy", "submission.txt", "identity.json", "report.html"]
)
def test_a_run_replaces_no_file_of_the_users(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(CarjaxError, match=f"no carjax run, yet has a {name}"):
        carjax.train(small(changes=QUICK), tmp_path)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("name", ["report.html", "sweep.csv", "sweep.json", "sweep.png"])
def test_a_sweep_replaces_no_file_of_the_users(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(CarjaxError, match="no carjax sweep"):
        carjax.sweep(small(changes=QUICK), [{}], tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_embed_replaces_only_its_own_output_and_only_when_it_has_rows(run, photos, tmp_path, cli):
    command = [
        "embed",
        "--run",
        run.workdir,
        "--no-detect",
        "--output",
        output := tmp_path / "f.npy",
    ]
    np.save(output, np.ones(3))
    assert "--overwrite" in cli(*command, photos[0])[2]
    assert np.load(output).tolist() == [1, 1, 1]
    assert cli(*command, "--overwrite", photos[0])[0] == cli(*command, *photos[:2])[0] == 0
    for wrong in (["misspelt_folder", photos[0]], ["absent.jpg"]):
        assert cli(*command, *wrong)[0] == 1
        assert np.isfinite(np.load(output)).all(1).tolist() == [True, True]


def test_drawings_are_not_read_as_photos(run, photos, tmp_path, cli):
    shutil.copy(photos[0], tmp_path)
    command = ["predict", "--run", run.workdir, "--no-detect", "--json", tmp_path, "--draw"]
    for folder in (tmp_path / "drawn", tmp_path, tmp_path):
        assert len(cli(*command, folder)[1].splitlines()) == 1


def test_zeroed_weights_are_refused(run, tmp_path):
    file = shutil.copytree(run.workdir / "model", tmp_path / "model") / "weights.safetensors"
    content = file.read_bytes()
    file.write_bytes(content[:-5000] + bytes(4096) + content[-904:])
    with pytest.raises(CarjaxError, match="damaged, or belongs to another model"):
        carjax.load(tmp_path)


def test_a_full_disk_names_the_folder_and_leaves_the_earlier_file(tmp_path):
    (file := tmp_path / "a").write_text("earlier")
    for error in (OSError(errno.ENOSPC, ""), ValueError("Write failed: No space left on device")):
        with pytest.raises(CarjaxError, match=f"{tmp_path} is full"), atomic_write(file) as draft:
            draft.write_text("half")
            raise error
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
    with pytest.raises(CarjaxError, match="is full"), writing_to(tmp_path, 10**18):
        pass


def test_a_damaged_folder_of_the_cache_is_made_again(tmp_path):
    made = []

    def create(draft):
        made.append(draft.mkdir())
        (draft / "a").write_text("whole")

    for damage in (
        lambda _: None,
        lambda _: None,
        lambda file: file.write_text(""),
        lambda file: file.unlink(),
    ):
        create_once(tmp_path / "entry", create)
        assert (tmp_path / "entry/a").read_text() == "whole"
        damage(tmp_path / "entry/a")
    create_once(tmp_path / "entry", create)
    assert len(made) == 3


def test_only_carjaxs_own_drafts_are_cleared(tmp_path):
    for name in (".mine.partial", f".model.{'0' * 32}.partial"):
        (tmp_path / name).touch()
    remove_drafts(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [".mine.partial"]
