"""Invented cars drawn in the CompCars layout, since the real photos cannot be redistributed."""

from carjax.synthetic.layout import draw_sample

__all__ = ["draw_sample"]
