"""Every field of a config, at the value that the `fast` recipe gives it."""

from typing import Any

from ml_collections import ConfigDict, FieldReference
from ml_collections.config_dict import placeholder

DEFAULT_BACKBONE = "google/siglip2-base-patch16-224"
DEFAULT_MARGIN = 0.1
DEFAULT_DETECTOR = "facebook/detr-resnet-50"
CONSTRAINTS = ("null", "box", "mixture", "neighbors")
PRECISIONS = ("auto", "float32", "bfloat16", "int8")
MAX_SPEED = {
    "logarithmic": True,
    "whiten": True,
    "penalty": 3.0,
    "text_prior": 0.5,
    "opposites": "very fast, powerful car / slow, weak car; fast car / slow car;"
    " supercar / economy car; luxury car / work truck; high-performance car / cheap car;"
    " car with a high max speed / car with a low max speed; sports car / van",
}


def head(kind: str, **changes: Any) -> ConfigDict:
    """A head's settings. The defaults are an attribute's, and leave the other heads untouched."""
    settings = ConfigDict(
        {
            "kind": kind,  # tree, categorical or continuous.
            "attribute": True,  # False scores it as a classifier, on the test photos.
            "weight": 1.0,  # Of its loss. Zero removes the head.
            "backbone_share": 0.0,  # How much of its gradient reaches a backbone that is tuned.
            "penalty": 1.0,  # On the squared weights, for each photo.
            "prior": 0.0,  # The same, for all photos together, so it fades as they grow.
            "label_smoothing": 0.0,
            "text_prior": 0.0,  # At most this weight on zero-shot logits. For a frozen SigLIP.
            "whiten": False,  # Damp what varies within its classes. For a frozen backbone.
            "logarithmic": False,  # Learn a measure's logarithm, if it is always above zero.
            "opposites": "",  # A measure's text prior: "high / low; high / low".
        }
    )
    settings.update(changes)
    return settings


def classifier(kind: str, **changes: Any) -> ConfigDict:
    usual = {"attribute": False, "backbone_share": 1.0, "penalty": 0.0, "prior": 200.0}
    return head(kind, **usual | {"whiten": True, "text_prior": 0.4} | changes)


def default_config() -> ConfigDict:
    return ConfigDict(
        {
            "name": "custom",
            "recipe": "fast",
            "seed": 0,
            "init_from": _path(),  # An earlier run, whose backbone this one starts from.
            "data": _data(),
            "model": {
                "backbone": _path(DEFAULT_BACKBONE),  # A Hub id, a folder, or a listed name.
                "pretrained": True,  # False trains from scratch.
                "frozen": "all",  # The last frozen stage, such as block_9, or all, or none.
                "image_size": placeholder(int),  # By default, the backbone's own.
                "ellipse": False,  # Blank the corners, as the Sighthound paper does for color.
                "precision": "auto",  # Of the backbone's products: float32, bfloat16 or int8.
            },
            "heads": {
                "tree": classifier("tree", structure="tree"),
                "max_speed": head("continuous", **MAX_SPEED),
                "displacement": head("continuous"),
                "doors": head("categorical"),
                "seats": head("categorical"),
                "type": head("categorical", text_prior=1.0),
                "other": head("auto"),  # For any further column of attributes.
            },
            "augment": {
                "flip": False,
                **dict.fromkeys(("rotation", "quarter_turns", "translation", "crop"), 0.0),
                **dict.fromkeys(("noise", "motion_blur", "grayscale", "erasing", "mixup"), 0.0),
            },
            "train": _train(),
            "eval": {
                "every": 10,  # Epochs between validations. The last epoch always has one.
                "batch_size": placeholder(int),  # Of any pass that learns nothing.
                "only": False,  # Train nothing, and test the run that `init_from` names.
                "known_models_only": False,  # Leave out test photos of models never trained on.
                "report": True,  # False leaves report.html to `carjax report`.
            },
            "parts": _parts(),
            "verifier": {
                "enabled": True,
                "pca_sizes": (20, 50, 75, 100, 200),  # Held-out models choose among them.
                "folds": 5,
                "rounds": 5,  # Of EM.
                "exact": True,  # False takes the 2012 paper's approximate update.
                "smoothing": 0.1,  # How much of W is added to B.
                "normalize": True,  # Give the projected features one length before scoring them.
                "svm": False,  # Also fit the CompCars paper's polynomial SVM.
            },
        }
    )


