"""The heads that a config declares, built for the labels that the data has."""

import logging
from dataclasses import asdict
from typing import Any

import polars as pl
from ml_collections import ConfigDict

from carjax.data.table import attribute_columns
from carjax.errors import CarjaxError
from carjax.models.heads.columns import Categorical, Continuous
from carjax.models.heads.head import Head
from carjax.models.heads.tree import Tree

log = logging.getLogger(__name__)

HEADS: dict[str, type[Head]] = {"tree": Tree, "categorical": Categorical, "continuous": Continuous}
# The config's entry for every attribute column that has no entry of its own.
OTHER = "other"
MOST_CATEGORIES = 200


def register_head(kind: str, head: type[Head]) -> None:
    HEADS[kind] = head


def build_heads(declared: ConfigDict, table: pl.DataFrame, needed: bool = True) -> dict[str, Head]:
    """One head for each task that the training rows in `table` have labels for."""
    kinds = {name: head.kind for name, head in declared.items() if name != OTHER and head.weight}
    if OTHER in declared and declared[OTHER].weight:
        kinds |= _other_kinds(table, declared)
    heads, skipped = {}, []
    for name, kind in kinds.items():
        if head := _kind(kind).from_table(name, table, head_settings(declared, name)):
            heads[name] = head
        else:
            skipped.append("make, model and year" if kind == "tree" else name)
    if needed and not heads:
        raise CarjaxError(
            f"The training photos have no labels for {', '.join(skipped) or 'a head'}."
        )
    if skipped:
        log.info("Skipped, as the training photos have no such labels: %s.", ", ".join(skipped))
    return heads


def head_settings(declared: ConfigDict, name: str) -> ConfigDict:
    return declared[name if name in declared else OTHER]


def head_to_json(head: Head) -> dict[str, Any]:
    return {
        "kind": next(name for name, kind in HEADS.items() if kind is type(head)),
        **asdict(head),
    }


def head_from_json(saved: dict[str, Any]) -> Head:
    fields = dict(saved)
    return _kind(fields.pop("kind"))(**fields)


def _kind(name: str) -> type[Head]:
    if name not in HEADS:
        raise CarjaxError(
            f"There is no head of the kind {name!r}, only {', '.join(HEADS)}. For one of your own,"
            " name its module with --plugin."
        )
    return HEADS[name]


def _other_kinds(table: pl.DataFrame, declared: ConfigDict) -> dict[str, str]:
    kinds = {}
    for name in (name for name in attribute_columns(table) if name not in declared):
        values = table[name].drop_nulls()
        if values.dtype.is_float() and not name.endswith("_id"):
            kinds[name] = "continuous"
        elif 2 <= values.n_unique() <= min(MOST_CATEGORIES, len(values) / 2):
            kinds[name] = "categorical"
        else:
            log.info("The column %s gets no head: it reads as notes, not as categories.", name)
    return kinds
