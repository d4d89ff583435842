"""The machine's NVIDIA GPUs as their driver lists them, whether or not JAX can use them."""

import os
import subprocess
from importlib import metadata
from typing import NamedTuple

QUERY = ("nvidia-smi", "--query-gpu=uuid,name,driver_version", "--format=csv,noheader")
QUERY_SECONDS = 30
OLDEST_DRIVER = 525  # For CUDA 12.


class Gpu(NamedTuple):
    uuid: str
    name: str
    driver: str


def visible_gpus() -> list[Gpu]:
    """Returns the GPUs that this process may use. There are none if the user chose the CPU."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return []
    try:
        listing = subprocess.check_output(QUERY, text=True, timeout=QUERY_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [line.split(", ") for line in listing.splitlines()]
    gpus = [Gpu(*row) for row in rows if len(row) == len(Gpu._fields)]
    if not gpus or "CUDA_VISIBLE_DEVICES" not in os.environ:
        return gpus
    chosen = []
    for entry in os.environ["CUDA_VISIBLE_DEVICES"].replace(" ", "").split(","):
        if entry.isdigit() and int(entry) < len(gpus):
            chosen.append(gpus[int(entry)])
        elif entry.startswith(("GPU-", "MIG-")):
            chosen.append(gpus[0]._replace(uuid=entry))
        else:  # CUDA too stops at the first entry that it does not know, such as -1.
            break
    return chosen


def how_to_enable(gpu: Gpu) -> str:
    """Returns the command that lets JAX use a GPU, given the driver and what is installed."""
    if gpu.driver[:3].isdigit() and int(gpu.driver[:3]) < OLDEST_DRIVER:
        return f"Its driver is {gpu.driver}. Install NVIDIA's driver {OLDEST_DRIVER} or later."
    version = _installed_version("jax")
    command = f'pip install "jax[cuda12]=={version}"'
    if _installed_version("jax-cuda13-plugin"):  # It leaves out V100s, and drivers before 580.
        command = f"pip uninstall -y jax-cuda13-plugin jax-cuda13-pjrt && {command}"
    elif _installed_version("jax-cuda12-plugin") == version:
        return f"Remove any other CUDA or cuDNN from LD_LIBRARY_PATH, and run: {command}"
    return f"To fix that, run: {command}"


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
