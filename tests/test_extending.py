import json
import re
import subprocess
import sys

from conftest import REPOSITORY, finish, launch


def test_the_manuals_own_backbone_head_and_source_train_and_predict(sample, photos, tmp_path):
    page = (REPOSITORY / "docs/extending.md").read_text()
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.S):
        (tmp_path / name).write_text(code)
    root = f"--config.data.root={sample}/sv_data/image"
    finish(
        launch(
            "--config",
            tmp_path / "my_config.py",
            root,
            "--config.train.epochs=1",
            "--workdir",
            tmp_path / "run",
        )
    )
    assert (
        "attributes/kilobytes/mae"
        in json.loads((tmp_path / "run/metrics.json").read_text())["metrics"]
    )
    command = [
        sys.executable,
        "-m",
        "carjax",
        "predict",
        "--run",
        "run",
        "--no-detect",
        "--json",
        photos[0],
    ]
    refused = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "--plugin" in refused.stderr
    (car,) = json.loads(subprocess.check_output([*command, "--plugin", "my_parts"], cwd=tmp_path))[
        "cars"
    ]
    assert car["attributes"]["kilobytes"]["value"] > 0
