"""Fetches a file of a model, from the Hugging Face Hub or from a folder laid out the same way."""

import logging
import re
from pathlib import Path

import huggingface_hub as hub

from carjax.errors import CarjaxError

log = logging.getLogger(__name__)

WEIGHTS_FILE = "model.safetensors"
BACKBONE_ADVICE = (
    "give a local folder with the repository's files (--config.model.backbone=DIR), or use a small"
    " untrained network (--config.model.backbone=tiny)"
)


def fetch(name: str, filename: str, offline_advice: str = BACKBONE_ADVICE) -> Path:
    folder = Path(name).expanduser()
    if (folder / filename).is_file():
        return folder / filename
    if folder.is_dir() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise CarjaxError(
            f"There is no {folder / filename}. Give a Hub id such as facebook/dinov2-small, a"
            " folder with that repository's files, or a name that `carjax backbones` lists."
        )
    if isinstance(cached := hub.try_to_load_from_cache(name, filename), str):
        return Path(cached)
    try:
        size = hub.get_hf_file_metadata(hub.hf_hub_url(name, filename)).size or 0
        if size > 1e6:
            log.info("Downloading %s of %s, once: %.0f MB.", filename, name, size / 1e6)
        return Path(hub.hf_hub_download(name, filename))
    except Exception as error:  # The Hub client lets its HTTP library's own errors through.
        raise CarjaxError(
            f"Could not download {filename} of {name} from the Hugging Face Hub"
            f" ({type(error).__name__}). Check the name and the connection."
            f" Offline, {offline_advice}."
        ) from error
