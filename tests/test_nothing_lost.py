import signal
import time

import jax
import numpy as np
import pytest
from conftest import SMALL, finish, flags, launch, small
from local_hosts import ended, slurm_variables, start_host

import carjax
from carjax import CarjaxError
from carjax.jobs.run_folder import Run
from carjax.training.checkpoints import Checkpoints

# A cached prefix under a tuned top with batch statistics, so that all of it is shared out.
TUNED = {
    "model.frozen": "stem",
    "augment.flip": True,
    "train.optimizer": "sgd",
    "train.refit": False,
}
TUNED |= {"train.epochs": 3, "eval.every": 3, "verifier.pca_sizes": "8"}
# Runs a command twice. The first time, process 1 alone gets SIGTERM during its fourth step.
PREEMPTED = """
import os, signal, sys
from unittest import mock
from carjax.cli.main import main
from carjax.training.trainer import PhaseSetup

def run(setup, state, run=PhaseSetup.run):
    for count, result in enumerate(run(setup, state), 1):
        if count == 4 and os.environ["SLURM_PROCID"] == "1":
            signal.raise_signal(signal.SIGTERM)
        yield result

with mock.patch.object(PhaseSetup, "run", run):
    print("Status", main([*sys.argv[1:], "--distributed"]), flush=True)
sys.exit(main(sys.argv[1:]))
"""


def start(folder, *extra, devices=1, sample=None):
    environment = {"JAX_NUM_CPU_DEVICES": str(devices), "CARJAX_CACHE": str(folder / "cache")}
    changes = flags(SMALL | TUNED | {"data.root": sample})
    return launch(
        "--config",
        "compcars",
        "--workdir",
        folder / "run",
        *changes,
        *extra,
        environment=environment,
    )


def assert_same_results(folder, expected, tolerance):
    actual = Run.read(folder / "run")
    arrays = [jax.tree.leaves(carjax.load(run).model.variables) for run in (actual, expected)]
    for ours, theirs in zip(*arrays, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance)
    assert actual.metrics == pytest.approx(expected.metrics, abs=100 * tolerance)


def wait_for(process, folder, pattern):
    while not any(folder.glob(pattern)):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.002)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return carjax.train(small(changes=TUNED), tmp_path_factory.mktemp("unbroken"))


def test_killed_while_caching_saving_and_mid_epoch(tmp_path, unbroken, sample, cli):
    often = "--config.train.checkpoint_minutes=0"
    for moment in ("cache/features/*/*.npz", "run/checkpoints/3*tmp*", "run/checkpoints/7"):
        process = start(tmp_path, often, sample=sample)
        wait_for(process, tmp_path, moment)
        process.kill()
        process.communicate()
        assert not (tmp_path / "run/metrics.json").exists()
    assert "resuming from step 7" in finish(start(tmp_path, sample=sample))
    assert_same_results(tmp_path, unbroken, 0)


def test_four_devices_agree_with_one_and_a_second_launch_is_refused(tmp_path, unbroken, sample):
    process = start(tmp_path, devices=4, sample=sample)
    wait_for(process, tmp_path, "run/config.json")
    with pytest.raises(CarjaxError, match="already running"):
        carjax.train(small(changes=TUNED), tmp_path / "run")
    finish(process)
    assert_same_results(tmp_path, unbroken, 1e-4)
    # Its checkpoint, from four devices, then opens on this process's one, in another place.
    (tmp_path / "moved").mkdir()
    moved = (tmp_path / "run").rename(tmp_path / "moved/run")
    (moved / "metrics.json").unlink()
    carjax.train(small(changes=TUNED), moved)
    assert_same_results(moved.parent, unbroken, 1e-4)


def test_sigterm_saves_the_step_in_progress(tmp_path, unbroken):
    def terminate(step, metrics):
        signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit) as raised:
        carjax.train(small(changes=TUNED), tmp_path / "run", terminate)
    assert raised.value.code == 143
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    # The first step's loss is logged during the second.
    assert Checkpoints(tmp_path / "run/checkpoints").step in (2, 3)
    carjax.train(small(changes=TUNED), tmp_path / "run")
    assert_same_results(tmp_path, unbroken, 0)


def test_two_hosts_save_on_sigterm_and_resume_to_agree_with_one(tmp_path, unbroken, sample):
    command = ["train", "--config", "compcars", "--workdir", tmp_path / "run"]
    command += flags(SMALL | TUNED | {"data.root": sample})
    hosts = [
        start_host(PREEMPTED, task | {"CARJAX_CACHE": str(tmp_path / f"cache{n}")}, *command)
        for n, task in enumerate(slurm_variables(nodes=2, tasks_per_node=1))
    ]
    results = ended(hosts)
    for status, output in results:
        assert status == 0, output
        assert "Status 143" in output
    for message in ("Devices: 2 x cpu on 2 hosts", "Saved step 4.", "resuming from step 4"):
        assert message in results[0][1]
    assert_same_results(tmp_path, unbroken, 1e-4)


def test_a_run_that_diverges_stops_and_keeps_its_last_good_checkpoint(tmp_path):
    changes = {
        "train.optimizer": "sgd",
        "train.learning_rate": 0.4,
        "train.warmup": 0.5,
        "train.epochs": 10,
    }
    changes |= {"train.checkpoint_minutes": 0.0, "verifier.enabled": False}
    with pytest.raises(
        CarjaxError, match=r"diverged.*checkpoint, of step (\d+), is kept"
    ) as raised:
        carjax.train(small(changes=changes), tmp_path)
    assert f"of step {Checkpoints(tmp_path / 'checkpoints').step}," in str(raised.value)
    assert not (tmp_path / "metrics.json").exists()
