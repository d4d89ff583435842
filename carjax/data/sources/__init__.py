"""Readers that turn a data set, as its users have it, into the one table of examples."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ml_collections import ConfigDict

from carjax import synthetic
from carjax.data import unlabelled
from carjax.data.sources import compcars, cub, parquet, prepared
from carjax.data.sources.coco import read_coco
from carjax.data.sources.custom import chosen_folders, read_custom
from carjax.data.sources.layout import NotThere, find
from carjax.data.sources.stanford import read_stanford
from carjax.data.sources.surveillance import read_colors, read_surveillance
from carjax.data.table import TEST, Dataset
from carjax.errors import CarjaxError
from carjax.storage import cache_folder, create_once, fingerprint

log = logging.getLogger(__name__)


def read_part_boxes(root: Path, settings: ConfigDict) -> Dataset:
    """Reads CUB-200-2011 if `root` holds it, and COCO files otherwise."""
    if root.is_dir() and (keypoints := find(root, cub.KEYPOINTS_FILE)):
        return cub.read_cub(keypoints.parents[1])
    return read_coco(root)


# A reader takes the data's root and the config's `data` section.
SOURCES: dict[str, Callable[[Path, ConfigDict], Dataset]] = {
    "compcars": compcars.read_web,
    "compcars_parts": compcars.read_parts,
    "compcars_surveillance": read_surveillance,
    "stanford_cars": read_stanford,
    "custom": read_custom,
    "colors": read_colors,
    "part_boxes": read_part_boxes,
    unlabelled.SOURCE: unlabelled.read_unlabelled,
}
SYNTHETIC_NOTICE = (
    "This is a SYNTHETIC sample that carjax drew itself: its figures say nothing about real cars."
    " To use real photos, get CompCars from http://mmlab.ie.cuhk.edu.hk/datasets/comp_cars/ and"
    " add --config.data.root=DIR."
)
SYNTHETIC_MARKER = "SYNTHETIC.txt"


def register_source(name: str, reader: Callable[[Path, ConfigDict], Dataset]) -> None:
    """Makes `reader(root, config.data)` available as `data.source=name`."""
    SOURCES[name] = reader


def read_source(settings: ConfigDict) -> Dataset:
    """Reads the annotations that the config names, and logs how they were read."""
    if settings.source not in SOURCES:
        raise CarjaxError(f"data.source is one of {', '.join(SOURCES)}; not {settings.source!r}.")
    dataset = _read(_root(settings), settings)
    _refuse_unused(dataset, settings)
    if dataset.reading:  # `repr` escapes any control characters in the user's headers.
        lines = (f"\n  {source!r}: {meaning}" for source, meaning in dataset.reading.items())
        log.info("How the data was read (data.columns changes this):%s", "".join(lines))
    if (dataset.root.parent / SYNTHETIC_MARKER).exists():
        dataset = replace(dataset, synthetic=True)
    if dataset.synthetic:
        log.warning(SYNTHETIC_NOTICE)
    return replace(
        dataset, listed_test_ids=dataset.listed_test_ids or tuple(dataset.rows(TEST)["id"])
    )


def sample_folder() -> Path:
    """Returns the drawn sample's folder. It is drawn again whenever its code changes."""
    code = [
        file.read_text("utf-8") for file in sorted(Path(synthetic.__file__).parent.glob("*.py"))
    ]
    folder = cache_folder("sample") / fingerprint(code)[:12]

    def draw(draft: Path) -> None:
        log.info("Drawing the sample in %s.", folder)
        synthetic.draw_sample(draft)
        (draft / SYNTHETIC_MARKER).write_text(SYNTHETIC_NOTICE + "\n", "utf-8")

    create_once(folder, draw)
    return folder


def _read(root: Path, settings: ConfigDict) -> Dataset:
    """Calls the source's reader, or else reads `root` as Parquet files or a prepared TFDS set."""
    if root.suffix == ".parquet" and root.is_file():
        return parquet.read_parquet(root, settings)
    try:
        return SOURCES[settings.source](root, settings)
    except NotThere:
        if marker := find(root, prepared.MARKER):
            return prepared.read_prepared(marker.parent, settings)
        if parquet.parquet_files(root):
            return parquet.read_parquet(root, settings)
        raise


def _refuse_unused(dataset: Dataset, settings: ConfigDict) -> None:
    """Raises an error if a setting describes columns, boxes or folders that were not read."""
    # A plugin's reader may have its own use for data.folders.
    is_built_in = SOURCES[settings.source].__module__.startswith(__name__)
    has_folders = "level 1" in dataset.reading or not is_built_in
    for field, is_set, is_used, applies_to in (
        ("columns", settings.columns, dataset.reading, "table or class folders"),
        ("box_format", settings.box_format, dataset.box_format, "table of boxes"),
        ("folders", chosen_folders(settings), has_folders, "class folders"),
    ):
        if is_set and not is_used:
            raise CarjaxError(
                f"data.{field} has no effect on the {dataset.name} data under {dataset.root}."
                f" Unset it, or set data.root to your own {applies_to}."
            )


def _root(settings: ConfigDict) -> Path:
    """Returns the local path of `data.root`, after drawing or downloading it if necessary."""
    if settings.root is None and settings.source.startswith(("compcars", "colors")):
        return sample_folder()
    if settings.root is None and settings.source == "part_boxes":
        return sample_folder() / "part_boxes"
    if not settings.root:
        raise CarjaxError("data.root is empty. Say where the photos are: --config.data.root=PATH.")
    if settings.root.startswith(parquet.HUB_PREFIX):
        return parquet.download(settings.root)
    root = Path(settings.root).expanduser().resolve()
    if not root.exists():
        raise CarjaxError(
            f"data.root does not exist: {root}. It is a folder, a table, or hf://OWNER/NAME."
        )
    return root
