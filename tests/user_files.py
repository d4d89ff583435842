"""Writes and reads the tables and folders of a user, for the tests of the readers."""

import functools
import io

from conftest import small
from PIL import Image

from carjax.config import override
from carjax.data.loading import load_dataset
from carjax.data.sources import read_source


@functools.cache
def _jpeg():
    Image.new("RGB", (640, 480), "gray").save(content := io.BytesIO(), "JPEG")
    return content.getvalue()


def write_photos(root, *names):
    """Writes a 640 x 480 photo under each name."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(_jpeg())
    return root


def write_table(folder, header, *rows, separator=","):
    """Writes cars.csv with an image column and the further cells given, and its photos."""
    write_photos(folder, *(f"{n}.jpg" for n in range(len(rows))))
    lines = [f"{n}.jpg{separator}{row}" for n, row in enumerate(rows)]
    (folder / "cars.csv").write_text("\n".join([f"image{separator}{header}", *lines]), "utf-8")
    return folder / "cars.csv"


def settings(root, config="custom", **data):
    changes = {f"data.{field}": value for field, value in data.items()}
    return override(small(config, {"data.root": root}), changes).data


def read(root, **data):
    """The data set as its source lists it."""
    return read_source(settings(root, **data))


def load(root, **data):
    """The data set once its photos have been read."""
    return load_dataset(settings(root, **data))
