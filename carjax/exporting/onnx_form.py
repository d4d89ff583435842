"""Writes the recognizer, the verifier and the detector in ONNX, and checks each against carjax."""

import logging
import shutil
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from carjax.data.photo import Photo
from carjax.data.table import LEVELS
from carjax.errors import CarjaxError
from carjax.exporting.check import drawn_photos, require_close, require_similar
from carjax.inference import whole_photos
from carjax.inference.answers import Classifier
from carjax.inference.predictor import Predictor
from carjax.models import detector as detection
from carjax.models.heads.head import Arrays
from carjax.models.hub import public_name
from carjax.models.network import unit_length
from carjax.onnx.convert import backbone_function, to_onnx
from carjax.onnx.files import save, save_sharing_weights
from carjax.onnx.runtime import Session
from carjax.storage import write_json
from carjax.verification.verifier import Verifier

log = logging.getLogger(__name__)

MODEL, LABELS, VERIFIER = "model.onnx", "labels.json", "verifier.onnx"
DETECTOR_WEIGHTS, EXAMPLE = "detector.weights", "example.py"


def write_onnx_form(
    predictor: Predictor, folder: Path, precision: str, detector_name: str | None
) -> dict[str, Any]:
    """Writes the files into `folder`, and returns the settings that go with them."""
    model, photos = predictor.model, drawn_photos()
    if model.parts:
        raise CarjaxError(
            "A part-based model cannot be exported to ONNX, since its region proposals and its"
            " search for parts are not one network. Share it with --format carjax."
        )
    if taken := {"pixels", "features", "familiarity"} & model.network.heads.keys():
        raise CarjaxError(
            f"ONNX needs the name `{taken.pop()}`, which a head has. Rename its column."
        )
    detector = predictor.detector if detector_name else None  # It may fail to download.
    features = _write_recognizer(predictor, folder, precision, photos)
    write_json(folder / LABELS, predictor.class_names)
    shutil.copyfile(Path(__file__).with_name(EXAMPLE), folder / EXAMPLE)
    fills = whole_photos.FILLS_THE_PHOTO if whole_photos.was_trained_on_them(model) else None
    settings: dict[str, Any] = {
        "precision": precision,
        "crop": asdict(predictor.embedder.cropper) | {"whole_photo_from": fills},
        "unfamiliar_below": model.unfamiliar_below,
        "verifier": model.verifier and _write_verifier(model.verifier, folder, features),
        "detector": None,
    }
    if detector and detector_name:
        name = public_name(detector_name)
        settings["detector"] = {"name": name} | _write_detector(detector, folder, photos[0])
    return settings


def _write_recognizer(
    predictor: Predictor, folder: Path, precision: str, photos: list[Photo]
) -> np.ndarray:
    """Writes model.onnx, and returns carjax's features of the photos that it was checked on."""
    log.info("Exporting the recognizer in %s.", precision)
    embedder, classifier = predictor.embedder, predictor.classifier
    embed = backbone_function(embedder.backbone, embedder.weights, precision)

    def recognize(pixels: jax.Array) -> Arrays:
        features = embed(pixels)
        params = jax.tree.map(jnp.asarray, classifier.params)
        return {"features": features} | _head_outputs(classifier, params, features)

    crops = np.stack([photo.crop(embedder.cropper) for photo in photos])
    save(to_onnx(recognize, pixels=crops), folder / MODEL)
    session, features = Session(folder / MODEL), embedder(crops)
    exported = session(pixels=crops)
    own_features, alone = exported.pop("features"), session(pixels=crops[:1])["features"]
    require_similar(
        np.vstack([own_features, alone]), np.vstack([features, features[:1]]), precision
    )
    # Rounding to int8 moves the probabilities, so there the heads are checked on their own.
    inputs = own_features if precision == "int8" else features
    expected = jax.jit(partial(_head_outputs, classifier))(classifier.params, inputs)
    require_close(MODEL, _with_probabilities(exported), _with_probabilities(expected))
    return features


def _head_outputs(classifier: Classifier, params: Any, features: jax.Array) -> Arrays:
    """Returns every class's probability, the class that carjax answers with, and the measures."""
    outputs = classifier.distributions(params, features)
    for name, prediction in classifier.predictions(params, features).items():
        if not classifier.heads[name].class_names:
            outputs |= {
                name if key == "value" else f"{name}/{key}": x for key, x in prediction.items()
            }
        # The levels' answers agree with one another, so they are not each level's likeliest class.
        for level in LEVELS:
            if level in prediction:
                outputs[f"{level}/answer"] = prediction[level]["classes"][:, 0]
        if "max_logit" in prediction:
            outputs["familiarity"] = prediction["max_logit"]
    return outputs


def _with_probabilities(outputs: Arrays) -> Arrays:
    """Replaces each answer by its probability, since rounding may break a tie either way."""
    outputs = jax.device_get(outputs)
    for level in LEVELS:
        if (answers := outputs.get(f"{level}/answer")) is not None:
            chosen = outputs[level][np.arange(len(answers)), answers]
            outputs[f"{level}/answer"] = np.where(answers >= 0, chosen, 0)
    return outputs


def _write_verifier(verifier: Verifier, folder: Path, features: np.ndarray) -> dict[str, Any]:
    model, (slope, intercept) = verifier.compact, verifier.calibrator.logistic.tolist()

    def verify(first: Any, second: Any) -> Arrays:
        llr = model.score(model.project(unit_length(first)), model.project(unit_length(second)))
        return {"llr": llr, "probability": jax.nn.sigmoid(slope * llr + intercept)}

    pairs = {"first": features, "second": features[::-1]}
    save(to_onnx(verify, **pairs), folder / VERIFIER)
    llr = np.asarray(verify(**pairs)["llr"])
    expected = {"llr": llr, "probability": verifier.calibrator.probability(llr)}
    require_close(VERIFIER, Session(folder / VERIFIER)(**pairs), expected)
    return {"file": VERIFIER, "threshold": verifier.calibrator.threshold_at(None)}


def _write_detector(detector: detection.Detector, folder: Path, photo: Photo) -> dict[str, Any]:
    """Writes a graph for each of the detector's shapes, whose position embeddings differ."""
    log.info("Exporting the detector.")

    def detect(pixels: jax.Array) -> Arrays:
        boxes, scores = detector._forward(detector.weights, pixels)
        return {"boxes": boxes, "scores": scores}

    shapes = {f"detector_{h}x{w}.onnx": [h, w] for h, w in detection.SHAPES.tolist()}
    inputs = {file: photo.resized(w, h)[None] for file, (h, w) in shapes.items()}
    models = ((file, to_onnx(detect, pixels=pixels)) for file, pixels in inputs.items())
    save_sharing_weights(models, folder / DETECTOR_WEIGHTS)
    for file, pixels in inputs.items():
        boxes, scores = detector.forward(pixels)
        exported = Session(folder / file)(pixels=pixels)
        require_close(file, exported, {"boxes": boxes, "scores": scores})
    return {
        "shapes": shapes,
        "min_score": detection.MIN_SCORE,
        "tight_crop_score": detection.TIGHT_CROP_SCORE,
        "tight_crop_area": detection.TIGHT_CROP_AREA,
        "same_iou": detection.SAME_IOU,
        "nested_iou": detection.NESTED_IOU,
        "nested_fraction": detection.NESTED_FRACTION,
    }
