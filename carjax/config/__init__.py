"""Configs: every field and its default, the recipes, and the ways to load and change one."""

from carjax.config.defaults import classifier, head
from carjax.config.loading import load_config
from carjax.config.overrides import override
from carjax.config.recipes import make_config

__all__ = ["classifier", "head", "load_config", "make_config", "override"]
