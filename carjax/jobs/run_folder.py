"""A run's folder: its name, its lock, and the check that it is launched again unchanged."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from ml_collections import ConfigDict

from carjax.config.overrides import flattened
from carjax.devices import on_process_zero
from carjax.errors import CarjaxError
from carjax.report.page import fragment
from carjax.report.tables import result_tables
from carjax.storage import fingerprint, read_json, remove_drafts, write_json

CONFIG, IDENTITY, METRICS = "config.json", "identity.json", "metrics.json"
TRAINED_PHOTOS = "trained_photos.npy"  # Their digests, so that no later test includes them.
REPORT = "report.html"
OUTPUTS = (
    CONFIG,
    METRICS,
    REPORT,
    "model",
    "checkpoints",
    "predictions.csv",
    "evidence",
    "figures",
)
# What these name is compared by its content instead.
PATH_FIELDS = ("data.root", "data.split_lists", "data.exclude", "model.backbone", "init_from")
# These change how the work is done, and not its result.
MACHINE_FIELDS = ("data.workers", "eval.batch_size", "eval.report", "train.checkpoint_minutes")


@dataclass(frozen=True)
class Run:
    """A finished run. It can be given wherever its folder can."""

    workdir: Path
    dataset: dict[str, Any]
    metrics: dict[str, float]

    @classmethod
    def read(cls, workdir: Path) -> Self:
        if not (workdir / METRICS).is_file():
            raise CarjaxError(f"{workdir} is not a finished run: it has no {METRICS}.")
        saved = read_json(workdir / METRICS)
        return cls(workdir, saved["dataset"], saved["metrics"])

    def __fspath__(self) -> str:
        return str(self.workdir)

    def _repr_html_(self) -> str:
        return fragment("tables", result_tables(self.metrics))


def default_workdir(config: ConfigDict, *suffixes: str) -> Path:
    fields = {path: v for path, v in flattened(config).items() if path not in MACHINE_FIELDS}
    return Path("runs", "-".join([config.name, *suffixes, fingerprint(fields)[:8]]))


@contextmanager
def locked(workdir: Path) -> Iterator[None]:
    """The operating system holds the lock, so it ends with the process, however that ends."""

    def acquire() -> None:
        try:
            workdir.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(workdir / ".lock", blocking=False))
        except Timeout as error:
            raise CarjaxError(
                f"Another launch is already running in {workdir}. Use another --workdir, or wait."
            ) from error
        remove_drafts(workdir)

    with ExitStack() as stack:
        on_process_zero(acquire)
        yield


def claim(workdir: Path, config: ConfigDict, identity: dict[str, str], precision: str) -> str:
    """Records a new run, or refuses a launch that differs from the one that began here.

    Returns the precision that the run began at, which it keeps on other hardware.
    """
    on_process_zero(lambda: _claim(workdir, config, identity, precision))
    return read_json(workdir / IDENTITY)["precision"]


def _claim(workdir: Path, config: ConfigDict, identity: dict[str, str], precision: str) -> None:
    if not (workdir / IDENTITY).exists():
        if taken := [name for name in OUTPUTS if (workdir / name).exists()]:
            raise CarjaxError(
                f"{workdir} is no carjax run, yet has a {taken[0]}. Use another --workdir."
            )
        fields = _compared(config)
        write_json(workdir / IDENTITY, {**identity, "precision": precision, "config": fields})
    began, fields = read_json(workdir / IDENTITY), _compared(config)
    changes = [
        f"{path} was {before} and is now {now}"
        for path in sorted({*fields, *began["config"]})
        # A field that a later release added is no change.
        if path in began["config"] or path.startswith("heads.")
        if (before := began["config"].get(path)) != (now := fields.get(path))
    ]
    if changes:
        raise _different(workdir, f"a different config: {'; '.join(changes[:3])}")
    for name, value in identity.items():
        if began.get(name) != value:
            raise _different(workdir, f"different {name}")
    if not (workdir / CONFIG).exists():
        write_json(workdir / CONFIG, config.to_dict())


def _compared(config: ConfigDict) -> dict[str, Any]:
    return {
        path: list(value) if isinstance(value, tuple) else value
        for path, value in flattened(config).items()
        if path not in PATH_FIELDS + MACHINE_FIELDS
    }


def _different(workdir: Path, what: str) -> CarjaxError:
    return CarjaxError(
        f"{workdir} holds a run with {what}. Use another --workdir, or remove that one."
    )
