"""The heads that a config declares, built for the labels that the data has."""

import logging
from dataclasses import MISSING, asdict, fields, replace
from typing import Any

import polars as pl
from ml_collections import ConfigDict

from carjax.config.defaults import HEAD_FIELDS
from carjax.data.table import attribute_columns
from carjax.errors import CarjaxError
from carjax.models.heads.columns import Categorical, Continuous
from carjax.models.heads.head import Head
from carjax.models.heads.tree import Tree
from carjax.plugins import Registry

log = logging.getLogger(__name__)

HEADS = Registry[type[Head]](
    "kind of head", {"tree": Tree, "categorical": Categorical, "continuous": Continuous}
)
# The config's entry for every attribute column that has no entry of its own.
OTHER = "other"
MAX_CATEGORIES = 200


def register_head(kind: str, head: type[Head]) -> None:
    """Adds a kind of head, which a config can then name as `heads.NAME.kind`."""
    HEADS[kind] = head


def build_heads(declared: ConfigDict, table: pl.DataFrame, needed: bool = True) -> dict[str, Head]:
    """Returns a head for each task that the training rows in `table` have labels for."""
    kinds = {name: head.kind for name, head in declared.items() if name != OTHER and head.weight}
    if OTHER in declared and declared[OTHER].weight:
        kinds |= _other_kinds(table, declared)
    heads, skipped = {}, []
    for name, kind in kinds.items():
        settings = head_settings(declared, name)
        if head := HEADS[kind].from_table(name, table, settings):
            # A registered kind's own fields take their values from the config.
            own = [f.name for f in fields(head) if f.default is not MISSING and f.name in settings]
            heads[name] = replace(head, **{n: settings[n] for n in own if n not in HEAD_FIELDS})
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
    return HEADS[saved["kind"]](**{key: value for key, value in saved.items() if key != "kind"})


def _other_kinds(table: pl.DataFrame, declared: ConfigDict) -> dict[str, str]:
    """Chooses a kind of head for each attribute column that the config does not name."""
    kinds, chosen = {}, declared[OTHER].kind
    for name in (name for name in attribute_columns(table) if name not in declared):
        values = table[name].drop_nulls()
        if chosen != "auto":
            kinds[name] = chosen
        elif values.dtype.is_float() and not name.endswith("_id"):
            kinds[name] = "continuous"
        elif 2 <= values.n_unique() <= min(MAX_CATEGORIES, len(values) / 2):
            kinds[name] = "categorical"
        else:
            log.info("The column %s gets no head: it reads as notes, not as categories.", name)
    return kinds