def _data() -> dict[str, Any]:
    return {
        "source": "custom",
        "root": _path(),
        "split_lists": _path(),  # CompCars: a folder with other lists, as for 70/30.
        "folders": "",  # What class folders stand for, such as make/model. By default, their depth.
        "columns": "",  # How to read a table's columns, where its headers do not say.
        "box_format": "",  # The convention of a table's boxes, where its headers do not say.
        "exclude": _path(),  # A CSV table of photos to leave out.
        "crop": "box",  # Or detector, or none for the whole photo.
        "detector": _path(DEFAULT_DETECTOR),  # A Hub id or a folder.
        "margin": DEFAULT_MARGIN,  # Added on each side of a box, as a share of its size.
        "val_fraction": 0.1,  # Of the training photos, unless the source has its own.
        "test_fraction": 0.2,  # The same.
        "set_aside": 0.0,  # A share of the models that is kept for verification alone.
        "tune_on_verification": 0.0,  # A share of the verifier's models that is trained on instead.
        "split_seed": 0,  # Apart from `seed`, so that runs of several seeds share their splits.
        "viewpoint": placeholder(str),  # Train and test on this one alone.
        "part": placeholder(str),  # The same, for close-ups.
        "photos_per_class": placeholder(int),  # Train on at most so many.
        "workers": placeholder(int),  # Threads that decode photos. By default, one a core.
    }


def _train() -> dict[str, Any]:
    return {
        "epochs": 20,
        "batch_size": 256,  # Over all devices and hosts.
        "accumulate": 1,  # Take each batch in so many pieces, to save memory.
        "optimizer": "adamw",  # Or sgd, with momentum 0.9.
        "learning_rate": 3e-3,  # Of the heads.
        "backbone_rate": placeholder(float),  # As a share of that. By default, its family's.
        "layer_decay": 1.0,  # Each stage's rate, as a share of the next one's.
        "schedule": "cosine",  # Or linear, constant, or step: a tenth from halfway.
        "warmup": 0.05,  # As a share of the steps.
        "weight_decay": 0.0,  # On the backbone's kernels. Heads have their own penalty.
        "clip_norm": 0.0,  # Of the backbone's gradient. Zero turns it off.
        "balanced": False,  # Draw every class equally often.
        "average": 0.0,  # Keep the mean of the weights over about this last share of the steps.
        "angular_margin": 0.0,  # In radians. Adds an ArcFace loss over models, for verification.
        "probe_epochs": 0,  # Train the heads alone first.
        "refit": True,  # After validation, train again with the validation photos.
        "checkpoint_minutes": 5.0,  # The longest wait. Every validation saves one too.
    }


def _parts() -> dict[str, Any]:
    return {
        "enabled": False,  # Part-based R-CNN: detect the object and its parts, then classify.
        "proposals": "learned",  # Or selective_search.
        "constraint": "neighbors",  # Or null, box or mixture. The detectors are scored under all.
        "given_box": False,  # Classify from the data's own object boxes, not the detected ones.
        "stage": placeholder(str),  # Whose map the detectors read. By default, the last fine one.
        "batch_size": 8,  # Of the detectors. train.batch_size is the classifier's.
        "jitter": 0.3,  # In training, each edge of a map moves by at most half this share.
        # Parts with one of these words in their names, or else all, are averaged and classified.
        "main": "bumper,hood,glass,light",
        "weight": 0.5,  # Of a part's features in the classifier, against the object's.
    }


def _path(default: str | None = None) -> FieldReference:
    """A field that takes text or a `pathlib.Path`."""
    return FieldReference(default, field_type=object)
