"""Every field of a config, with its default and its meaning. docs/fields.md is made from this."""

from collections.abc import Mapping
from typing import Any, NamedTuple

DEFAULT_BACKBONE = "google/siglip2-base-patch16-224"
DEFAULT_BACKBONE_NAMES = (DEFAULT_BACKBONE, "siglip2_base_224")
DEFAULT_MARGIN = 0.1
DEFAULT_DETECTOR = "facebook/detr-resnet-50"
CONSTRAINTS = ("null", "box", "mixture", "neighbors")
PRECISIONS = ("auto", "float32", "bfloat16", "int8")
POSITIVE, BELOW_ONE, AT_MOST_ONE, AT_LEAST_TWO = "above 0", "below 1", "at most 1", "at least 2"


class Field(NamedTuple):
    """One config field. `default` is its value under `fast`. No number may be negative."""

    default: Any
    meaning: str
    allowed: str | tuple[str, ...] | None = None  # One of the limits above, or the choices.
    kind: type | None = None  # Needed where the default does not show it. A path is `object`.


def _path(default: str | None, meaning: str) -> Field:
    return Field(default, meaning, kind=object)


FIELDS: Mapping[str, Field] = {
    "name": Field("custom", "The start of the default workdir's name."),
    "recipe": Field("fast", "A named set of values for the fields that you leave alone."),
    "seed": Field(0, "Seeds the initial weights, batches, augmentation and `photos_per_class`."),
    "init_from": _path(None, "An earlier run, whose backbone this one starts from."),
    "losses": Field(("heads",), "The losses that are summed. Settings go in `loss.NAME`."),
    "evaluators": Field(
        ("classification", "attributes", "verification"),
        "What is measured on validation and test photos. Settings go in `evaluator.NAME`.",
    ),
    "data.source": Field("custom", "The reader for the data's layout."),
    "data.root": _path(None, "A folder, a table, or `hf://OWNER/NAME`."),
    "data.split_lists": _path(None, "For CompCars, a folder with other lists, such as 70/30."),
    "data.folders": Field("", "What class folders stand for, such as `make/model`."),
    "data.columns": Field("", "What columns or folder levels mean: `Car Make=make,Trim=ignore`."),
    "data.box_format": Field(
        "", "`xyxy`, `xywh`, `cxcywh` or `yxyx`, perhaps with `_normalized` or `_percent`."
    ),
    "data.exclude": _path(None, "A table of photos to leave out."),
    "data.unlabelled": _path(None, "A folder of further photos, for a student to learn from."),
    "data.crop": Field(
        "box",
        "Crop to the data's boxes, to the largest detected car, or not at all.",
        ("box", "detector", "none"),
    ),
    "data.detector": _path(DEFAULT_DETECTOR, "The detector's Hub id or folder."),
    "data.margin": Field(DEFAULT_MARGIN, "Added on each side of a box, as a fraction of its size."),
    "data.val_fraction": Field(0.1, "Held out for validation, if the data has none.", BELOW_ONE),
    "data.test_fraction": Field(0.2, "Held out for testing, if the data has none.", BELOW_ONE),
    "data.set_aside": Field(0.0, "The fraction of models kept for verification alone.", BELOW_ONE),
    "data.unseen_classes": Field(
        0.0,
        "Test retrieval on this last fraction of the classes, and train on the rest.",
        BELOW_ONE,
    ),
    "data.tune_on_verification": Field(
        0.0, "The fraction of the verification models that is moved to training.", BELOW_ONE
    ),
    "data.split_seed": Field(0, "Seeds the splits, so that runs of several seeds share them."),
    "data.viewpoint": Field(None, "Train and test on this viewpoint alone.", kind=str),
    "data.part": Field(None, "Train and test on close-ups of this part alone.", kind=str),
    "data.photos_per_class": Field(None, "Train on at most this many per class.", POSITIVE, int),
    "data.workers": Field(None, "Decoding threads. Unset is one per core.", POSITIVE, int),
    "model.backbone": _path(DEFAULT_BACKBONE, "A Hub id, a folder, or a listed name."),
    "model.pretrained": Field(True, "False starts from random weights."),
    "model.frozen": Field("all", "The last frozen stage, such as `block_9`, or `all` or `none`."),
    "model.projection": Field(0, "The width of a trained linear last stage. Zero is none."),
    "model.image_size": Field(None, "In pixels. Unset is the backbone's own.", kind=int),
    "model.ellipse": Field(False, "Blank each crop's corners, as Sighthound does for color."),
    "model.catalog": Field(
        True, "Save the catalog with the model, so that it names other cars too."
    ),
    "model.cascade": Field(
        0.0, "Keep a coarse pass's answers that are this likely. Zero is no such pass.", AT_MOST_ONE
    ),
    "model.precision": Field("auto", "The arithmetic of the backbone's products.", PRECISIONS),
    "augment.flip": Field(False, "Mirror half of the photos."),
    "augment.rotation": Field(0.0, "Rotate by at most this many degrees, either way."),
    "augment.quarter_turns": Field(0.0, "The chance of a turn by 90, 180 or 270°.", AT_MOST_ONE),
    "augment.translation": Field(0.0, "Shift by at most this fraction of the side.", AT_MOST_ONE),
    "augment.crop": Field(0.0, "Crop away at most this fraction of the area.", BELOW_ONE),
    "augment.noise": Field(0.0, "Gaussian noise, as a fraction of the pixels' range.", AT_MOST_ONE),
    "augment.motion_blur": Field(0.0, "Blur over at most this fraction of the side.", AT_MOST_ONE),
    "augment.grayscale": Field(0.0, "The chance of removing all color.", AT_MOST_ONE),
    "augment.erasing": Field(0.0, "The chance of covering a rectangle with noise.", AT_MOST_ONE),
    "augment.mixup": Field(0.0, "The alpha of mixup's Beta distribution."),
    "train.epochs": Field(20, "Passes over the training photos.", POSITIVE),
    "train.batch_size": Field(256, "Photos in a step, over all devices and hosts.", POSITIVE),
    "train.accumulate": Field(1, "Split a batch into this many microbatches.", POSITIVE),
    "train.optimizer": Field("adamw", "SGD has a momentum of 0.9.", ("adamw", "sgd")),
    "train.learning_rate": Field(3e-3, "The heads' peak learning rate.", POSITIVE),
    "train.backbone_rate": Field(
        None, "The backbone's rate, as a fraction of the heads'. Unset is its family's.", kind=float
    ),
    "train.layer_decay": Field(1.0, "Each stage's rate, relative to the next stage's.", POSITIVE),
    "train.schedule": Field(
        "cosine",
        "`step` divides the rate by ten halfway.",
        ("cosine", "linear", "constant", "step"),
    ),
    "train.warmup": Field(0.05, "The fraction of the steps over which the rate rises.", BELOW_ONE),
    "train.weight_decay": Field(0.0, "Applies to the backbone's kernels. Heads have `penalty`."),
    "train.clip_norm": Field(0.0, "Clip the backbone's gradient to this norm. Zero is off."),
    "train.balanced": Field(False, "Sample every class equally often."),
    "train.samples_per_class": Field(0, "Fill a batch with classes of this many photos each."),
    "train.average": Field(
        0.0, "Keep an EMA of the weights, over about this last fraction of the steps.", AT_MOST_ONE
    ),
    "train.angular_margin": Field(0.0, "Adds the `arcface` loss, with this margin in radians."),
    "train.teacher": _path(None, "A run to learn from. It adds the `distillation` loss."),
    "train.probe_epochs": Field(0, "Epochs in which the heads first train alone."),
    "train.adapter_rank": Field(0, "Tune dense layers by low-rank adapters (LoRA). Zero is off."),
    "train.interpolation": Field(
        0.0, "Move tuned weights back toward their start by this fraction (WiSE-FT).", BELOW_ONE
    ),
    "train.refit": Field(True, "After validation, train again with the validation photos too."),
    "train.checkpoint_minutes": Field(5.0, "The longest time between two checkpoints."),
    "eval.every": Field(10, "Epochs between validations. The last epoch has one too.", POSITIVE),
    "eval.batch_size": Field(None, "The batch size for passes with no gradient.", POSITIVE, int),
    "eval.calibration_folds": Field(5, "Folds that calibrate if `val` is small. Zero uses `val`."),
    "eval.only": Field(False, "Train nothing, and test the run that `init_from` names."),
    "eval.known_models_only": Field(False, "In an evaluation, skip models that the run lacks."),
    "eval.report": Field(True, "Write report.html. `carjax report` can write it later."),
    "parts.enabled": Field(False, "Detect the object and its parts, and classify their features."),
    "parts.proposals": Field(
        "learned", "Where region proposals come from.", ("learned", "selective_search")
    ),
    "parts.constraint": Field("neighbors", "The geometric constraint on parts.", CONSTRAINTS),
    "parts.given_box": Field(False, "Classify from the data's object boxes, not detected ones."),
    "parts.stage": Field(
        None, "The stage that the detectors read. Unset is the last of stride 20 or less.", kind=str
    ),
    "parts.batch_size": Field(8, "The batch size for training the detectors.", POSITIVE),
    "parts.jitter": Field(0.3, "Shift the feature map's edges by up to half of this.", BELOW_ONE),
    "parts.main": Field(
        "bumper,hood,glass,light",
        "Parts with one of these words in their names, or else all, are averaged and classified.",
    ),
    "parts.weight": Field(0.5, "The weight of the parts' features, relative to the object's."),
    "verifier.enabled": Field(True, 'Fit and test the "same model?" verifier.'),
    "verifier.pca_sizes": Field((20, 50, 75, 100, 200), "Cross-validation picks one.", POSITIVE),
    "verifier.folds": Field(5, "Folds of whole models, for choosing thresholds.", AT_LEAST_TWO),
    "verifier.rounds": Field(5, "Iterations of EM."),
    "verifier.exact": Field(True, "False takes the 2012 paper's approximate update."),
    "verifier.smoothing": Field(0.1, "Add this multiple of W to the between-class covariance B."),
    "verifier.normalize": Field(True, "Length-normalize the projected features before scoring."),
    "verifier.cosine_below": Field(
        40, "With fewer models than this, mix in cosine. Zero never does."
    ),
    "verifier.svm": Field(False, "Also fit the CompCars paper's polynomial SVM."),
}

