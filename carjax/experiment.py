"""What the losses and evaluators of one run can know about it, and how they are built."""

import dataclasses
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl
from ml_collections import ConfigDict

from carjax.config.building import convert
from carjax.data.masks import SplitMask, split_masks
from carjax.data.table import Dataset
from carjax.errors import CarjaxError
from carjax.models.heads.head import Arrays
from carjax.models.network import Network
from carjax.models.saved import SavedModel


@dataclass(frozen=True, eq=False)
class Experiment:
    """One network on one data set.

    Attributes:
      feature_count: the width of the features that the heads take.
      tuned_on: for each row of the table, whether its photo has shaped the backbone, or will.
      features_are_fixed: true if this run does not change the backbone.
      teacher: the model of `train.teacher`.
    """

    config: ConfigDict
    dataset: Dataset
    network: Network
    feature_count: int
    tuned_on: np.ndarray
    features_are_fixed: bool = True
    teacher: SavedModel | None = None

    @cached_property
    def masks(self) -> dict[str, SplitMask]:
        return split_masks(self.dataset.table, self.config.data.split_seed)

    def labels(self, mask: SplitMask) -> dict[str, Arrays]:
        """Returns each head's labels for every row of the table, missing outside `mask`."""
        table, labels = self.dataset.table, {}
        for name, head in self.network.heads.items():
            counted = pl.Series(mask.attributes if head.attribute else mask.classes)
            columns = [column for column in head.columns if column in table.columns]
            labels[name] = head.encode(table.with_columns(pl.when(counted).then(pl.col(columns))))
        return labels

    def rows_of(self, ids: pl.Series) -> np.ndarray:
        """Returns the position in the table of each `id`."""
        known = self.dataset.table["id"]
        return ids.replace_strict(known, np.arange(len(known)), return_dtype=pl.Int64).to_numpy()

    def build(self, component: Any, path: str, **defaults: Any) -> Any:
        """Returns a registered class's instance, or a registered function with its settings.

        `path` is the config's section for it, such as `loss.arcface`.
        """
        settings = defaults | component_settings(component, path, self.config)
        configured = partial(component, **settings)
        return configured(self) if inspect.isclass(component) else configured


def component_settings(component: Any, path: str, config: ConfigDict) -> dict[str, Any]:
    """Returns what the config sets among a dataclass's fields or a function's defaults."""
    if dataclasses.is_dataclass(component):
        declared = {f.name: f.default for f in dataclasses.fields(component)[1:] if f.init}
    else:
        parameters = inspect.signature(component).parameters.values()
        declared = {p.name: p.default for p in parameters if p.default is not p.empty}
    section, name = path.split(".")
    given: Mapping[str, Any] = config[section].get(name, {})
    given = {key: value for key, value in given.items() if (section, key) != ("loss", "weight")}
    for key in given.keys() - declared.keys():
        raise CarjaxError(f"{path} has no setting {key}. It has: {', '.join(declared) or 'none'}.")
    return {key: convert(given[key], type(declared[key]), f"{path}.{key}") for key in given}
