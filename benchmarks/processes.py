"""Times a Python module in a process of its own, from its start to its end."""

import os
import subprocess
import sys
import time
from typing import NamedTuple


class Timing(NamedTuple):
    seconds: float
    gigabytes: float  # The most memory that it held, on Linux.
    output: str


def timed(*arguments: object, **environment: object) -> Timing:
    command = [sys.executable, "-m", *map(str, arguments)]
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    start = time.perf_counter()
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return Timing(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9, output)
