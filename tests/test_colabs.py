import re

import nbformat
import pytest
from conftest import REPOSITORY
from nbclient import NotebookClient

import carjax
from carjax.config.defaults import DEFAULT_BACKBONE

NOTEBOOKS = sorted((REPOSITORY / "colabs").glob("*.ipynb"))


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    """One folder for all, so that they share their run as a user's would."""
    return tmp_path_factory.mktemp("colab")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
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
