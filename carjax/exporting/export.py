"""`carjax.export`: the options, and the steps that both formats share."""

import logging
from collections.abc import Sequence
from pathlib import Path

from carjax.config.defaults import DEFAULT_DETECTOR
from carjax.errors import CarjaxError
from carjax.exporting.card import CARD, model_card
from carjax.exporting.folder import export_folder
from carjax.exporting.small_form import write_small_form
from carjax.extras import require_extra
from carjax.inference.loading import PathLike, load

log = logging.getLogger(__name__)


def export(
    run: PathLike | None,
    output: PathLike,
    format: str = "onnx",
    *,
    precision: str = "float32",
    detector: str | None = DEFAULT_DETECTOR,
    labels: PathLike | Sequence[str] | None = None,
    backbone: str | None = None,
    closed_set: bool = False,
) -> Path:
    """Exports a trained model or, with None for `run`, a zero-shot one. Returns the folder.

    Args:
      output: a new or empty folder, or an earlier export, which is replaced.
      format: "onnx", or "carjax" for the form that `carjax.load` opens.
      precision: for ONNX, "float32" or "int8".
      detector: for ONNX, a Hub id or a folder, or None to leave the detector out.
      labels, backbone, closed_set: as for `carjax.load`.
    """
    _check_options(format, precision, detector, closed_set)
    folder = Path(output).expanduser()
    with export_folder(folder) as (draft, manifest):
        predictor = load(
            run,
            labels=labels,
            backbone=backbone,
            detector=detector or DEFAULT_DETECTOR,
            # The ONNX model is checked against float32. The small form keeps the run's precision.
            precision="float32" if format == "onnx" else None,
            closed_set=closed_set,
        )
        manifest["format"] = format
        if format == "onnx":
            from carjax.exporting.onnx_form import write_onnx_form

            manifest |= write_onnx_form(predictor, draft, precision, detector)
        else:
            manifest |= write_small_form(predictor.model, draft)
        run_folder = None if run is None else Path(run).expanduser()
        (draft / CARD).write_text(model_card(predictor, run_folder, manifest), "utf-8")
    size = sum((folder / name).stat().st_size for name in manifest["files"])
    log.info("Exported to %s: %.1f MB.", folder, size / 1e6)
    return folder


def _check_options(format: str, precision: str, detector: str | None, closed_set: bool) -> None:
    if format not in ("onnx", "carjax"):
        raise CarjaxError(f"The format is onnx or carjax; not {format!r}.")
    if precision not in ("float32", "int8"):
        raise CarjaxError(f"An export's precision is float32 or int8; not {precision!r}.")
    if format == "onnx":
        require_extra("export", "onnx", "onnxruntime")
    elif precision != "float32" or detector not in (None, DEFAULT_DETECTOR) or closed_set:
        raise CarjaxError(
            "--precision, --detector and --closed-set are for --format onnx. With --format carjax,"
            " whoever uses the model chooses them."
        )
