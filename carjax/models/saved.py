"""A run's `model/` folder: one JSON file and one of arrays, and no pickle."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from carjax import migrations
from carjax.errors import CarjaxError
from carjax.feature_store import checksum
from carjax.models.backbone import Backbone, Weights
from carjax.models.cascade import require_coarse_pass
from carjax.models.heads import head_from_json, head_to_json
from carjax.models.hub import fetch_latest, repository_named_by
from carjax.models.network import Network, Variables
from carjax.models.pretrained import load_backbone
from carjax.models.scaler import Scaler
from carjax.storage import atomic_write, read_json, write_json
from carjax.verification.calibration import Calibrator
from carjax.verification.joint_bayesian import JointBayesianModel
from carjax.verification.verifier import Verifier

DESCRIPTION, ARRAYS = "model.json", "weights.safetensors"


class Section(NamedTuple):
    """JSON settings and arrays that a higher layer saves with a model, and alone reads."""

    settings: dict[str, Any]
    arrays: dict[str, Any]


@dataclass(frozen=True)
class SavedModel:
    """Everything that prediction needs.

    Attributes:
      margin: what was added around each box in training, as a fraction of its size.
      unfamiliar_below: a car whose max-logit score is below this is like none trained on.
      familiarity: the mean and standard deviation of that score on held-out photos.
      catalog: the text features with which it names cars outside its classes.
      cascade: if above zero, a coarse pass answers first, and keeps answers this likely or more.
      trained_on: the data set's name, whether it is synthetic, how its photos were cropped,
        whether the backbone is as published, and what `precision=auto` meant on that hardware.
    """

    network: Network
    variables: Variables
    margin: float
    unfamiliar_below: float | None = None
    verifier: Verifier | None = None
    why_no_verifier: str | None = "its run did not evaluate verification"
    trained_on: dict[str, Any] = field(default_factory=dict)
    parts: Section | None = None
    familiarity: Sequence[float] | None = None
    catalog: Section | None = None
    cascade: float = 0.0

    @property
    def own_heads(self) -> list[str]:
        """The heads that were trained, or that have a user's labels, and no zero-shot extras."""
        heads = self.network.heads
        names = self.trained_on.get("heads", heads if self.trained_on else ["tree"])
        return [name for name in names if name in heads]

    def arrays(self) -> dict[str, Any]:
        """Returns every array, nested as in the file."""
        variables, verifier = self.variables, self.verifier
        return variables._asdict() | {
            "scalers": {name: scaler._asdict() for name, scaler in variables.scalers.items()},
            "verifier": verifier.model._asdict() if verifier else {},
            "decision": verifier.calibrator._asdict() if verifier else {},
            "parts": self.parts.arrays if self.parts else {},
            "catalog": self.catalog.arrays if self.catalog else {},
        }

    def save(self, folder: Path, borrowed: Weights | None = None) -> None:
        """Writes the folder. `borrowed` stages are left out, and loaded again by their name."""
        borrowed = borrowed or {}
        stored = {name: w for name, w in self.variables.backbone.items() if name not in borrowed}
        flat = flatten_dict(self.arrays() | {"backbone": stored}, sep="/")
        flat = {name: np.asarray(array, order="C") for name, array in flat.items()}
        description = {
            "format_version": migrations.FORMAT_VERSION,
            "checksum": checksum(flat),
            "trained_on": self.trained_on,
            "backbone": self.network.backbone.to_json(),
            "borrowed": {"stages": list(borrowed), "checksum": checksum(borrowed)},
            "margin": self.margin,
            "familiar_from": self.unfamiliar_below,
            "why_no_verifier": None if self.verifier else self.why_no_verifier,
            "heads": [head_to_json(head) for head in self.network.heads.values()],
            "parts": self.parts.settings if self.parts else None,
            "familiarity": self.familiarity,
            "catalog": self.catalog.settings if self.catalog else None,
            "cascade": self.cascade,
        }
        with atomic_write(folder) as draft:
            draft.mkdir()
            save_file(flat, draft / ARRAYS)
            write_json(draft / DESCRIPTION, description)
            shutil.copymode(draft / DESCRIPTION, draft / ARRAYS)  # It is written as private.

    @classmethod
    def load(cls, run: Path) -> Self:
        """Opens a run's folder, its `model/`, or a repository on the Hub."""
        if repository := repository_named_by(run):
            run = fetch_latest(repository, [DESCRIPTION, ARRAYS])
        folder = run if (run / DESCRIPTION).is_file() else run / "model"
        if not (folder / DESCRIPTION).is_file():
            hint = "Give a run's folder."
            if (run / "checkpoints").is_dir():
                hint = "Its training is unfinished: launch it again."
            raise CarjaxError(f"{run} is not a carjax model: it has no model/{DESCRIPTION}. {hint}")
        try:
            description = read_json(folder / DESCRIPTION)
            migrations.require_readable(description["format_version"], folder)
            flat = load_file(folder / ARRAYS)
            if description["format_version"] > 1 and checksum(flat) != description["checksum"]:
                raise CarjaxError(
                    f"{folder / ARRAYS} is damaged, or belongs to another model: its checksum is"
                    f" not the one in {DESCRIPTION}. Copy the folder again."
                )
            return cls._assemble(description, unflatten_dict(flat, sep="/"))
        except (KeyError, TypeError, FileNotFoundError, SafetensorError) as error:
            raise CarjaxError(f"{folder} is damaged, or is not a carjax model: {error}") from error

    def with_precision(self, precision: str | None) -> Self:
        """Returns the model at `precision`, or else at the one that suits this hardware.

        That is the one it was trained at, wherever `auto` would choose as it did in training. A
        model that was trained in float32 by choice stays in float32.
        """
        backbone = self.network.backbone
        published = self.trained_on.get("published", backbone.precision == "int8")
        suited = backbone.configured(precision or "auto", as_published=published)
        then = self.trained_on.get("auto_precision")
        if precision is None and (
            then == suited.precision or then != backbone.precision == "float32"
        ):
            return self
        return replace(self, network=replace(self.network, backbone=suited))

    def with_cascade(self, threshold: float | None) -> Self:
        """Returns the model with another `cascade`, or with its own for None."""
        if threshold is None:
            return self
        if isinstance(threshold, bool) or not (isinstance(threshold, Real) and 0 <= threshold <= 1):
            raise CarjaxError(
                f"The cascade is a probability from 0 to 1, not {threshold!r}. Try 0.85."
            )
        if threshold:
            published = self.trained_on.get("published", not self.parts)
            require_coarse_pass(self.network.backbone, published)
        return replace(self, cascade=float(threshold))

    @classmethod
    def _assemble(cls, description: dict[str, Any], arrays: dict[str, Any]) -> Self:
        backbone = Backbone.from_json(description["backbone"])
        heads = {saved["name"]: head_from_json(saved) for saved in description["heads"]}
        stored = arrays.get("backbone", {}) | _borrowed(backbone, description["borrowed"])
        variables = Variables(
            {name: stored.get(name, {}) for name in backbone.stages},
            {name: Scaler(**arrays["scalers"][name]) for name in heads},
            {name: arrays["heads"][name] for name in heads},
            arrays.get("temperatures", {}),
        )
        verifier = None
        if "verifier" in arrays:
            model = JointBayesianModel(**arrays["verifier"])
            verifier = Verifier(model, Calibrator(**arrays["decision"]))

        def section(name: str) -> Section | None:
            return Section(description[name], arrays[name]) if description.get(name) else None

        return cls(
            Network(backbone, heads),
            variables,
            description["margin"],
            description["familiar_from"],
            verifier,
            description["why_no_verifier"],
            description["trained_on"],
            section("parts"),
            description.get("familiarity"),
            section("catalog"),
            description.get("cascade", 0.0),
        )


def _borrowed(backbone: Backbone, record: dict[str, Any]) -> Weights:
    """Loads the stages that a model names and does not hold."""
    if not record["stages"]:
        return {}
    weights = load_backbone(backbone.name)[1]
    borrowed = {name: weights[name] for name in record["stages"]}
    if "checksum" in record:
        unchanged = checksum(borrowed) == record["checksum"]
    else:
        unchanged = migrations.format_1_digest(borrowed) == record["digest"]
    if not unchanged:
        raise CarjaxError(f"{backbone.name} no longer has the weights this model was built on.")
    return borrowed
