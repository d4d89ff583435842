"""Where carjax keeps files, and how it writes them so that a failure leaves none half written."""

import errno
import glob
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock, SoftFileLease

from carjax.errors import CarjaxError

# What follows a file's name while it is being written, as a glob pattern.
DRAFT_SUFFIX = f".{'[0-9a-f]' * 32}.partial"
NEARLY_FULL_BYTES = 65_536
LEASE_SECONDS = 30


def cache_folder(*parts: str) -> Path:
    """Returns a folder of the cache that all runs share, and creates it if need be."""
    root = os.environ.get("CARJAX_CACHE") or platformdirs.user_cache_path("carjax")
    folder = Path(root, *parts).expanduser().absolute()
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def writing_to(folder: Path, needed_bytes: int = 0) -> Iterator[None]:
    """Turns a full disk into one message that names `folder`, however a library reports it."""
    message = f"The disk that holds {folder} is full. Free some space, and run the command again."
    if needed_bytes and _free_bytes(folder) < needed_bytes:
        raise CarjaxError(message)
    try:
        yield
    except CarjaxError:
        raise
    except Exception as error:
        out_of_space = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        said_so = os.strerror(errno.ENOSPC) in str(error)
        if out_of_space or said_so or _free_bytes(folder) < NEARLY_FULL_BYTES:
            raise CarjaxError(message) from error
        raise


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a draft path for a file or folder, which takes the name `path` once it is complete."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with writing_to(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield draft
            if draft.is_dir():  # A rename replaces a file, but not a folder with files in it.
                remove(path)
            draft.replace(path)
    finally:
        remove(draft)


@contextmanager
def file_lock(path: Path, blocking: bool = True) -> Iterator[None]:
    """Holds a lock that does not outlive its process. If not `blocking`, it may raise `Timeout`.

    Some NFS and Lustre mounts have no locks. There it is a lease, which lapses without heartbeats.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path, blocking=blocking, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            timeout = -1 if blocking else 2 * LEASE_SECONDS
            lease = SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS, timeout=timeout)
            stack.enter_context(lease)
        yield


def create_once(path: Path, create: Callable[[Path], None]) -> None:
    """Calls `create` to write a file or folder of the cache, once, even if many processes ask.

    It is written again if any file of it has since been changed or removed.
    """
    record = path.with_name(f".{path.name}.stamp")

    def stamp() -> bytes:
        walk = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
        statuses = map(Path.stat, sorted(walk) if path.is_dir() else [path])
        return fingerprint([(status.st_size, status.st_mtime_ns) for status in statuses]).encode()

    def is_intact() -> bool:
        try:
            return record.read_bytes() == stamp()
        except FileNotFoundError:
            return False

    if is_intact():
        return
    with writing_to(path.parent), file_lock(path.with_name(f".{path.name}.lock")):
        if not is_intact():
            remove_drafts(path.parent, of=path.name)
            with atomic_write(path) as draft:
                create(draft)
            write_bytes(record, stamp())


def remove_drafts(folder: Path, of: str = "") -> None:
    """Removes what a killed process left half written. No other process may be writing it."""
    for draft in folder.glob(f".{glob.escape(of) or '*'}{DRAFT_SUFFIX}"):
        remove(draft)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as draft:
        draft.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise CarjaxError(f"{path} is not valid JSON: {error}") from error


def file_stamp(path: str | Path) -> str:
    """Returns text that changes when the file does, even if its date is then set back."""
    status = os.stat(path)  # noqa: PTH116 (several times faster than Path)
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def fingerprint(*contents: Any) -> str:
    """Returns a 128-bit hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:32]
