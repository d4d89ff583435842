"""Prints predictions as JSON lines, CSV or tables, each as it comes."""

import csv
import json
import sys
from collections.abc import Iterable
from typing import Any

from carjax.cli.printing import print_table
from carjax.data.table import BOX, LEVELS
from carjax.report.tables import Table, as_text, printable

Record = dict[str, Any]


def print_json(records: Iterable[Record]) -> None:
    for record in records:
        print(json.dumps(record), flush=True)


def _answers(car: Record) -> dict[str, Record]:
    named = {key: value for key, value in car.items() if isinstance(value, dict)}
    return named.pop("attributes", {}) | named


def print_csv(records: Iterable[Record], names: list[str], parts: list[str]) -> None:
    """A row a car, and a row for a photo that has none."""
    pairs = [column for name in names for column in (name, f"{name}_probability")]
    columns = ["image", *BOX, *pairs, *parts, "level", "unfamiliar", "error"]
    writer = csv.DictWriter(sys.stdout, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for record in records:
        for car in record.get("cars") or [{}]:
            row = record | car | dict(zip(BOX, car.get("box", ()), strict=False))
            for name, answer in _answers(car).items():
                row[name] = answer.get("label", answer.get("value"))
                row[f"{name}_probability"] = answer.get("probability")
            row |= {part["name"]: _rounded(part["box"]) for part in car.get("parts", ())}
            writer.writerow({k: as_text(v) if isinstance(v, str) else v for k, v in row.items()})


def print_tables(records: Iterable[Record]) -> None:
    """A table for each photo as it comes, since one table for all would wait for the last."""
    for record in records:
        image = printable(record["image"])
        if rows := [_cells(car) for car in record.get("cars", ())]:
            headings = list(dict.fromkeys(heading for row in rows for heading in row))
            cells = [[printable(row.get(heading, "")) for heading in headings] for row in rows]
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
        return f"{answer['label']} ({answer['probability']:.0%})"

    answers = _answers(car)
    cells = {name: shown(answer) for name, answer in answers.items() if name in car}
    if levels := [level for level in LEVELS if level in car]:
        trusted = "only the make" if car["level"] == "make" else car["level"] or "nothing"
        cells["trusted"] = trusted + ", unlike any trained on" * bool(car["unfamiliar"])
        cells["runner-up"] = "".join(map(shown, car[levels[-1]]["runners_up"][:1]))
    if attributes := car.get("attributes"):
        cells["attributes"] = ", ".join(f"{name} {shown(a)}" for name, a in attributes.items())
    return cells | {"box": _rounded(car["box"])}


def _rounded(box: list[float]) -> str:
    return " ".join(str(round(edge)) for edge in box)
