"""Makes one label of the several ways in which people type it."""

import polars as pl

from carjax.data.table import LEVELS


def one_spelling(labels: pl.Series) -> pl.Series:
    """`audi ` and `Audi` both become the commoner one, or in a tie the one in mixed case."""
    labels = labels.str.strip_chars().str.replace_all(r"\s+", " ").str.normalize("NFC")
    counts = labels.drop_nulls().alias("label").value_counts()
    label = pl.col("label")
    mixed = (label != label.str.to_lowercase()) & (label != label.str.to_uppercase())
    ranked = counts.sort("count", mixed, label, descending=[True, True, False])
    chosen = ranked.select(
        label.first().over(label.str.normalize("NFKC").str.to_lowercase())
    ).to_series()
    return labels.replace(ranked["label"], chosen)


def tidy_hierarchy(table: pl.DataFrame) -> pl.DataFrame:
    """One spelling for each label, and the make filled in where the model leaves no choice."""
    table = table.with_columns(one_spelling(table[name]) for name in (*LEVELS, "color"))
    makes = pl.col("make").drop_nulls()
    only_make = pl.when(makes.n_unique() == 1).then(makes.first()).over("model")
    implied = pl.when(pl.col("model").is_not_null()).then(only_make)
    return table.with_columns(pl.col("make").fill_null(implied))
