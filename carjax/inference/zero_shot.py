"""Zero-shot classifiers, whose weights are the text features of names, and the catalog's."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from carjax.config.defaults import DEFAULT_MARGIN
from carjax.data.taxonomy import ClassPath
from carjax.errors import CarjaxError
from carjax.inference import captions
from carjax.inference.catalog import Entry, canonical_make, find_entry, load_catalog, name_key
from carjax.inference.open_set import YEARS, OpenSet, log_distance, zero_shot
from carjax.models.forward import Batched
from carjax.models.heads import Categorical, Head, Tree
from carjax.models.heads.head import CAPTION, name_caption
from carjax.models.network import Network, Variables, unit_length
from carjax.models.pretrained import load_backbone
from carjax.models.saved import SavedModel, Section
from carjax.models.scaler import Scaler
from carjax.models.text import TextTower

# The catalog's log prior, fitted by maximum likelihood on Stanford Cars' training photos. A model
# that was made for longer is more common.
PER_LOG_YEAR, USUAL_YEARS, UNKNOWN_YEARS = 1.2, 20, 5
RARE, OTHER_NAME = -1.6, -1.2
NAME_VARIANCE = 2.0  # Of a name's log probability within its class, on Stanford Cars.
NOT_A_CAR = 3.0  # The log prior of each thing that is not a car.
LEAST_DISTANCE_DEVIATION = 0.3  # A few photos may lie equally far from their means by chance.


def zero_shot_classes(labels: str | os.PathLike[str] | Sequence[str]) -> list[ClassPath]:
    """Returns the classes that a user's labels name."""
    from carjax.data.sources.car_names import parse_labels  # The readers are slow to import.

    return parse_labels(labels, {make for entry in load_catalog() for make, _ in entry.names})


def zero_shot_model(
    backbone_name: str, precision: str, leaves: Sequence[ClassPath], colors: Sequence[str] = ()
) -> tuple[SavedModel, TextTower]:
    """Returns a model that chooses among `leaves` and `colors`, and its text tower."""
    backbone, weights = load_backbone(backbone_name)
    backbone = backbone.configured(precision)
    if (tower := TextTower.of(backbone)) is None:
        raise CarjaxError(f"{backbone_name} has no text tower. Use SigLIP or CLIP, or --run.")
    reason = "it is zero-shot, and a verifier is trained. Give a run"
    network, variables = Network(backbone, {}), Variables(weights, {}, {})
    model = SavedModel(network, variables, DEFAULT_MARGIN, why_no_verifier=reason)
    heads = Tree("tree", tuple(leaves), "flat"), Categorical("color", tuple(colors))
    return _with_heads(model, tower, {head: head.prompts() for head in heads if head.width}), tower


def with_appearance_heads(model: SavedModel, tower: TextTower) -> SavedModel:
    """Adds zero-shot heads for color, body type and viewpoint, where the model has none."""
    color = Categorical("color", captions.COLORS)
    body = Categorical("type", captions.TYPES, attribute=True)
    viewpoint = Categorical("viewpoint", tuple(captions.VIEWPOINTS))
    prompts: dict[Head, Sequence[str | None]] = {
        color: color.prompts(),
        body: body.prompts(),
        viewpoint: list(captions.VIEWPOINTS.values()),
    }
    missing = {head: prompts[head] for head in prompts if head.name not in model.network.heads}
    return _with_heads(model, tower, missing)


def with_catalog(
    model: SavedModel, tower: TextTower, embeddings: np.ndarray | None = None
) -> SavedModel:
    """Adds all that `OpenSet` needs to name any car, so that prediction needs no text tower.

    `embeddings` are those of the training photos, if the model has had any.
    """
    entries, tree = load_catalog(), model.network.tree
    leaves = tree.taxonomy.leaves if tree else ()
    names = [(n, entry, name) for n, entry in enumerate(entries) for name in entry.names]
    texts = {
        "catalog": [name_caption(make, name) for _, _, (make, name) in names] + captions.NOT_CARS,
        "classes": [name_caption(year, make, name) for make, name, year in leaves],
        "years": [name_caption(str(year), "car") for year in YEARS],
        "body_types": [CAPTION.format(f"{body} car") for body in captions.TYPES],
    }
    features = tower.embed([text for own in texts.values() for text in own]).astype(np.float16)
    ends = np.cumsum(list(map(len, texts.values())))
    priors = [_log_prior(entry, name) for _, entry, name in names]
    matches = [find_entry(make, name) if name else None for make, name, _ in leaves]
    makes = [canonical_make(make or "") for make, _, _ in leaves]
    number_of = {entry: n for n, entry in enumerate(entries)}
    arrays = dict(zip(texts, np.split(features, ends[:-1]), strict=True)) | {
        "logit_scale": np.float32(tower.logit_scale),
        "log_prior": np.array(priors + [NOT_A_CAR] * len(captions.NOT_CARS), np.float32),
        "entry_of_name": np.array([n for n, _, _ in names], np.int32),
        "entry_of_class": np.array([number_of.get(entry, -1) for entry in matches], np.int32),  # type: ignore[arg-type]
        # A name such as `class_7` has neither an entry nor a make, and says nothing of a photo.
        "name_weights": np.array(list(map(any, zip(matches, makes, strict=True))), np.float32),
        "usual_names": np.zeros(len(leaves), np.float32),
        "usual_body_types": np.ones((len(leaves), len(captions.TYPES)), np.float32),
        "made_in": np.array([_years(entry) for entry in (*matches, *entries)], np.int32),
    }
    model = replace(model, catalog=Section({"entries": _respelled(entries, leaves)}, arrays))
    if tree and embeddings is not None:
        arrays |= _usual_scores(model, tree, arrays, embeddings)
    return model


