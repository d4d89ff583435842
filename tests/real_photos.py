"""Configs, tables and cached features of the real photos, for the slow tests."""

import carjax
from carjax.config import override
from carjax.data.loading import load_dataset
from carjax.models.features import cached_features


def config(name, root, changes=None):
    settings = {"data.root": root, "eval.report": False}
    return override(carjax.load_config(name), settings | (changes or {}))


def stanford(real, split):
    return load_dataset(config("stanford_cars", real / "stanford_cars").data).rows(split)


def features_of(model, table):
    """What `predict` would compute for these photos, from the cache."""
    network, weights = model.model.network, model.model.variables.backbone
    features = cached_features(network.backbone, weights, 0.1, table, carjax.load_config("custom"))
    return features.features


def as_own_table(table, path):
    table.select("image", "make", "model", "year", "x1", "y1", "x2", "y2", "split").write_csv(path)
    return config("custom", path, {"verifier.enabled": False})
