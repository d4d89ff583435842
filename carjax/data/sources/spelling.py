"""Makes one label of the several ways in which people type it."""

import polars as pl

from carjax.data.table import LEVELS


def one_spelling(labels: pl.Series) -> pl.Series:
    """Gives labels that differ only in case, accents, spaces or dashes their commonest spelling.

    `audi ` and `Audi` become one, and so do `2012-2015` and `2012 - 2015`. In a tie, mixed case
    wins, and then the shorter.
    """
    labels = labels.str.strip_chars().str.replace_all(r"\s+", " ").str.normalize("NFC")
    counts = labels.drop_nulls().alias("label").value_counts()
    label = pl.col("label")
    mixed_case = (label != label.str.to_lowercase()) & (label != label.str.to_uppercase())
    ranked = counts.sort(
        "count", mixed_case, label.str.len_bytes(), label, descending=[True, True, False, False]
    )
    key = label.str.normalize("NFKD").str.to_lowercase().str.replace_all("[\u0300-\u036f]", "")
    key = key.str.strip_suffix(".").str.replace_all(r"([^ _\p{Pd}])[ _\p{Pd}]+", "$1 ")
    return labels.replace(ranked["label"], ranked.select(label.first().over(key)).to_series())


def tidy_hierarchy(table: pl.DataFrame) -> pl.DataFrame:
    """Gives each label one spelling, and fills in the make of a model that has only one."""
    table = table.with_columns(one_spelling(table[name]) for name in (*LEVELS, "color"))
    makes = pl.col("make").drop_nulls()
    only_make = pl.when(makes.n_unique() == 1).then(makes.first()).over("model")
    implied = pl.when(pl.col("model").is_not_null()).then(only_make)
    return table.with_columns(pl.col("make").fill_null(implied))
