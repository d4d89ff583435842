"""The small form of a model, its card, its folder, and a stand-in for the Hub that serves it."""

import hashlib
import json
import re
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jax
import pytest
from checkpoint_files import write_siglip
from conftest import QUICK, small
from huggingface_hub import ModelCard, constants, get_hf_file_metadata
from safetensors.numpy import load_file

import carjax
from carjax.feature_store import checksum
from carjax.models.hub import repository_named_by
from carjax.models.saved import SavedModel


class HubHandler(BaseHTTPRequestHandler):
    """Serves the server's `root`/OWNER/NAME/FILE. A commit is a hash of a repository's files."""

    def do_HEAD(self):
        owner, name, _, revision, filename = (self.path.split("/") + [""] * 5)[1:6]
        repository = self.server.root / owner / name
        files = {file.name: file.read_bytes() for file in sorted(repository.glob("*"))}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        content = files.get(filename, b"") if revision in ("main", commit) else b""
        self.send_response(200 if content else 404)
        if not content:
            self.send_header("X-Error-Code", "EntryNotFound" if files else "RepoNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """The folder of the stand-in's repositories. It begins with one backbone, maker/siglip."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.root = tmp_path_factory.mktemp("hub")
    (server.root / "maker").mkdir()
    write_siglip(server.root / "maker/siglip")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    with pytest.MonkeyPatch.context() as patch:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", endpoint)
        patch.setattr(constants, "HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub_cache")))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        # A huge HF_HUB_ETAG_TIMEOUT in the environment overflows when the client connects.
        patch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        metadata = partial(get_hf_file_metadata, timeout=10)
        patch.setattr("huggingface_hub.get_hf_file_metadata", metadata)
        patch.setenv("NO_PROXY", "127.0.0.1")
        yield server.root
    server.shutdown()


@pytest.fixture(scope="module")
def trained(hub, sample, tmp_path_factory):
    """A run on the stand-in's backbone, and on photos in a folder with a telling name."""
    home = tmp_path_factory.mktemp("private")
    for folder in sorted((sample / "sv_data/image").iterdir())[:3]:
        shutil.copytree(folder, home / "private_photos" / folder.name)
    changes = {"model.backbone": "maker/siglip", "data.root": home / "private_photos"}
    return carjax.train(small("custom", QUICK | changes), home / "private_run")


def stored_stages(folder):
    names = load_file(folder / "weights.safetensors")
    return {name.split("/")[1] for name in names if name.startswith("backbone/")}


def assert_same_model(shared, run):
    assert checksum(SavedModel.load(Path(shared)).arrays()) == checksum(
        SavedModel.load(run).arrays()
    )


def assert_keeps_no_path(folder):
    for file in folder.iterdir():
        assert not re.search(rb"private|pytest-", file.read_bytes()), file


def test_a_shared_model_answers_from_a_folder_and_from_the_hub(trained, hub, photos, cli):
    folder = hub / "me/cars"
    assert cli("export", "--run", trained.workdir, "--format", "carjax", "--output", folder)[0] == 0
    assert stored_stages(folder) == set()
    assert_keeps_no_path(folder)
    original, downloaded = (
        cli("predict", "--run", run, "--no-detect", "--json", photos[0])[:2]
        for run in (trained.workdir, "me/cars")
    )
    assert original == downloaded and original[0] == 0
    for name in (folder, "hf://me/cars", "me/cars@main"):
        assert_same_model(name, trained.workdir)


def test_the_hubs_newest_version_is_used_and_kept_for_offline(trained, run, hub, monkeypatch):
    for version in (trained, run):
        carjax.export(version, hub / "me/changing", "carjax")
        assert_same_model("me/changing", version.workdir)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same_model("me/changing", run.workdir)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("maker/siglip", "is not a carjax model"),
        ("me/missing", "which is no folder here, from the Hugging Face Hub"),
        ("hf://cars", "hf://OWNER/NAME"),
    ],
)
def test_a_wrong_repository_is_reported(hub, name, message):
    with pytest.raises(carjax.CarjaxError, match=message):
        carjax.load(name)


def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("work").mkdir()
    for path in ("runs/mine", "work/typo", "mine", "a/b/c", "../mine", "/mine", "."):
        assert repository_named_by(Path(path)) is None
    assert repository_named_by(Path("hf://work/cars@v2")) == "work/cars@v2"


def test_tuned_stages_are_copied(trained, tmp_path):
    model = SavedModel.load(trained.workdir)
    weights = model.variables.backbone
    weights = weights | {"pool": jax.tree.map(lambda x: x + 1, weights["pool"])}
    replace(model, variables=model.variables._replace(backbone=weights)).save(tmp_path / "tuned")
    folder = carjax.export(tmp_path / "tuned", tmp_path / "shared", "carjax")
    assert stored_stages(folder) == {"pool"}
    assert_same_model(folder, tmp_path / "tuned")
    assert "there are no figures" in (folder / "README.md").read_text("utf-8")


def test_a_backbone_from_a_local_folder_is_copied_without_its_path(photos, tmp_path):
    options = {"backbone": str(write_siglip(tmp_path / "siglip")), "labels": ["Audi A4", "Audi A6"]}
    expected = carjax.load(**options).predict(photos[0], detect=False)
    folder = carjax.export(None, tmp_path / "shared", "carjax", **options)
    shutil.rmtree(tmp_path / "siglip")
    assert_keeps_no_path(folder)
    assert carjax.load(folder).predict(photos[0], detect=False) == expected


def test_the_card_has_the_data_the_figures_and_the_terms(trained, run, tmp_path):
    card = ModelCard.load(
        carjax.export(trained.workdir / "model", tmp_path, "carjax") / "README.md"
    )
    assert card.data.base_model == "maker/siglip"
    assert f"{trained.dataset['sizes']['test']} test" in card.text
    assert f"| {trained.metrics['test/model/top1']:.4f} |" in card.text
    assert "does not know the terms" in card.text
    assert (
        "knows no real cars" in (carjax.export(run, tmp_path, "carjax") / "README.md").read_text()
    )

    model = SavedModel.load(run.workdir)
    replace(model, trained_on=model.trained_on | {"synthetic": False}).save(tmp_path / ".real")
    card = ModelCard.load(carjax.export(tmp_path / ".real", tmp_path, "carjax") / "README.md")
    assert "non-commercial research only" in card.text


def test_only_an_unchanged_export_is_replaced(run, tmp_path, cli, monkeypatch):
    def export(output):
        return cli("export", "--run", run.workdir, "--format", "carjax", "--output", output)

    monkeypatch.chdir(tmp_path)
    Path(".gitattributes").write_text("mine")
    assert export(".")[0] == export(".")[0] == 0
    files = json.loads(Path("export.json").read_bytes())["files"]
    assert {file.name for file in tmp_path.iterdir()} == {*files, "export.json", ".gitattributes"}
    Path("README.md").write_text("My own terms")
    assert "README.md was edited since the last export" in export(".")[2]
    assert Path("README.md").read_text() == "My own terms"
    assert "model.json is no export's" in export(run.workdir / "model")[2]
    assert "README.md is a file" in export("README.md")[2]


def test_options_of_onnx_are_refused(run, tmp_path):
    with pytest.raises(carjax.CarjaxError, match="are for --format onnx"):
        carjax.export(run, tmp_path, "carjax", precision="int8")
