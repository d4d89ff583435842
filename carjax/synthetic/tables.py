"""Writes the text lists and MATLAB tables, with the quirks of the real ones."""

from collections.abc import Iterable, Sequence
from io import BytesIO
from pathlib import Path

import numpy as np
from scipy.io import savemat

from carjax.synthetic.designs import MAKES, MODELS, Model

CAR_TYPES = (
    *("MPV", "SUV", "sedan", "hatchback", "minibus", "fastback", "estate", "pickup"),
    *("hardtop convertible", "sports", "crossover", "convertible"),
)
ATTRIBUTES_HEADER = "model_id maximum_speed displacement door_number seat_number type"
MODEL_WITHOUT_ATTRIBUTES = 5
MODEL_WITHOUT_SPEED = 9
MAT_HEADER = b"MATLAB 5.0 MAT-file, drawn by carjax".ljust(116)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="ascii", newline="\n")


def write_cells(path: Path, **tables: Sequence[Sequence[object]]) -> None:
    """Saves each table of rows as a MATLAB cell array."""
    cells = {}
    for name, rows in tables.items():
        cells[name] = np.empty((len(rows), len(rows[0])), dtype=object)
        for row, column in np.ndindex(cells[name].shape):
            cells[name][row, column] = rows[row][column]
    buffer = BytesIO()
    savemat(buffer, cells)
    # SciPy's own header holds the time, which would change the bytes on every run.
    path.write_bytes(MAT_HEADER + buffer.getvalue()[len(MAT_HEADER) :])


def write_misc(folder: Path) -> None:
    """Writes CompCars' `misc` folder: names, types and attributes."""
    write_lines(folder / "attributes.txt", [ATTRIBUTES_HEADER, *map(_attributes, MODELS)])
    write_cells(folder / "car_type.mat", types=[CAR_TYPES])
    names, empty = {model.id: model.name for model in MODELS}, np.empty((0, 0), np.uint8)
    write_cells(
        folder / "make_model_name.mat",
        make_names=[[make.name] for make in MAKES],
        model_names=[[names.get(model_id, empty)] for model_id in range(1, max(names) + 1)],
    )


def _attributes(model: Model) -> str:
    """Returns a model's line in attributes.txt, where 0 is unknown."""
    if model.id == MODEL_WITHOUT_ATTRIBUTES:
        return f"{model.id} 0 0.0 0 0 0"
    shape = model.shape
    speed = 0 if model.id == MODEL_WITHOUT_SPEED else model.maximum_speed
    car_type = CAR_TYPES.index(shape.car_type) + 1
    return f"{model.id} {speed} {model.displacement} {shape.doors} {shape.seats} {car_type}"
