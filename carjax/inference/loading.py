"""`carjax.load(run)`: opens a model, of whichever kind."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from carjax.config.defaults import DEFAULT_BACKBONE, DEFAULT_DETECTOR, DEFAULT_MARGIN
from carjax.errors import CarjaxError
from carjax.inference.predictor import Predictor
from carjax.models.network import Network, Variables
from carjax.models.pretrained import load_backbone
from carjax.models.saved import SavedModel
from carjax.progress import show_progress

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def load(
    run: PathLike | None = None,
    color_run: PathLike | None = None,
    *,
    labels: PathLike | Sequence[str] | None = None,
    backbone: str | None = None,
    detector: str = DEFAULT_DETECTOR,
    precision: str | None = None,
    closed_set: bool = False,
    cascade: float | None = None,
) -> Predictor:
    """Opens a trained model or, without `run`, names cars zero-shot.

    Args:
      run: a run's folder.
      color_run: a run that gives the color.
      labels: for zero-shot, names or a file with one a line. By default the built-in catalog.
      backbone: for zero-shot, a SigLIP or CLIP checkpoint.
      detector: a Hub id or a folder. It is loaded when it is first needed.
      precision: by default the one that suits this hardware.
      closed_set: take every car to be of one of the run's classes, or of the `labels`.
      cascade: keep a coarse pass's answers that are this likely. By default, as the run does.
    """
    show_progress()
    # Each kind of model imports only what it needs, so that a command starts sooner.
    if run is None:
        from carjax.inference import zero_shot

        leaves = () if labels is None else zero_shot.zero_shot_classes(labels)
        model, tower = zero_shot.zero_shot_model(
            backbone or DEFAULT_BACKBONE, precision or "auto", leaves
        )
        model = zero_shot.with_appearance_heads(model, tower)
        if not (closed_set and leaves):
            model = zero_shot.with_catalog(model, tower)
    elif labels is not None or backbone:
        raise CarjaxError("A run has its own labels and backbone. Those options are for zero-shot.")
    else:
        model = _open(run, precision)
    model = model.with_cascade(cascade)
    color_model = None if color_run is None else _color_only(_open(color_run, precision), color_run)
    if model.parts:
        from carjax.inference.part_predictor import PartPredictor

        return PartPredictor(model, color_model, closed_set)
    return Predictor(model, color_model, detector, precision, closed_set)


def load_features_only(backbone_name: str, detector: str, precision: str | None) -> Predictor:
    """Returns a predictor with no heads, which can only detect and embed."""
    backbone, weights = load_backbone(backbone_name)
    network = Network(backbone.configured(precision or "auto", as_published=True), {})
    model = SavedModel(network, Variables(weights, {}, {}), DEFAULT_MARGIN)
    return Predictor(model, None, detector, precision)


def _open(run: PathLike, precision: str | None) -> SavedModel:
    model = SavedModel.load(Path(run).expanduser()).with_precision(precision)
    if model.trained_on.get("synthetic"):
        log.warning("This model was trained on the synthetic sample, and knows no real cars.")
    return model


def _color_only(model: SavedModel, run: PathLike) -> SavedModel:
    if model.parts:
        raise CarjaxError(f"{run} is part-based, and cannot give another run's color.")
    if "color" not in model.network.heads:
        raise CarjaxError(f"{run} has no color head. Train one with the `color` config.")
    network = replace(model.network, heads={"color": model.network.heads["color"]})
    return replace(model, network=network, catalog=None)
