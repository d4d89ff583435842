"""Finding the GPUs, dividing them, and stopping together. The GPUs are a fake `nvidia-smi`'s."""

import errno
import fcntl
import json
import logging
import os
import re
import subprocess
import sys
import time
from types import SimpleNamespace

import jax
import pytest
from conftest import REPOSITORY
from jax._src.clusters import ClusterEnv
from local_hosts import ended, slurm_variables, start_host

from carjax import CarjaxError, cluster, devices, gpus, storage

PRELUDE = """
import os, sys, time
import jax, numpy as np
from carjax import CarjaxError, cluster, devices, gpus
me = int(os.environ["SLURM_PROCID"])

def collective():
    mesh = devices.make_mesh()
    return float(jax.jit(jax.numpy.sum)(devices.shard(np.ones(1), mesh)))
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives the machine four GPUs that JAX cannot use, and returns a function to list them anew."""

    def with_driver(version):
        rows = "".join(f"GPU-{n}, Tesla T4, {version}\n" for n in range(4))
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{rows}'")
        (tmp_path / "nvidia-smi").chmod(0o755)

    with_driver("550.54.15")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    devices._warn_of_unused_gpu.cache_clear()
    return with_driver


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("carjax").addHandler(handler)
    yield messages
    logging.getLogger("carjax").removeHandler(handler)


@pytest.mark.parametrize(
    ("chosen", "uuids"),
    [("3,1", ["GPU-3", "GPU-1"]), ("GPU-2", ["GPU-2"]), ("0,-1,1", ["GPU-0"]), ("", [])],
)
def test_only_the_visible_gpus_count(machine, monkeypatch, chosen, uuids):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
    assert [gpu.uuid for gpu in gpus.visible_gpus()] == uuids


@pytest.mark.parametrize(
    ("driver", "installed", "fix"),
    [
        ("550.54.15", {}, 'run: pip install "jax[cuda12]==0.10.2"'),
        ("550.54.15", {"jax-cuda12-plugin": "0.7.2"}, 'run: pip install "jax[cuda12]==0.10.2"'),
        (
            "550.54.15",
            {"jax-cuda12-plugin": "0.10.2"},
            'PATH, and run: pip install "jax[cuda12]==0.10.2"',
        ),
        ("550.54.15", {"jax-cuda13-plugin": "0.10.2"}, 'pjrt && pip install "jax[cuda12]==0.10.2"'),
        ("470.82.01", {}, "driver 525 or later."),
    ],
)
def test_an_unused_gpu_is_named_once_with_its_fix(
    machine, monkeypatch, warnings, driver, installed, fix
):
    machine(driver)
    monkeypatch.setattr(gpus, "_installed_version", (installed | {"jax": "0.10.2"}).get)
    assert devices.first_device().platform == devices.first_device().platform == "cpu"
    (message,) = warnings
    assert "(Tesla T4) that JAX cannot use" in message
    assert message.endswith(fix)


def test_choosing_the_cpu_is_no_mistake(machine, monkeypatch, warnings):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    devices.first_device()
    assert warnings == []


def test_a_plugin_that_fails_to_start_is_a_message(machine, monkeypatch):
    def fail():
        raise RuntimeError("Unable to initialize backend 'cuda'.")

    monkeypatch.setattr(jax, "local_devices", fail)
    with pytest.raises(CarjaxError, match=r"Tesla T4: Unable to initialize.*pip install"):
        devices.first_device()


def test_the_manuals_slurm_script_uses_every_gpu(monkeypatch, warnings):
    scripts = re.findall(
        r"#!/bin/bash\n(.*?)```", (REPOSITORY / "docs/clusters.md").read_text(), re.S
    )
    job, array = (
        {k: int(v) for k, v in re.findall(r" --([\w-]+)=(\d+)(?=\s)", s)} for s in scripts
    )
    assert array["cpus-per-task"] >= cluster.CORES_PER_GPU * array["gpus"]
    assert re.search(r"srun .*\n.* --distributed", scripts[0])
    nodes, tasks, each = job["nodes"], job["ntasks-per-node"], job["gpus-per-node"]
    assert tasks * job["cpus-per-task"] >= cluster.CORES_PER_GPU * each

    detected = []
    for variables in slurm_variables(nodes, tasks):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        detected.append(ClusterEnv.auto_detect_unset_distributed_params(*[None] * 6))
    assert [(count, n) for _, count, n, _ in detected] == [(8, n) for n in range(8)]
    visible = [[f"{task // tasks}:{n}" for n in range(each)] for task in range(nodes * tasks)]
    divided = cluster.divide_gpus(visible)
    assert list(map(list, divided)) == [chosen for *_, chosen in detected]
    used = [seen[n] for seen, own in zip(visible, divided, strict=True) for n in own]
    assert len(set(used)) == len(used) == nodes * each
    assert warnings == []


