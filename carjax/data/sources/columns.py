"""The one column reader: turns a user's columns, or folder levels, into the table of examples."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import polars as pl

from carjax.data.sources.box_columns import read_boxes
from carjax.data.sources.headers import header_key, header_meanings, plain_name
from carjax.data.sources.names import split_class_names
from carjax.data.sources.spelling import one_spelling, tidy_hierarchy
from carjax.data.sources.spreadsheet import Column, refuse_repeats
from carjax.data.table import (
    IDENTITY_COLUMNS,
    SPLIT_WORDS,
    TEST,
    TRAIN,
    VAL,
    VIEWPOINTS,
    Dataset,
    attribute_name,
    examples,
)
from carjax.errors import CarjaxError

VIEWPOINT_WORDS: dict[str, str | None] = (
    {view: view for view in VIEWPOINTS}
    | {str(n): view for n, view in enumerate(VIEWPOINTS, 1)}
    | dict(zip(("f", "r", "s", "fs", "rs"), VIEWPOINTS, strict=True))
    | {"back": "rear", "-1": None}
)
YES_NO = dict.fromkeys(("yes", "y", "x", "1", "true"), "yes")
YES_NO |= dict.fromkeys(("no", "n", "0", "false"), "no")
# Headers of yes-or-no columns that give the split, with the splits of yes and of no.
SPLIT_FLAGS = {
    **dict.fromkeys(("test", "istest"), (TEST, TRAIN)),
    **dict.fromkeys(("train", "istrain", "istraining", "istrainingimage"), (TRAIN, TEST)),
    **dict.fromkeys(("isval", "isvalid", "isvalidation"), (VAL, TRAIN)),
}
# Row numbers, and the columns that `load_table` adds to a table.
BOOKKEEPING = r"|id|unnamed_\d+|digest|class_rank"
PLACEHOLDERS = r"^(|NA|TB[ACD]|UNK|MISSING|UNREADABLE|PENDING|NO(VIN|PLATE)|NOTAVAILABLE|X{3,})$"
MAX_NUMERIC_CATEGORIES = 12


def read_columns(
    root: Path,
    images: pl.Series,
    splits: pl.Series,
    columns: Mapping[str, Column],
    overrides: dict[str, str],
    box_format: str = "",
) -> Dataset:
    """Reads labels, boxes, splits and attributes, and records how each column was read.

    `splits` are those that the rows' files or folders give, or null. A split column comes first.
    """
    refuse_repeats(root, [name for h in columns if h not in overrides and (name := plain_name(h))])
    unreadable = {h: "ignore" for h, column in columns.items() if column.text.dtype == pl.Null}
    meanings = _meanings(columns, overrides | unreadable)
    values, reading = [images.alias("image")], dict.fromkeys(columns, "ignored")
    if boxes := read_boxes(columns, meanings, box_format):
        values += boxes.corners.get_columns()
        meanings |= dict.fromkeys(boxes.headers, "box")
        reading |= dict.fromkeys(boxes.headers, f"box ({boxes.format})")
    for header, column in columns.items():
        meaning = meanings.get(header, "attribute")
        if meaning == "image":
            reading[header] = meaning
        elif meaning == "split":
            splits, reading[header] = _splits(column, splits), meaning
        elif meaning in ("attribute", "category", "number"):
            if meaning != "attribute" or not _is_bookkeeping(header, columns):
                values.append(found := _attribute(column, meaning))
                kind = "numbers" if found.dtype.is_float() else "categories"
                reading[header] = f"attribute {found.name} ({kind})"
        elif meaning not in ("box", "ignore"):
            labels = read_labels(header, columns, meanings)
            values += labels
            reading[header] = ", ".join(label.name for label in labels)
    refuse_repeats(root, [series.name for series in values])
    rows = pl.DataFrame([*values, splits.fill_null(TRAIN).alias("split")])
    table = tidy_hierarchy(examples(rows))
    return Dataset("custom", root, table, reading=reading, box_format=boxes.format if boxes else "")


def read_words(column: Column, meanings: Mapping[str, str | None]) -> pl.Series:
    """Maps each cell to its meaning, and refuses a word that has none."""
    words = as_words(column)
    allowed = ", ".join(dict.fromkeys(filter(None, meanings.values())))
    column.refuse(~words.is_in(list(meanings)), f"is none of {allowed}")
    return words.replace(meanings)


def as_words(column: Column) -> pl.Series:
    """Returns a column's labels in the form of `SPLIT_WORDS` and the other lists of words."""
    words = _without_decimals(column.labels).str.to_lowercase().str.strip_suffix(".")
    return words.str.replace_all("[ _]", "-")


def holds_yes_or_no(column: Column) -> bool:
    words = as_words(column)
    return bool(words.count()) and words.is_in(list(YES_NO)).all()


def _without_decimals(labels: pl.Series) -> pl.Series:
    """Writes 2012.0 as 2012. One blank cell makes some programs add the decimal to the rest."""
    return labels.str.replace(r"^(-?\d+)[.,]0+$", "$1")


def _meanings(columns: Mapping[str, Column], overrides: dict[str, str]) -> dict[str, str]:
    """Returns the meaning of each column that has one, from its header or from its cells."""
    free = {header: column for header, column in columns.items() if header not in overrides}
    settled = dict(overrides)
    if "split" not in overrides.values():
        named = [header for header in free if header_key(header) == "split"]
        found = [header for header in named if free[header].labels.count()]
        found = found or [header for header, column in free.items() if _is_split(column)]
        if len(found) > 1 or any(header_key(header) == "isvalid" for header in found):
            raise CarjaxError(
                f"The split may be given by {' or by '.join(map(repr, found))}. Say so with"
                f' data.columns, as in "{plain_name(found[0])}=split", or make it `ignore`.'
            )
        settled |= dict.fromkeys(named, "ignore") | dict.fromkeys(found, "split")
    meanings = header_meanings(columns, settled)
    # `Registration` heads plates in some countries, and dates in others.
    for header in (h for h in free if header_key(h) in ("registration", "reg")):
        if free[header].labels.str.contains(r"\b(19|20)\d\d\b").all():
            meanings.pop(header, None)
    return meanings


