"""python -m benchmarks.gpu checks a GPU, and prints one table to paste into a bug report.

It needs no data and no download. The races against timm need the `peers` extra. On a CPU it runs
with small networks.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path

from carjax.gpus import visible_gpus

CHECKS = ("machine", "main_job", "resuming", "arithmetic")
RACES = (
    "ViT-B/16 inference",
    "ViT-B/16 training",
    "Features from JPEG files",
    "ResNet-50 inference",
    "ResNet-50 training",
)
OK, FAILED, LEFT_OUT = "ok", "FAILED", "left out"


def row(check: str, result: str, details: object) -> str:
    text = " ".join(str(details).replace("|", "/").split())
    return f"| {check} | {result} | {text[:400]} |"


def run_together(groups: Sequence[Sequence[str]], scratch: Path, deadline: float) -> Iterator[str]:
    """Runs each group of checks in a process of its own, so that a crash or a hang costs only it.

    A process writes a check's rows to a file of that name when the check has finished.
    """
    variables = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    variables.setdefault("JAX_COMPILATION_CACHE_DIR", str(scratch / "compiled"))
    with ExitStack() as stack:
        processes = []
        for names in groups:
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.gpu_checks", scratch, *names],
                cwd=Path(__file__).parents[1],
                env=variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            stack.callback(_end, process)
            processes.append((names, process, log))
        for names, process, log in processes:
            try:
                status = process.wait(max(deadline - time.monotonic(), 0))
                log.seek(0)
                outcome = FAILED, f"The process ended with status {status}: {log.read()[-300:]}"
            except subprocess.TimeoutExpired:
                outcome = LEFT_OUT, "The time ran out. Raise --minutes."
            for name in names:
                file = result_file(scratch, name)
                yield from file.read_text().splitlines() if file.exists() else [row(name, *outcome)]


def result_file(scratch: Path, name: str) -> Path:
    return scratch / f"{name.replace('/', '')}.rows"


def _end(process: subprocess.Popen) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # With any processes that it started.
    process.wait()


def all_rows(scratch: Path, deadline: float) -> Iterator[str]:
    # A GPU's checks mostly wait for the compiler, so they run side by side. The races run alone.
    groups = [[name] for name in CHECKS] if visible_gpus() else [CHECKS]
    yield from run_together(groups, scratch, deadline)
    if find_spec("timm") and find_spec("torch"):
        yield from run_together([RACES], scratch, deadline)
    else:
        for name in RACES:
            yield row(name, LEFT_OUT, 'It needs PyTorch and timm: `pip install ".[peers]"`.')


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=7.9, help="the most that it may take")
    start = time.monotonic()
    deadline, rows = start + 60 * parser.parse_args(argv).minutes, []
    print("| Check | Result | Details |\n| --- | --- | --- |", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for line in all_rows(Path(scratch), deadline):
            rows.append(line)
            print(line, flush=True)
    print(row("Time", "", f"{time.monotonic() - start:.0f} s"))
    return int(any(f"| {FAILED} |" in line for line in rows))


if __name__ == "__main__":
    sys.exit(main())
