"""The manual's commands and Python run as they are written, on the tiny network."""

import re
import shlex
import shutil

import numpy as np
import pytest
from conftest import QUICK, REPOSITORY, SMALL, flags, small

import carjax
from carjax.cli.arguments import parse
from carjax.cli.configs import config_of
from carjax.config.checks import checked
from carjax.inference import predictor
from carjax.jobs.sweep import named_sweep
from carjax.models.detector import Detections

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
# These need a download, a cluster or minutes, and their own tests. Here they are only checked.
NOT_RUN = re.compile(
    r"--sweep|--grid|part_rcnn|runs/parts|resnet50|SHARDS|predict photo|my_config|--plugin"
    r"|model.projection|^serve|\.mp4|^export|shared_model|OWNER/NAME|runs/more|runs/student"
)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


def commands(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        line = line.replace("python launch.py", "carjax train").replace("$SLURM_ARRAY_TASK_ID", "0")
        if command := re.search(r"(?:^|&& )carjax (.*)", line):
            yield shlex.split(command[1], comments=True)


class WholePhoto:
    """Stands in for the detector, which would be downloaded."""

    key = "whole"

    def __init__(self, name, precision):
        pass

    @staticmethod
    def resize(photo, coarse):
        return None

    def __call__(self, photos, pixels):
        return [Detections(np.array([[0.0, 0, *photo.size]]), np.ones(1)) for photo in photos]


@pytest.fixture
def home(photos, sample, tmp_path, monkeypatch):
    """A folder with the files that the manual speaks of."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(predictor, "Detector", WholePhoto)
    (tmp_path / "photos").mkdir()
    for name, photo in zip(("photo", "first", "second", "photos/a"), photos, strict=False):
        shutil.copy(photo, f"{name}.jpg")
    rows = [f"{photo},{photo.parents[1].name}" for photo in photos[:100:3]]
    (tmp_path / "photos.csv").write_text("\n".join(["image,model", *rows]))
    (tmp_path / "my_photos").symlink_to(sample / "sv_data/image")
    (tmp_path / "configs").symlink_to(REPOSITORY / "configs")
    (tmp_path / "DIR").symlink_to(sample)


@pytest.mark.parametrize("page", [p for p in PAGES if any(commands(p))], ids=lambda p: p.stem)
def test_a_pages_commands(page, home, run, cli):
    shutil.copytree(run.workdir, "RUN")
    for words in commands(page):
        arguments = parse(words)
        if NOT_RUN.search(" ".join(words)):
            if "config" in arguments and "my_config" not in arguments.config:
                config = checked(config_of(arguments))
                if getattr(arguments, "sweep", None):
                    assert named_sweep(arguments.config, arguments.sweep, config)[0]
            continue
        if "--color-run" in words:
            words[words.index("--color-run") + 1] = str(carjax.train(small("color", QUICK)).workdir)
        verifies = {"verifier.enabled": "runs/mine" in words}
        status, _, errors = cli(*words, *flags(SMALL | QUICK | verifies) * (words[0] == "train"))
        assert status == 0, (words, errors)


def test_the_python_pages(home, run, monkeypatch):
    monkeypatch.setattr(carjax, "train", lambda *_: run)
    monkeypatch.setattr(carjax.Report, "write", lambda _: None)
    names = {}
    for page in ("python", "report"):
        exec("".join(blocks(REPOSITORY / f"docs/{page}.md", "python")), names)
    assert names["cars"][0]["name"]
    documented = "".join(page.read_text("utf-8") for page in PAGES)
    assert [name for name in carjax.__all__ if not re.search(rf"[`.]{name}\b", documented)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)(.+?)\)", page.read_text("utf-8"))
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
