import logging

import pytest

from carjax.data.files import find_photos


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def found(root):
    return [path.removeprefix(f"{root}/") for path in find_photos(root)]


@pytest.fixture
def messages(caplog, monkeypatch):
    """Returns a function that gives what `find_photos` has logged."""
    log = logging.getLogger("carjax.data.files")
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    caplog.set_level(logging.INFO, log.name)
    return lambda: caplog.messages


def test_a_folder_is_read_in_order_without_its_litter_or_its_loops(tmp_path, messages):
    touch(tmp_path, "b/2.JPG", "b/._2.JPG", "a/Škoda.webp", "a/Thumbs.db", "__MACOSX/x.jpg")
    touch(tmp_path, ".DS_Store", "labels.csv", "README", "b/2.txt")
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert found(tmp_path) == ["a/Škoda.webp", "b/2.JPG"]
    assert messages() == []


def test_files_that_are_passed_over_are_counted_in_one_message(tmp_path, messages):
    photos = ["a.HIF", "a.heic", "a.heif", "a.jpe", "a.mpo"]
    touch(tmp_path, *photos, "a.dng", "b/b.DNG", "b/clip.mov")
    (tmp_path / "self").symlink_to("self")
    assert found(tmp_path) == photos
    (message,) = messages()
    assert message.endswith("2 .dng, 1 .mov, 1 with no suffix.")


def test_folders_that_carjax_wrote_are_skipped_unless_asked_for(tmp_path, messages):
    touch(tmp_path, "drawn/.carjax", "sweep/sweep.json", "mine/config.json")
    touch(tmp_path, "runs/1/identity.json", "runs/1/config.json")
    touch(tmp_path, *(f"{name}/a.png" for name in ("drawn", "sweep/1", "mine", "runs/1/figures")))
    assert found(tmp_path) == ["mine/a.png"]
    assert len(messages()) == 3
    assert found(tmp_path / "drawn") == ["a.png"]
