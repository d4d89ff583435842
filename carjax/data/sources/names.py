"""Splits a car's name, such as `Land Rover Defender 2020`, into make, model and year."""

import re
from collections.abc import Sequence
from functools import cache

import polars as pl

from carjax.data.table import LEVELS

# Any other make is taken to be the name's first word.
MULTIWORD_MAKES = (
    *("Alfa Romeo", "AM General", "American Motors", "Armstrong Siddeley", "Aston Martin"),
    *("Austin Healey", "Auto Union", "De Lorean", "De Soto", "De Tomaso", "DS Automobiles"),
    *("Facel Vega", "Gordon Murray", "Great Wall", "Hindustan Motors", "Hispano Suiza"),
    *("International Harvester", "Iran Khodro", "Land Rover", "Li Auto", "Lynk & Co", "Lynk Co"),
    *("Maruti Suzuki", "Mercedes AMG", "Mercedes Benz", "Mercedes Maybach", "Pierce Arrow"),
    *("Rolls Royce", "Ssang Yong", "W Motors"),
)
YEAR = r"(?:19|20)\d\d(?: ?[-\u2013\u2014] ?(?:19|20)\d\d)?"  # One year, or a range.
CarName = tuple[str | None, str, str | None]


def split_name(name: str, more_makes: tuple[str, ...] = ()) -> CarName:
    """Returns a name's make, model and year. The year may come first or last, or be missing."""
    if re.fullmatch(r"[^\s_]+-[^\s_]+-(19|20)\d\d", name):  # As in nissan-altima-2002.
        name = name.replace("-", " ")
    name = " ".join(name.replace("_", " ").split())
    if match := _name_pattern(more_makes).fullmatch(name):
        return match["make"], match["model"], match["last"] or match["first"]
    return None, name, None


def are_full_names(names: Sequence[str]) -> bool:
    """Tells whether there are names, and every one has a make, a model and a year."""
    return len(names) > 0 and all(all(split_name(name)) for name in names)


def split_class_names(labels: pl.Series) -> pl.DataFrame | None:
    """Returns the make, model and year of each label, or None unless all labels have all three."""
    names = labels.drop_nulls().unique().to_list()
    if not are_full_names(names):
        return None
    levels = zip(LEVELS, zip(*map(split_name, names), strict=True), strict=True)
    return pl.DataFrame({level: labels.replace(names, values) for level, values in levels})


@cache
def _name_pattern(more_makes: tuple[str, ...]) -> re.Pattern[str]:
    makes = sorted({*MULTIWORD_MAKES, *more_makes}, key=len, reverse=True)
    make = "|".join([*(re.escape(make) for make in makes if " " in make), r"\S+"])
    return re.compile(
        rf"(?:(?P<first>{YEAR}) )?(?:(?P<make>{make})(?: |$))?(?P<model>.*?\S)"
        rf"(?: \(?(?P<last>{YEAR})\)?)?",
        re.IGNORECASE,
    )
