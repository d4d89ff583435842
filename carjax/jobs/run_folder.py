"""A run's folder: its name, its lock, and the check that it is launched again unchanged."""

import glob
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

from filelock import Timeout
from ml_collections import ConfigDict

from carjax import migrations
from carjax.config.building import (
    default_config,
    finetunes_default_backbone,
    flattened,
    is_assigned,
)
from carjax.config.recipes import FROM_THE_PROBE
from carjax.devices import all_gather, on_process_zero
from carjax.errors import CarjaxError
from carjax.report.page import fragment
from carjax.report.summary import METRICS, REPORT, read_summary
from carjax.report.tables import result_tables
from carjax.storage import file_lock, fingerprint, read_json, remove_drafts, write_json, writing_to

log = logging.getLogger(__name__)

CONFIG, IDENTITY, LOCK = "config.json", "identity.json", ".carjax.lock"
TRAINED_PHOTOS, TUNED_PHOTOS = "trained_photos.npy", "tuned_photos.npy"
OUTPUTS = (
    *(CONFIG, IDENTITY, METRICS, REPORT, TRAINED_PHOTOS, TUNED_PHOTOS),
    *("model", "checkpoints", "predictions.csv", "submission.txt", "evidence", "figures"),
)
# What these name is compared by its content instead.
PATH_FIELDS = (
    *("data.root", "data.split_lists", "data.exclude", "data.unlabelled"),
    *("model.backbone", "init_from", "train.teacher"),
)
# These change how the work is done, and not its result.
MACHINE_FIELDS = ("data.workers", "eval.batch_size", "eval.report", "train.checkpoint_minutes")


@dataclass(frozen=True)
class Run:
    """A finished run. It can be given wherever its folder can.

    `notice` is set if the results are those of other code than is installed now.
    """

    workdir: Path
    dataset: dict[str, Any]
    metrics: dict[str, float]
    notice: str | None = None

    @classmethod
    def read(cls, workdir: Path, code: Mapping[str, Any] | None = None) -> Self:
        """Reads the results. `code` is the `code_version` to compare theirs with."""
        summary, notice = read_summary(workdir), None
        if code and (changed := changed_code(summary.get("code"), code)):
            notice = (
                f"These results were not made by the present code: {changed} since. To train"
                f" again, use another --workdir, or remove {workdir}."
            )
        elif code and (changed := changed_code(summary.get("began_with", code), code)):
            notice = f"This run began with other code: {changed} while it was unfinished."
        if notice:
            log.warning(notice)
        return cls(workdir, summary["dataset"], summary["metrics"], notice)

    def __fspath__(self) -> str:
        return str(self.workdir)

    def _repr_html_(self) -> str:
        return fragment("results", {"tables": result_tables(self.metrics), "notice": self.notice})


def changed_code(before: Mapping[str, Any] | None, now: Mapping[str, Any]) -> str | None:
    """Says what differs between two values of `code_version`, or returns None."""
    if before is None:
        return "carjax was upgraded"
    plugins = {**before["plugins"], **now["plugins"]}
    names = [n for n in plugins if before["plugins"].get(n) != now["plugins"].get(n)]
    names += ["carjax"] * (before["source"] != now["source"])
    return f"{' and '.join(names)} changed" if names else None


def default_workdir(config: ConfigDict, *suffixes: str) -> Path:
    """Returns `runs/NAME-HASH`, or the folder where an earlier release began this same run."""
    fields, prefix = _recorded(config, MACHINE_FIELDS), "-".join([config.name, *suffixes])
    workdir = Path("runs", f"{prefix}-{fingerprint(fields)[:8]}")
    for other in [] if workdir.exists() else Path("runs").glob(f"{glob.escape(prefix)}-{'?' * 8}"):
        if (began := read_identity(other)) and (other / CONFIG).exists():
            paths = flattened(read_json(other / CONFIG))
            same_paths = all(paths.get(path) == fields[path] for path in PATH_FIELDS)
            if same_paths and not _differences(began, config):
                return other
    return workdir


def read_identity(workdir: Path) -> dict[str, Any] | None:
    """Returns what a run recorded as it began, or None if the folder holds no run."""
    try:
        identity = read_json(workdir / IDENTITY)
        return {"format_version": 1, **identity} if "precision" in identity else None
    except (OSError, CarjaxError, TypeError):
        return None


