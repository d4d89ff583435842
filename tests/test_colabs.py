import re
import shutil
import sys
from types import SimpleNamespace

import nbformat
import pytest
from conftest import REPOSITORY
from IPython.core.inputtransformer2 import TransformerManager
from nbclient import NotebookClient

import carjax
from carjax.config.defaults import DEFAULT_BACKBONE

NOTEBOOKS = sorted((REPOSITORY / "colabs").glob("*.ipynb"))


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    """One folder for all, so that they share their run as a user's would."""
    return tmp_path_factory.mktemp("colab")


@pytest.mark.parametrize(
    "path",
    [pytest.param(p, marks=pytest.mark.slow if "ablation" in p.stem else ()) for p in NOTEBOOKS],
    ids=lambda path: path.stem,
)
def test_a_notebook_runs_on_the_public_api_and_shows_tables_and_pictures(path, runtime, sample):
    notebook = nbformat.read(path, 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in code)
    source = "\n".join(cell.source for cell in code)
    assert "from carjax" not in source
    assert set(re.findall(r"\bcarjax\.(\w+)", source)) <= set(carjax.__all__)
    for cell in code:
        cell.source = cell.source.replace(DEFAULT_BACKBONE, "tiny")
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": runtime}}).execute()
    shown = [output.data for cell in code for output in cell.outputs if "data" in output]
    assert all({"text/html", "image/png"} & set(data) for data in shown)
    assert any("<table" in data.get("text/html", "") for data in shown)
    assert any("image/png" in data or "<img" in data["text/html"] for data in shown)


@pytest.mark.parametrize("cuda", ["cuda12", "cuda13"])
@pytest.mark.parametrize(
    ("gpu", "last_command"),
    [
        (True, 'install --quiet "." "jax[{0}]"'),
        (False, "uninstall --quiet --yes jax-{0}-plugin jax-{0}-pjrt"),
    ],
)
def test_installing_on_colab_leaves_no_outdated_plugin(
    monkeypatch, tmp_path, cuda, gpu, last_command
):
    (tmp_path / f"jax_{cuda}_plugin").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    cells = [cell for path in NOTEBOOKS for cell in nbformat.read(path, 4).cells]
    (source,) = {cell.source for cell in cells if "%pip" in cell.source}
    monkeypatch.setattr(shutil, "which", lambda name: gpu)
    monkeypatch.setitem(sys.modules, "google.colab", None)
    commands = []
    shell = SimpleNamespace(run_line_magic=lambda name, line: commands.append(line))
    source = TransformerManager().transform_cell(source.replace('SOURCE = ""', 'SOURCE = "."'))
    exec(source, variables := {"get_ipython": lambda: shell})
    assert commands[-1].format_map(variables) == last_command.format(cuda)