@pytest.mark.parametrize(
    ("visible", "own", "idle"),
    [
        (["abcd", "efgh"], [[0, 1, 2, 3]] * 2, None),  # One task on each node.
        (["a", "b", "c"], [[0]] * 3, None),  # --gpus-per-task=1
        (["abcd", "efgh"] * 2, [[0, 1], [0, 1], [2, 3], [2, 3]], None),
        (["abcd"] * 3, [[0], [1], [2]], "1 of 4"),
        (["abcd", "ef"], [[0, 1]] * 2, "2 of 6"),
    ],
)
def test_processes_split_the_gpus_that_they_all_see(warnings, visible, own, idle):
    assert list(map(list, cluster.divide_gpus(list(map(list, visible))))) == own
    assert [text.split(" GPUs will be idle")[0] for text in warnings] == [idle] * bool(idle)


@pytest.mark.parametrize("visible", [["a", "a"], ["a", ""]])
def test_a_process_without_a_gpu_is_refused(visible):
    with pytest.raises(CarjaxError, match="no GPU of its own"):
        cluster.divide_gpus(list(map(list, visible)))


def test_idle_nodes_and_too_few_cores_are_pointed_out(monkeypatch, warnings):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "3")
    monkeypatch.setattr(cluster, "core_count", lambda: 1)
    gpu = SimpleNamespace(platform="gpu", device_kind="H100")
    monkeypatch.setattr(cluster, "first_device", lambda: gpu)
    with cluster.supervised():
        assert "leaves 2 of them idle" in warnings[0]
        assert "--cpus-per-task=4" in warnings[1]


def test_hosts_go_on_after_a_shared_error_and_all_end_on_a_lone_one(tmp_path):
    script = """
from pathlib import Path
from carjax.jobs.run_folder import locked
cluster.visible_gpus = lambda: [gpus.Gpu(f"GPU-{n}", "H100", "580") for n in range(4)]
cluster.join(os.environ["JAX_COORDINATOR_BIND_ADDRESS"], 2, me)
print("GPUs", jax.config.read("jax_cuda_visible_devices"), flush=True)

def caught(action):
    try:
        with cluster.supervised():
            action()
    except (CarjaxError, ZeroDivisionError) as error:
        print("Caught:", error, flush=True)

with cluster.supervised():
    caught(lambda: devices.on_process_zero(lambda: 1 / 0))
    caught(locked(Path(os.environ["FOLDER"], str(me))).__enter__)
    print(devices.on_any_host(np.arange(9) == 8 * me).nonzero()[0], collective(), flush=True)
    cluster.AGREEMENT_SECONDS = 2
    if me:
        raise CarjaxError("The disk is full.")
    collective()
"""
    hosts = [
        start_host(PRELUDE + script, task | {"FOLDER": str(tmp_path)})
        for task in slurm_variables(1, 2)
    ]
    for own, (status, output) in zip(("0,1", "2,3"), ended(hosts), strict=True):
        assert f"GPUs {own}\n" in output
        assert "Caught: division by zero" in output
        assert "Caught: The hosts do not share the workdir" in output
        assert "[0 8] 2.0" in output
        assert "carjax: error: process 1: The disk is full." in output
        assert status == 1


@pytest.mark.slow
def test_a_host_that_is_five_minutes_late_is_waited_for():
    """It is late to start, and then late again for its first collective."""
    script = """
cluster.join()
with cluster.supervised():
    time.sleep(45 * me)
    print("Sum:", collective())
"""
    first, second = slurm_variables(2, 1)
    hosts = [start_host(PRELUDE + script, first)]
    time.sleep(320)
    for status, output in ended([*hosts, start_host(PRELUDE + script, second)]):
        assert status == 0, output
        assert "Sum: 2.0" in output


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_mount_without_locks_gets_a_lease_that_lapses(tmp_path, monkeypatch, code):
    def unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(storage, "LEASE_SECONDS", 0.5)
    with storage.file_lock(tmp_path / "lock", blocking=False):
        held = (tmp_path / "lock.lease").read_text()
        with pytest.raises(TimeoutError), storage.file_lock(tmp_path / "lock", blocking=False):
            pass
    # What a launch leaves when it is killed, on a machine whose processes cannot be seen from here.
    (tmp_path / "lock.lease").write_text(held)
    with storage.file_lock(tmp_path / "lock", blocking=False):
        assert (tmp_path / "lock.lease").read_text() != held


def test_a_model_in_a_forked_worker_raises(run, photos):
    script = """
import json, multiprocessing, sys
import carjax

def ask(_):
    calls = [lambda: model.predict(photo, detect=False), lambda: model.classify(row)]
    messages = []
    for call in [*calls, lambda: carjax.load(folder).predict(photo, detect=False)]:
        try:
            call()
        except carjax.CarjaxError as error:
            messages.append(str(error))
    return messages

_, folder, photo = sys.argv
model = carjax.load(folder)
row = model.embed(photo, detect=False)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(json.dumps(pool.apply_async(ask, [0]).get(60)))
"""
    output = subprocess.check_output([sys.executable, "-c", script, run.workdir, photos[0]])
    assert ['get_context("spawn")' in message for message in json.loads(output)] == [True] * 3
