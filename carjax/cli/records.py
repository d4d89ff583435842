"""Prints predictions as JSON lines, CSV or tables, each as it comes."""

import csv
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from carjax.cli.printing import print_table
from carjax.data.table import BOX, LEVELS
from carjax.inference.drawing import UNKNOWN_CAR
from carjax.inference.predictor import Predictor
from carjax.report.tables import Table, as_text, distinct_names, printable

Record = dict[str, Any]
STATUS = ("level", "unfamiliar", "error", "source", "year_from", "year_to")


def print_json(records: Iterable[Record]) -> None:
    for record in records:
        print(json.dumps(record), flush=True)


def print_csv(records: Iterable[Record], predictor: Predictor, keys: Sequence[str] = ()) -> None:
    """Prints a row for each car, and one for a photo that has none. `keys` are further columns."""
    answers = [(name, head.attribute) for head in predictor.heads for name in head.answer_names]
    if predictor.classifier.estimates_years:
        answers.insert(answers.index(("model", False)) + 1, ("year", False))
    answers = list(dict.fromkeys(answers))
    parts = predictor.model.parts.settings["names"] if predictor.model.parts else []
    headings = [column for name, _ in answers for column in (name, f"{name}_probability")]
    # carjax's own columns are named first, so that they keep their names beside a user's.
    own = ["image", *keys, *BOX, *STATUS]
    headings = distinct_names([*own, *headings, *parts])[len(own) :]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(as_text, ["image", *keys, *BOX, *headings, *STATUS]))
    for record in records:
        for car in record.get("cars") or [{}]:
            cells = [record["image"], *map(car.get, keys), *car.get("box", [None] * len(BOX))]
            for name, is_attribute in answers:
                answer = (car.get("attributes", {}) if is_attribute else car).get(name, {})
                cells += [answer.get("label", answer.get("value")), answer.get("probability")]
            boxes = {part["name"]: _rounded(part["box"]) for part in car.get("parts", ())}
            years = dict(zip(STATUS[-2:], car.get("year", {}).get("range", ()), strict=False))
            cells += [*map(boxes.get, parts), *map((record | car | years).get, STATUS)]
            writer.writerow(as_text(cell) if isinstance(cell, str) else cell for cell in cells)


def print_tables(records: Iterable[Record]) -> None:
    """Prints a table for each photo as it comes, without waiting for the last."""
    for record in records:
        image = printable(record["image"])
        if rows := [_cells(car) for car in record.get("cars", ())]:
            headings = list(dict.fromkeys(heading for row in rows for heading in row))
            cells = [[row.get(heading, "") for heading in headings] for row in rows]
            print_table(Table(image, headings, cells))
            if parts := record["cars"][0].get("parts"):
                cells = [
                    [part["name"], f"{part['score']:.0%}", _rounded(part["box"])] for part in parts
                ]
                print_table(Table("Its parts", ["part", "score", "box"], cells))
        else:
            print(f"{image}: {'error: ' + record['error'] if 'error' in record else 'no car'}")


def _cells(car: Record) -> dict[str, str]:
    def shown(answer: Record) -> str:
        if "value" in answer:
            return f"{answer['value']:.4g}"
        if answer["label"] is None:
            return ""
        if "range" in answer:
            return "{} ({} to {})".format(answer["label"], *answer["range"])
        return f"{answer['label']} ({answer['probability']:.0%})"

    cells = {n: shown(a) for n, a in car.items() if isinstance(a, dict) and n != "attributes"}
    if "track" in car:
        seconds = "{first_time:.1f} to {last_time:.1f}".format_map(car)
        cells = {"track": str(car["track"]), "seconds": seconds} | cells
    if levels := [level for level in LEVELS if "runners_up" in car.get(level, ())]:
        if car["level"] is None:
            cells |= {level: "" for level in LEVELS if level in car} | {levels[0]: UNKNOWN_CAR}
        trusted = "only the make" if car["level"] == "make" else car["level"] or "nothing"
        is_odd = car["unfamiliar"] and not (car["level"] and car["source"] == "catalog")
        cells["trusted"] = trusted + ", unlike any trained on" * bool(is_odd)
        cells["source"] = car["source"] if car["level"] else ""
        others = car[levels[-1]]["runners_up"][:1] if car["level"] else []
        cells["runner-up"] = "".join(shown(other | {"label": other["name"]}) for other in others)
    elif car.get("level", "any") is None:
        cells["trusted"] = "nothing, too small to name"
    if attributes := car.get("attributes"):
        cells["attributes"] = ", ".join(f"{name} {shown(a)}" for name, a in attributes.items())
    return cells | {"box": _rounded(car["box"])}


def _rounded(box: list[float]) -> str:
    return " ".join(str(round(edge)) for edge in box)
