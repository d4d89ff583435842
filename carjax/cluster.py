"""A job's processes: how they find each other, divide the GPUs, and stop together."""

import itertools
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import jax
from jax._src.distributed import global_state
from jax.errors import JaxRuntimeError

from carjax import sigterm
from carjax.devices import all_gather, first_device, is_process_zero
from carjax.errors import CarjaxError
from carjax.gpus import visible_gpus
from carjax.progress import show_progress
from carjax.threads import core_count

log = logging.getLogger(__name__)

JOIN_SECONDS = 1800  # How much later than the others a host may start.
AGREEMENT_SECONDS = 10  # How long a host that has failed waits for the others to fail too.
POLL_SECONDS = 0.2
ABORT_KEY = "carjax/abort"
CORES_PER_GPU = 4  # With fewer, a GPU waits for its photos to be decoded.

_failures = itertools.count()
_in_job = threading.local()


def join(
    coordinator: str | None = None, num_processes: int | None = None, process_id: int | None = None
) -> None:
    """Joins the job's other processes. JAX finds whatever is None in Slurm's or MPI's variables."""
    # This service would take SIGTERM for itself, and then nothing would be saved.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator, num_processes, process_id, initialization_timeout=JOIN_SECONDS
        )
    except ValueError as error:
        raise CarjaxError(
            f"Could not join the other hosts ({error}). Under Slurm, start the command with srun."
            " Outside Slurm or MPI, give --coordinator, --num_processes and --process_id."
        ) from error
    # JAX has just chosen the one GPU with the task's local number, whatever else is allocated.
    visible = all_gather([gpu.uuid for gpu in visible_gpus()])
    if any(visible) and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        own = divide_gpus(visible)[global_state.process_id]
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))
    if first_device().platform == "gpu" and jax.process_count() > 1:
        # Hosts share the work of autotuning, so one that compiles would wait for one that does not.
        jax.config.update("jax_enable_compilation_cache", False)
    if not is_process_zero():
        logging.getLogger("carjax").setLevel(logging.ERROR)


def divide_gpus(visible: list[list[str]]) -> list[range]:
    """Returns each process's own GPUs, as indices into the list of those that it sees.

    Processes that see the same GPUs split them, and every process gets the same number.
    """
    for process, gpus in enumerate(visible):
        if len(gpus) < visible.count(gpus):
            raise CarjaxError(
                f"Process {process} has no GPU of its own: it sees {len(gpus)}, and so do"
                f" {visible.count(gpus) - 1} others. Start at most one process for each GPU."
            )
    each = min(len(gpus) // visible.count(gpus) for gpus in visible)
    total = len({uuid for gpus in visible for uuid in gpus})
    if (idle := total - each * len(visible)) and is_process_zero():
        log.warning(
            "%d of %d GPUs will be idle, since every process takes the same number."
            " Start one process for each GPU.",
            idle,
            total,
        )
    turns = [visible[:process].count(gpus) for process, gpus in enumerate(visible)]
    return [range(turn * each, (turn + 1) * each) for turn in turns]


@contextmanager
def supervised() -> Iterator[None]:
    """Runs a job: logs its devices, handles SIGTERM, and ends all hosts if one of them fails.

    An error that every host raises is raised as usual, so that a sweep can go on to its next point.
    """
    if getattr(_in_job, "active", False):
        with _failing_together():
            yield
        return
    show_progress()
    _in_job.active = True
    try:
        with sigterm.handled(), _watching_for_abort(), _failing_together():
            _log_devices()
            yield
    finally:
        _in_job.active = False


def _log_devices() -> None:
    device, hosts, cores = first_device(), jax.process_count(), core_count()
    where = f" on {hosts} hosts, each" if hosts > 1 else ","
    log.info(
        "Devices: %d x %s%s with %d cores.", jax.device_count(), device.device_kind, where, cores
    )
    nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
    if hosts < nodes:
        log.warning(
            "The Slurm job has %d nodes, and this run leaves %d of them idle. To use them all,"
            " start it with srun and --distributed.",
            nodes,
            nodes - hosts,
        )
    wanted = CORES_PER_GPU * jax.local_device_count()
    if device.platform == "gpu" and "SLURM_JOB_ID" in os.environ and cores < wanted:
        log.warning("The GPUs will wait for photos. Ask for --cpus-per-task=%d or more.", wanted)


@contextmanager
def _failing_together() -> Iterator[None]:
    try:
        yield
        all_gather(None)  # No host may leave while another can still fail.
    except BaseException as error:
        if global_state.num_processes > 1 and not _all_hosts_raised(error):
            _abort(error)
        raise


def _all_hosts_raised(error: BaseException) -> bool:
    """Whether every host fails with this same message, within a few seconds."""
    client: Any = global_state.client
    folder = f"carjax/failures/{next(_failures)}"
    client.key_value_set(f"{folder}/{global_state.process_id}", str(error))
    deadline = time.monotonic() + AGREEMENT_SECONDS
    while time.monotonic() < deadline:
        messages = [message for _, message in client.key_value_dir_get(folder)]
        if len(set(messages)) > 1 or len(messages) == global_state.num_processes:
            return len(set(messages)) == 1
        time.sleep(POLL_SECONDS)
    return False


def _abort(error: BaseException) -> NoReturn:
    """Tells every host's watching thread, this one's too, to end its process."""
    message = str(error)
    if not isinstance(error, CarjaxError | sigterm.Terminated):
        traceback.print_exception(error)
        message = f"{type(error).__name__}: {error}"
    client: Any = global_state.client
    with suppress(JaxRuntimeError):  # Another host was first, and its message stands.
        client.key_value_set(
            f"{ABORT_KEY}/message", f"process {global_state.process_id}: {message}"
        )
    time.sleep(3 * AGREEMENT_SECONDS)
    os._exit(1)


@contextmanager
def _watching_for_abort() -> Iterator[None]:
    """Ends this process when another host aborts, even if the main thread is in a collective."""
    client: Any = global_state.client
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(POLL_SECONDS):
            for _, message in client.key_value_dir_get(ABORT_KEY):
                print(f"carjax: error: {message}", file=sys.stderr, flush=True)
                with suppress(JaxRuntimeError):  # Process 0 serves the message until all have it.
                    client.wait_at_barrier(ABORT_KEY, 1000 * AGREEMENT_SECONDS)
                os._exit(1)

    if global_state.num_processes == 1:
        yield
        return
    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
