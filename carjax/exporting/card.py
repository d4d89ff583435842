"""The model card: a README in the Hub's format, with a model's data, figures and terms.

It takes nothing from a run's config, whose fields may hold the user's paths.
"""

from pathlib import Path
from typing import Any

import jinja2

from carjax.config.defaults import DEFAULT_DETECTOR
from carjax.inference.predictor import Predictor
from carjax.models.hub import HUB_ID, public_name
from carjax.models.registry import BACKBONES
from carjax.report.summary import METRICS, read_summary
from carjax.report.tables import printable, result_tables

CARD = "README.md"
# By the start of a data set's name.
TERMS = {
    "compcars": "CompCars is for non-commercial research only. No part of it may be distributed,"
    " and no data derived from it may be copied, sold or exploited for commercial purposes. Its"
    " terms do not define derived data, so assume that they cover this model. A publication must"
    " cite Yang, Luo, Loy and Tang (2015).",
    "stanford_cars": "Stanford Cars (Krause et al. 2013) is for research.",
    "cub": "CUB-200-2011 (Wah et al. 2011) is for research.",
}


def model_card(predictor: Predictor, run: Path | None, manifest: dict[str, Any]) -> str:
    model, summary = predictor.model, _summary(run)
    backbone, dataset = public_name(model.network.backbone.name), model.trained_on.get("dataset")
    licenses = {entry.hub_id: entry.license for entry in BACKBONES.values()}
    hub_id = HUB_ID.fullmatch(backbone)
    heads = model.network.heads
    trained = {a: names for n in model.own_heads for a, names in heads[n].class_names.items()}
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("carjax.exporting"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: printable(str(value)).replace("|", r"\|").replace("<", "&lt;"),
    )
    return templates.get_template("card.md").render(
        manifest=manifest,
        model=model,
        uses_catalog=predictor.classifier.estimates_years,
        default_detector=DEFAULT_DETECTOR,
        backbone=backbone,
        repository=hub_id and hub_id["repository"],
        license=hub_id and licenses.get(hub_id["repository"]),
        dataset=dataset and public_name(dataset),
        terms=next((text for name, text in TERMS.items() if str(dataset).startswith(name)), None),
        class_names=trained,
        zero_shot=[name for name in predictor.class_names if name not in trained],
        measures=[head.name for head in predictor.heads if not head.class_names],
        summary=summary,
        tables=result_tables(summary["metrics"]) if summary else [],
    )


def _summary(run: Path | None) -> dict[str, Any] | None:
    """Returns the results of a run, given its folder or its `model/`."""
    if run is None:
        return None
    run = run.resolve()
    folder = run.parent if run.name == "model" and not (run / METRICS).exists() else run
    return read_summary(folder) if (folder / METRICS).is_file() else None