def _is_split(column: Column) -> bool:
    """Tells whether a column holds split words. A misspelt one is then refused by its line."""
    if header_key(column.header) in SPLIT_FLAGS and holds_yes_or_no(column):
        return True
    if not column.text.str.contains_any(list(SPLIT_WORDS), ascii_case_insensitive=True).any():
        return False  # Most columns fail this quick test.
    splits = as_words(column).drop_nulls().replace_strict(SPLIT_WORDS, default=None)
    if splits.null_count():  # Under `class` or `type`, a train is a vehicle.
        is_label = header_meanings([column.header], {}) and splits.drop_nulls().n_unique() == 1
        mostly = splits.count() >= splits.null_count()
        return mostly and (TRAIN in splits or TEST in splits) and not is_label
    return len(splits) > 0


def _splits(column: Column, of_files: pl.Series) -> pl.Series:
    """Reads a split column. A blank cell takes the split of the row's file."""
    if (flag := SPLIT_FLAGS.get(header_key(column.header))) and holds_yes_or_no(column):
        splits = read_words(column, YES_NO).replace(["yes", "no"], flag)
    else:
        splits = read_words(column, SPLIT_WORDS)
    # Some tools put every row in a file called train, so that name alone says nothing.
    if of_files.n_unique() > 1:
        conflicts = (of_files != TRAIN) & (of_files != splits)
        column.refuse(conflicts, "is not the split of its file. See data.columns")
    return splits.fill_null(of_files)


def _is_bookkeeping(header: str, columns: Mapping[str, Column]) -> bool:
    from_load_table = "digest" in columns and header == "group"
    return from_load_table or bool(re.fullmatch(BOOKKEEPING, plain_name(header)))


def read_labels(
    header: str, columns: Mapping[str, Column], meanings: Mapping[str, str]
) -> list[pl.Series]:
    """Reads a column that has one of carjax's meanings. A class may give three levels."""
    column, meaning = columns[header], meanings[header]
    if meaning in ("model", "class"):
        column = _with_mazda_na(column, columns, meanings)
    # A label with a line break has swallowed other rows.
    column.refuse(column.text.str.contains("\n"), "runs over several lines")
    if meaning in ("make", "model", "class"):
        labels = column.labels
        alone = {"make", "model", "year"}.isdisjoint(meanings.values())
        if meaning == "class" and alone and (levels := split_class_names(labels)) is not None:
            return levels.get_columns()
        return [labels.alias("make" if meaning == "make" else "model")]
    if meaning == "viewpoint":
        labels = read_words(column, VIEWPOINT_WORDS)
    elif meaning in ("max_speed", "displacement"):
        labels = column.numbers().replace(0, None)
    elif meaning in IDENTITY_COLUMNS:
        labels = _without_decimals(column.labels).replace("-1", None).str.to_uppercase()
        labels = labels.str.replace_all(r"[\s\p{Pd}·]", "")
        placeholder = labels.str.contains(PLACEHOLDERS) | ~labels.str.contains(r"\w")
        if meaning in ("vin", "plate"):  # Zeros mean unknown here, but are a valid vehicle_id.
            placeholder |= labels.str.contains("^0+$")
        labels = labels.set(placeholder.fill_null(False), None)
    else:
        labels = one_spelling(_without_decimals(column.labels))
    return [labels.alias(meaning)]


def _attribute(column: Column, meaning: str) -> pl.Series:
    """Reads numbers as a measure, unless they are a few whole ones, such as cylinder counts."""
    name = attribute_name(plain_name(column.header) or "unnamed")
    numbers, ambiguous = column.parse_numbers()
    if meaning == "attribute" and numbers.count() >= 0.9 * column.labels.count():
        whole = (numbers % 1 == 0).all() and not ambiguous.any()
        if not whole or numbers.drop_nulls().n_unique() > MAX_NUMERIC_CATEGORIES:
            meaning = "number"
    if meaning == "number":
        return column.numbers().alias(name)
    if meaning == "category" or "NB" in column.labels:
        column = _with_na(column)
    elif column.labels.count() and column.labels.str.contains("^[A-Z]{2}$").all():
        problem = (
            "may be a code or unknown. Make it blank, or the column `category` in data.columns"
        )
        column.refuse(column.text == "NA", problem)
    return one_spelling(_without_decimals(column.labels)).alias(name)


def _with_mazda_na(
    models: Column, columns: Mapping[str, Column], meanings: Mapping[str, str]
) -> Column:
    """Keeps NA as a model where it is the first Mazda MX-5, and not R's word for unknown."""
    is_na = models.text.str.to_uppercase() == "NA"
    if not is_na.any():
        return models
    if models.text.str.to_uppercase().is_in(["NB", "NC", "ND"]).any():
        return _with_na(models)
    makes = [columns[h].text.filter(is_na) for h in meanings if meanings[h] == "make"]
    mazdas = makes and (makes[0].str.to_lowercase() == "mazda").fill_null(False).all()
    others = (c.text for c in columns.values() if c is not models and c.text.dtype == pl.String)
    return _with_na(models) if mazdas and not any("NA" in text for text in others) else models


def _with_na(column: Column) -> Column:
    return replace(column, blanks=tuple(word for word in column.blanks if word != "na"))
