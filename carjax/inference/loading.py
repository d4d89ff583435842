"""`carjax.load(run)`: opens a model, of whichever kind."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from carjax.config.defaults import DEFAULT_BACKBONE, DEFAULT_DETECTOR
from carjax.errors import CarjaxError
from carjax.inference.part_recognizer import PartRecognizer
from carjax.inference.recognizer import Recognizer
from carjax.inference.saved import SavedModel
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
) -> Recognizer:
    """Opens a trained model or, without `run`, names cars zero-shot.

    Args:
      run: a run's folder.
      color_run: a run that gives the color.
      labels: for zero-shot, names or a file with one a line. By default the built-in catalog.
      backbone: for zero-shot, a SigLIP checkpoint.
      detector: a Hub id or a folder. It is loaded when it is first needed.
      precision: by default the one that the model was trained at.
    """
    show_progress()
    if run is None:
        from carjax.inference.zero_shot import zero_shot_model  # A trained run starts sooner.

        models = [zero_shot_model(backbone or DEFAULT_BACKBONE, labels, precision or "auto")]
    elif labels is not None or backbone:
        raise CarjaxError("A run has its own labels and backbone. Those options are for zero-shot.")
    else:
        models = [SavedModel.load(Path(run).expanduser(), precision)]
    if color_run is not None:
        models.append(
            _color_only(SavedModel.load(Path(color_run).expanduser(), precision), color_run)
        )
    if any(model.trained_on.get("synthetic") for model in models):
        log.warning("This model was trained on the synthetic sample, and knows no real cars.")
    if finder := models[0].finder:
        return PartRecognizer(models, finder)
    return Recognizer(models, detector, exact=precision == "float32")


def _color_only(model: SavedModel, run: PathLike) -> SavedModel:
    if model.finder:
        raise CarjaxError(f"{run} is part-based, and cannot give another run's color.")
    if "color" not in model.network.heads:
        raise CarjaxError(f"{run} has no color head. Train one with the `color` config.")
    return replace(
        model, network=replace(model.network, heads={"color": model.network.heads["color"]})
    )
