"""Lets a test run the hosts of a job as local processes, which meet on the loopback address."""

import os
import socket
import subprocess
import sys


def slurm_variables(nodes, tasks_per_node):
    """What `srun` sets for each task, and a free port for JAX's coordinator."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = {
        "SLURM_JOB_ID": "1",
        "SLURM_JOB_NUM_NODES": str(nodes),
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_NTASKS": str(nodes * tasks_per_node),
        "JAX_COORDINATOR_PORT": str(port),
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
    }
    return [
        job | {"SLURM_PROCID": str(task), "SLURM_LOCALID": str(task % tasks_per_node)}
        for task in range(nodes * tasks_per_node)
    ]


def start_host(script, variables, *arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.Popen(command, env=os.environ | variables, text=True, **pipes)


def ended(processes, seconds=300):
    """Waits for all the processes, and gives each one's status and output."""
    try:
        outputs = [process.communicate(timeout=seconds)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [(process.returncode, text) for process, text in zip(processes, outputs, strict=True)]
