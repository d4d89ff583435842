"""Fetches a model's files, from the Hugging Face Hub or from a folder laid out the same way."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

import huggingface_hub as hub
from huggingface_hub.errors import RemoteEntryNotFoundError

from carjax.errors import CarjaxError
from carjax.storage import read_json

log = logging.getLogger(__name__)

WEIGHTS_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
# `owner/name`, and optionally `@` with a commit, a tag or a branch.
HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>\w[\w./-]*))?")
BACKBONE_ADVICE = (
    "give a local folder with the repository's files (--config.model.backbone=DIR), or use a small"
    " untrained network (--config.model.backbone=tiny)"
)


class MissingFile(CarjaxError):
    """The file does not exist, as opposed to being out of reach."""


def fetch(name: str, filename: str, offline_advice: str = BACKBONE_ADVICE) -> Path:
    """The local path of one file of a folder or a Hub repository, downloaded if need be."""
    return fetch_any(name, [filename], offline_advice)


def fetch_any(name: str, filenames: Sequence[str], offline_advice: str = BACKBONE_ADVICE) -> Path:
    """Fetches the first of `filenames` that exists. If one is cached, the Hub is not asked."""
    folder, hub_id = Path(name).expanduser(), HUB_ID.fullmatch(name)
    missing = f"{name} has no {' or '.join(filenames)}."
    if folder.is_dir():
        for filename in filenames:
            if (folder / filename).is_file():
                return folder / filename
        raise MissingFile(missing)
    if not hub_id:
        raise CarjaxError(
            f"There is no {folder / filenames[0]}. Give a Hub id such as facebook/dinov2-small, a"
            " folder with that repository's files, or a name that `carjax backbones` lists."
        )
    repository, revision = hub_id.groups()
    for filename in filenames:
        cached = hub.try_to_load_from_cache(repository, filename, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
    failure = None
    for filename in filenames:
        try:
            return _download(repository, filename, revision)
        except Exception as error:  # The Hub client lets its HTTP library's own errors through.
            if getattr(getattr(error, "response", None), "status_code", None) != 404:
                failure = error
    if failure is None:
        raise MissingFile(missing)
    raise _unreachable(name, " or ".join(filenames), failure, offline_advice) from failure


def fetch_weights(name: str, offline_advice: str = BACKBONE_ADVICE) -> tuple[Path, ...]:
    """Fetches the one file of weights, or all of its shards."""
    try:
        path = fetch_any(name, [WEIGHTS_FILE, SHARD_INDEX], offline_advice)
    except MissingFile as error:
        raise MissingFile(
            f"{error} Only safetensors are read. To convert other weights, load the model in its"
            " own library and save it to a folder."
        ) from error
    if path.name == WEIGHTS_FILE:
        return (path,)
    shards = sorted(set(read_json(path)["weight_map"].values()))
    return tuple(fetch(name, shard, offline_advice) for shard in shards)


def repository_named_by(run: Path) -> str | None:
    """Returns the Hub id that a run stands for, or None if it is meant as a local path.

    `hf://OWNER/NAME` always is one. `OWNER/NAME` is one unless it looks like a mistyped path.
    """
    first, *rest = run.parts or ("",)
    if first == "hf:":
        if not HUB_ID.fullmatch(name := "/".join(rest)):
            raise CarjaxError(f"Write a Hub repository as hf://OWNER/NAME, not hf://{name}.")
        return name
    is_local = first == "runs" or Path(first).exists()
    return run.as_posix() if HUB_ID.fullmatch(run.as_posix()) and not is_local else None


def fetch_latest(name: str, filenames: Sequence[str]) -> Path:
    """Returns a folder with some files of a repository, all from one commit.

    Unlike a backbone, a shared model gets new versions, so the Hub is asked even if it is cached.
    """
    repository, _, revision = name.partition("@")
    try:
        folder = Path(
            hub.hf_hub_download(repository, filenames[0], revision=revision or None)
        ).parent
        for filename in filenames[1:]:  # The cache names a snapshot's folder by its commit.
            hub.hf_hub_download(repository, filename, revision=folder.name)
    except Exception as error:
        if isinstance(error, RemoteEntryNotFoundError):
            raise MissingFile(
                f"{name} on the Hub is not a carjax model: it lacks {' or '.join(filenames)}."
                " Upload a folder from `carjax export --format carjax`."
            ) from error
        advice = "give a folder with the model's files"
        raise _unreachable(
            f"{name}, which is no folder here,", filenames[0], error, advice
        ) from error
    return folder


def public_name(name: str) -> str:
    """Returns a Hub id as it is, and of a local path only the last part."""
    is_hub_id = HUB_ID.fullmatch(name) and not Path(name).exists()
    return name if is_hub_id else PureWindowsPath(name).name  # It splits at either slash.


def _unreachable(name: str, files: str, error: Exception, offline_advice: str) -> CarjaxError:
    return CarjaxError(
        f"Could not download {files} of {name} from the Hugging Face Hub"
        f" ({type(error).__name__}). Check the name and the connection."
        f" Offline, {offline_advice}."
    )


def _download(repository: str, filename: str, revision: str | None) -> Path:
    url = hub.hf_hub_url(repository, filename, revision=revision)
    if (size := hub.get_hf_file_metadata(url).size or 0) > 1e6:
        log.info("Downloading %s of %s, once: %.0f MB.", filename, repository, size / 1e6)
    return Path(hub.hf_hub_download(repository, filename, revision=revision))