# The fields of each `heads.NAME`, at an attribute's defaults.
HEAD_FIELDS: Mapping[str, Field] = {
    "kind": Field("auto", "`tree`, `categorical`, `continuous`, or a kind that you register."),
    "attribute": Field(True, "False makes it a classifier, which is scored on the test split."),
    "weight": Field(1.0, "The weight of its loss. Zero removes the head."),
    "backbone_share": Field(0.0, "The fraction of its gradient that reaches a tuned backbone."),
    "penalty": Field(1.0, "An L2 penalty on the distance from its initial weights."),
    "prior": Field(0.0, "A further L2 penalty, which is divided by the number of photos."),
    "label_smoothing": Field(0.0, "Label smoothing, for a head with classes.", AT_MOST_ONE),
    "text_prior": Field(0.0, "It starts from the zero-shot classifier, with at most this weight."),
    "whiten": Field(False, "Shrink the directions in which features vary within its classes."),
    "logarithmic": Field(False, "Learn a measure's logarithm, if it is always above zero."),
    "opposites": Field("", "Captions for a measure's text prior: `high / low; high / low`."),
}
STRUCTURE = Field("tree", "For a tree. The others are ablations.", ("tree", "flat", "independent"))
CLASSIFIER: Mapping[str, Any] = {
    "attribute": False,
    "backbone_share": 1.0,
    "penalty": 0.0,
    "prior": 200.0,
    "whiten": True,
    "text_prior": 0.4,
}
HEADS: Mapping[str, Mapping[str, Any]] = {
    "tree": {"kind": "tree", **CLASSIFIER},
    "max_speed": {
        "kind": "continuous",
        "logarithmic": True,
        "whiten": True,
        "penalty": 3.0,
        "text_prior": 0.5,
        "opposites": "very fast, powerful car / slow, weak car; fast car / slow car;"
        " supercar / economy car; luxury car / work truck; high-performance car / cheap car;"
        " car with a high max speed / car with a low max speed; sports car / van",
    },
    "displacement": {"kind": "continuous"},
    "doors": {"kind": "categorical"},
    "seats": {"kind": "categorical"},
    "type": {"kind": "categorical", "text_prior": 1.0},
    "viewpoint": {"kind": "categorical", **CLASSIFIER, "backbone_share": 0.0, "text_prior": 0.0},
    "other": {"kind": "auto"},  # For every further column of attributes.
}
