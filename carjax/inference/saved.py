"""A run's `model/` folder: one JSON file and one of arrays, and no pickle."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from carjax.errors import CarjaxError
from carjax.models.backbone import Backbone, Weights, weights_digest
from carjax.models.heads import head_from_json, head_to_json
from carjax.models.network import Network, Variables
from carjax.models.pretrained import load_backbone
from carjax.models.scaler import Scaler
from carjax.parts.finder import PartFinder, PartWeights
from carjax.storage import atomic_write, read_json, remove, write_json
from carjax.verification.calibration import Calibrator
from carjax.verification.joint_bayesian import JointBayesianModel

FORMAT_VERSION = 1
DESCRIPTION, ARRAYS = "model.json", "weights.safetensors"


@dataclass(frozen=True)
class SavedModel:
    network: Network
    variables: Variables
    margin: float
    familiar_from: float | None = None
    verifier: JointBayesianModel | None = None
    decision: Calibrator | None = None
    why_no_verifier: str | None = None
    trained_on: dict[str, Any] = field(default_factory=dict)
    finder: PartFinder | None = None
    parts: PartWeights | None = None

    def save(self, folder: Path, borrowed: Weights | None = None) -> None:
        """`borrowed` stages are left out, to be loaded again by the backbone's name."""
        borrowed = borrowed or {}
        arrays = {
            "backbone": {n: w for n, w in self.variables.backbone.items() if n not in borrowed},
            "scalers": {name: scaler._asdict() for name, scaler in self.variables.scalers.items()},
            "heads": self.variables.heads,
            "verifier": self.verifier._asdict() if self.verifier else {},
            "decision": self.decision._asdict() if self.decision else {},
            "parts": self.parts.to_dict() if self.parts else {},
        }
        description = {
            "format_version": FORMAT_VERSION,
            "trained_on": self.trained_on,
            "backbone": self.network.backbone.to_json(),
            "borrowed": {"stages": list(borrowed), "digest": weights_digest(borrowed)},
            "margin": self.margin,
            "familiar_from": self.familiar_from,
            "why_no_verifier": self.why_no_verifier,
            "heads": [head_to_json(head) for head in self.network.heads.values()],
            "parts": self.finder.to_json() if self.finder else None,
        }
        remove(folder)
        with atomic_write(folder) as draft:
            write_json(draft / DESCRIPTION, description)
            flat = flatten_dict(arrays, sep="/")
            save_file({name: np.asarray(a, order="C") for name, a in flat.items()}, draft / ARRAYS)

    @classmethod
    def load(cls, run: Path, precision: str | None = None) -> Self:
        """`run` is a run's folder, or its `model/`."""
        folder = run if (run / DESCRIPTION).is_file() else run / "model"
        if not (folder / DESCRIPTION).is_file():
            unfinished = (run / "checkpoints").is_dir()
            hint = (
                "Its training is unfinished: launch it again."
                if unfinished
                else "Give a run's folder."
            )
            raise CarjaxError(f"{run} is not a carjax model: it has no model/{DESCRIPTION}. {hint}")
        try:
            description = read_json(folder / DESCRIPTION)
            if (version := description["format_version"]) > FORMAT_VERSION:
                raise CarjaxError(
                    f"{folder} has the model format {version}, which is newer than this carjax's"
                    f" {FORMAT_VERSION}. Upgrade carjax."
                )
            if precision:
                backbone = Backbone.from_json(description["backbone"])
                description["backbone"] = backbone.configured(precision).to_json()
            return cls._assemble(description, unflatten_dict(load_file(folder / ARRAYS), sep="/"))
        except (KeyError, TypeError, FileNotFoundError, SafetensorError) as error:
            raise CarjaxError(f"{folder} is damaged, or is not a carjax model: {error}") from error

    @classmethod
    def _assemble(cls, description: dict[str, Any], arrays: dict[str, Any]) -> Self:
        backbone = Backbone.from_json(description["backbone"])
        heads = {saved["name"]: head_from_json(saved) for saved in description["heads"]}
        stored = arrays.get("backbone", {}) | _borrowed(backbone, **description["borrowed"])
        variables = Variables(
            {name: stored.get(name, {}) for name in backbone.stages},
            {name: Scaler(**arrays["scalers"][name]) for name in heads},
            {name: arrays["heads"][name] for name in heads},
        )
        return cls(
            Network(backbone, heads),
            variables,
            description["margin"],
            description["familiar_from"],
            JointBayesianModel(**arrays["verifier"]) if "verifier" in arrays else None,
            Calibrator(**arrays["decision"]) if "decision" in arrays else None,
            description["why_no_verifier"],
            description["trained_on"],
            PartFinder(backbone, **description["parts"]) if description["parts"] else None,
            PartWeights.from_dict(arrays["parts"]) if description["parts"] else None,
        )


def _borrowed(backbone: Backbone, stages: list[str], digest: str) -> Weights:
    if not stages:
        return {}
    weights = load_backbone(backbone.name)[1]
    borrowed = {name: weights[name] for name in stages}
    if weights_digest(borrowed) != digest:
        raise CarjaxError(
            f"{backbone.name} no longer has the weights that this model was built on."
        )
    return borrowed