def _usual_scores(
    model: SavedModel, tree: Tree, arrays: dict[str, Any], embeddings: np.ndarray
) -> dict[str, np.ndarray]:
    """Measures how each class's training photos score zero-shot, for the gate to compare with.

    On unusual photos, such as gray close-ups, even a class's own name scores low and unsteadily.
    """

    def scores(params: Any, embeddings: jax.Array) -> tuple[jax.Array, ...]:
        variables, arrays = params
        logits = model.network.outputs(tree.name, variables, embeddings)
        leaves = tree.leaf_logits(logits).argmax(-1)
        names = OpenSet(model).zero_shot_probabilities(arrays, embeddings)[1]
        body_types = jax.nn.softmax(zero_shot(arrays, "body_types", embeddings))
        return leaves, jnp.take_along_axis(names, leaves[:, None], -1)[:, 0], body_types

    params = model.variables._replace(backbone={}), arrays
    leaves, names, body_types = Batched(scores, 256).bind(params)(embeddings)
    counts = np.bincount(leaves, minlength=len(tree.leaves))
    usual = (np.bincount(leaves, names, len(counts)) + names.mean()) / (counts + 1)
    variance = ((names - usual[leaves]) ** 2).sum() / max(len(names) - (counts > 0).sum(), 1)
    body_counts = np.full((len(counts), body_types.shape[1]), 0.1, np.float32)
    np.add.at(body_counts, leaves, body_types)
    body_counts /= body_counts.max(-1, keepdims=True)
    usual_agreement = np.exp(np.log((body_counts[leaves] * body_types).sum(-1)).mean())
    return {
        "usual_names": usual.astype(np.float32),
        "name_weights": arrays["name_weights"] / np.float32(max(variance / NAME_VARIANCE, 1)),
        "usual_body_types": body_counts / usual_agreement,
    } | _class_means(np.asarray(embeddings), leaves, counts)


def _class_means(
    embeddings: np.ndarray, leaves: np.ndarray, counts: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns each class's mean direction, and how far a photo lies from that of the others.

    A class with fewer than two photos has zeros.
    """
    if not (has_others := counts[leaves] > 1).any():
        return {}
    embeddings, leaves = embeddings[has_others], leaves[has_others]
    sums = np.zeros((len(counts), embeddings.shape[1]), np.float32)
    np.add.at(sums, leaves, embeddings)
    distances = log_distance(embeddings, unit_length(sums[leaves] - embeddings))
    return {
        "class_means": np.asarray(unit_length(sums), np.float16),
        "usual_distance": np.asarray(distances.mean()),
        "distance_deviation": np.asarray(distances.std().clip(LEAST_DISTANCE_DEVIATION)),
    }


def _with_heads(
    model: SavedModel, tower: TextTower, prompts: Mapping[Head, Sequence[str | None]]
) -> SavedModel:
    tower.embed([text for own in prompts.values() for text in own if text])  # Loads it only once.
    heads, variables = {head.name: head for head in prompts}, model.variables
    layers = {
        head.name: {"kernel": tower.classifier(own), "bias": np.float32(0)}
        for head, own in prompts.items()
    }
    scalers = dict.fromkeys(heads, Scaler(np.float32(0), np.float32(1)))
    return replace(
        model,
        network=Network(model.network.backbone, model.network.heads | heads),
        variables=variables._replace(
            scalers=variables.scalers | scalers, heads=variables.heads | layers
        ),
    )


def _years(entry: Entry | None) -> tuple[int, int]:
    """Returns the first and last years in which a model may have been made, within `YEARS`."""
    first, last = entry.years if entry and entry.years else (YEARS[0], None)
    return max(first, YEARS[0]), max(last or YEARS[-1], YEARS[0])


def _log_prior(entry: Entry, name: tuple[str, str]) -> float:
    first, last = _years(entry)
    span = last - first + 1 if entry.years else UNKNOWN_YEARS
    is_other_name = name != entry.names[0]
    return (
        PER_LOG_YEAR * np.log(span / USUAL_YEARS) + RARE * entry.rare + OTHER_NAME * is_other_name
    )


def _respelled(entries: Sequence[Entry], leaves: Sequence[ClassPath]) -> list[tuple[str, str]]:
    """Returns each entry's make and model as the classes spell them, so that the two add up."""
    makes = {canonical_make(make): make for make, _, _ in leaves if make}
    models = {(make, name_key(model)): model for make, model, _ in leaves if model}
    names = [(makes.get(entry.make, entry.make), entry.model) for entry in entries]
    return [(make, models.get((make, name_key(model)), model)) for make, model in names]
