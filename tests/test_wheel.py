import os
import subprocess
import sys

import pytest
from conftest import QUICK, REPOSITORY, SMALL, flags


@pytest.mark.slow
def test_an_installed_wheel_trains_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=REPOSITORY,
        check=True,
    )
    subprocess.run(
        [
            *pip,
            "install",
            "--no-deps",
            "--no-index",
            "--target",
            tmp_path / "site",
            *tmp_path.glob("*.whl"),
        ],
        check=True,
    )
    outside = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        "text": True,
    }
    code = "from carjax.config.loading import SHIPPED; print(SHIPPED)"
    assert subprocess.check_output([sys.executable, "-c", code], **outside).startswith(
        str(tmp_path)
    )
    assert (tmp_path / "site/carjax/inference/catalog.toml").exists()
    settings = SMALL | QUICK | {"eval.report": True}
    command = [tmp_path / "site/bin/carjax", "train", "--config", "compcars", *flags(settings)]
    assert "top-1" in subprocess.check_output(command, **outside)
    assert len(list(tmp_path.glob("runs/compcars-*/report.html"))) == 1
