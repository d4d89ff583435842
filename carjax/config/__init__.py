"""Configs: every field and its default, the recipes, and the ways to load and change one."""

from carjax.config.building import classifier, head, make_config, override
from carjax.config.loading import load_config

__all__ = ["classifier", "head", "load_config", "make_config", "override"]