def former_settings(began: Mapping[str, Any], config: ConfigDict) -> dict[str, Any]:
    """Returns the run's values for fields that a later release added, or whose default it moved."""
    recorded, defaults = began["config"], _recorded(default_config())
    settings = {path: value for path, value in defaults.items() if path not in recorded}
    settings |= {f"{h}weight": 0.0 for h in migrations.ADDED_HEADS if f"{h}weight" not in recorded}
    for pattern, value in migrations.FORMER_VALUES.items() if began["format_version"] == 1 else ():
        settings |= {p: value for p in recorded if fnmatchcase(p, pattern) and recorded[p] == value}
    if began["format_version"] == 1 and finetunes_default_backbone(config):  # It tuned all stages.
        settings |= {p: recorded[p] for p in recorded for h in FROM_THE_PROBE if fnmatchcase(p, h)}
    fields = flattened(config)
    return {p: v for p, v in settings.items() if p in fields and not is_assigned(config, p)}


@contextmanager
def locked(workdir: Path) -> Iterator[None]:
    """Holds the folder's lock in process 0, and checks that every host sees that folder."""

    def acquire() -> None:
        try:
            with writing_to(workdir):
                workdir.mkdir(parents=True, exist_ok=True)
                stack.enter_context(file_lock(workdir / LOCK, blocking=False))
        except Timeout as error:
            raise CarjaxError(
                f"Another launch is already running in {workdir}. Use another --workdir, or wait."
                f" If that launch's machine has crashed, remove {workdir / LOCK}."
            ) from error
        remove_drafts(workdir)

    with ExitStack() as stack:
        on_process_zero(acquire)
        # Unlike a test for one file, these two calls refresh what an NFS client has cached.
        workdir.mkdir(parents=True, exist_ok=True)
        if not all(all_gather(any(workdir.glob(f"{LOCK}*")))):
            raise CarjaxError("The hosts do not share the workdir. Choose one that they all see.")
        yield


def refuse_foreign_files(workdir: Path, names: Iterable[str], job: str) -> None:
    """Refuses a new job's folder if the job would replace something that it did not write."""
    for name in names:
        if (workdir / name).exists():
            raise CarjaxError(
                f"{workdir} is no carjax {job}, yet has a {name}. Use another --workdir."
            )


def check_identity(
    workdir: Path, config: ConfigDict, contents: Mapping[str, str], notes: Mapping[str, Any]
) -> None:
    """Records a new run, or refuses a launch that differs from the one that began here.

    Args:
      contents: hashes of the data and the starting weights, which a later launch must match.
      notes: further values to record, which it need not match.
    """
    if (began := read_identity(workdir)) is None:
        refuse_foreign_files(workdir, OUTPUTS, "run")
        began = {"format_version": migrations.FORMAT_VERSION, **contents, **notes}
        began["config"] = _recorded(config)
        write_json(workdir / IDENTITY, began)
    migrations.require_readable(began["format_version"], workdir)
    different = [f"different {name}" for name in contents if began.get(name) != contents[name]]
    if changes := _differences(began, config):
        different = [f"a different config: {'; '.join(changes[:3])}"]
    if different:
        raise CarjaxError(
            f"{workdir} holds a run with {different[0]}. Use another --workdir, or remove that one."
        )
    if not (workdir / CONFIG).exists():
        write_json(workdir / CONFIG, _as_json(config.to_dict()))


def _differences(began: Mapping[str, Any], config: ConfigDict) -> list[str]:
    before = _recorded(default_config()) | began["config"]
    before = {p: v for p, v in before.items() if p in began["config"] or not p.startswith("heads.")}
    now = _recorded(config) | former_settings(began, config)
    # A head that a later release added makes no difference while it has no weight.
    for head in migrations.ADDED_HEADS:
        if f"{head}weight" not in began["config"] and not now.get(f"{head}weight"):
            now = {path: value for path, value in now.items() if not path.startswith(head)}
    return [
        f"{path} was {before.get(path, 'unset')} and is now {now.get(path, 'unset')}"
        for path in sorted({*before, *now})
        if before.get(path) != now.get(path) and (path in before or not path.endswith(".structure"))
    ]


def _recorded(config: ConfigDict, left_out: tuple = PATH_FIELDS + MACHINE_FIELDS) -> dict[str, Any]:
    return _as_json({p: value for p, value in flattened(config).items() if p not in left_out})


def _as_json(fields: dict[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(fields))
    except TypeError as error:
        raise CarjaxError(
            f"A config holds only text, numbers and lists of them: {error}."
        ) from error
