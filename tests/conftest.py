import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

# Set before JAX is imported, and inherited by every process that a test starts.
SCRATCH = tempfile.TemporaryDirectory(prefix="carjax-tests-")
USER_CACHE = os.environ.get("CARJAX_CACHE", "")
os.environ["CARJAX_CACHE"] = f"{SCRATCH.name}/cache"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{SCRATCH.name}/compiled")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
# Many tests compare results exactly, or make several CPU devices. `benchmarks.gpu` checks a GPU.
os.environ["JAX_PLATFORMS"] = "cpu"

import carjax  # noqa: E402
from carjax.cli.main import main  # noqa: E402
from carjax.config import override  # noqa: E402
from carjax.data.sources import sample_folder  # noqa: E402

REPOSITORY = Path(__file__).parents[1]
SMALL = {"model.backbone": "tiny", "train.epochs": 2, "train.batch_size": 64, "eval.report": False}
SMALL["eval.calibration_folds"] = 0
NO_VERIFIER = {"verifier.enabled": False}
CLASSES_ONLY = NO_VERIFIER | {
    f"heads.{name}.weight": 0.0
    for name in ("max_speed", "displacement", "doors", "seats", "type", "viewpoint")
}
QUICK = CLASSES_ONLY | {"train.epochs": 1, "train.refit": False}


def pytest_configure(config):
    # The quick tests spend most of their time compiling, and this nearly halves it.
    if config.option.markexpr == "not slow":
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


def small(name="compcars", changes=None):
    """A shipped config, shrunk to the tiny untrained network."""
    return override(carjax.load_config(name), SMALL | (changes or {}))


def flags(changes):
    return [f"--config.{path}={value}" for path, value in changes.items()]


def launch(*arguments, environment=None):
    command = [sys.executable, REPOSITORY / "launch.py", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env=os.environ | (environment or {}), text=True, **pipes)


def finish(process):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0, output
    return output


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and gives its status, output and errors."""

    def run(*arguments):
        capsys.readouterr()
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def sample():
    return sample_folder()


@pytest.fixture(scope="session")
def photos(sample):
    return sorted((sample / "data/image").rglob("*.jpg"))


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A finished run on the drawn sample, with every head and a verifier."""
    config = small(changes={"train.epochs": 20, "train.learning_rate": 0.03, "eval.report": True})
    return carjax.train(config, tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="session")
def real():
    if not os.environ.get("CARJAX_TEST_DATA"):
        pytest.skip("CARJAX_TEST_DATA is unset")
    return Path(os.environ["CARJAX_TEST_DATA"])


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def lasting_cache(monkeypatch):
    """The user's own cache, so that slow tests embed the real photos only once."""
    monkeypatch.setenv("CARJAX_CACHE", USER_CACHE)
