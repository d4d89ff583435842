"""Backbones, their weights, and the heads on top of them."""
