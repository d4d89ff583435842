"""The papers' figures, by the data and split that they were measured on."""

from typing import Any

Figures = dict[str, dict[str, str]]

COMPCARS_PAIRS = 20_000
VERIFICATION: Figures = {
    f"verification/{difficulty}/joint_bayesian/accuracy": {
        "Yang et al. 2015": original,
        "Sighthound 2017": later,
    }
    for difficulty, original, later in (
        ("easy", "83.3%", "93.0%"),
        ("medium", "82.4%", "86.2%"),
        ("hard", "76.1%", "80.1%"),
    )
}
BY_VIEWPOINT = {
    "": "76.7%",
    ", front only": "52.4%",
    ", rear only": "43.1%",
    ", side only": "42.8%",
    ", front-side only": "56.3%",
    ", rear-side only": "59.8%",
}
PUBLISHED: dict[tuple[str, str], Figures] = {
    **{
        ("compcars", f"official 50/50{only}"): {
            "test/model/top1": {"Yang et al. 2015, as a mean over classes": figure}
        }
        for only, figure in BY_VIEWPOINT.items()
    },
    ("compcars", "official 70/30"): {
        "test/model/top1": {"GoogLeNet, Yang et al. 2015": "91.2%", "Sighthound 2017": "95.88%"}
    },
    ("compcars_surveillance", "official"): {
        "test/model/top1": {"GoogLeNet, Yang et al. 2015": "98.4%"}
    },
    ("compcars_parts", "official, taillight only"): {
        "test/model/top1": {"Yang et al. 2015": "68.4%"}
    },
    ("stanford_cars", "official"): {
        "test/year/top1": {"Sighthound 2017": "93.6%", "DenseNet-161, fine-tuned": "94.6%"}
    },
    ("cub", "official"): {
        "test/model/top1": {"Zhang et al. 2014": "73.9%", "the same, given the box": "76.4%"}
    },
}


def published_figures(dataset: dict[str, Any], pair_counts: dict[str, int]) -> Figures:
    """Returns the papers' figures by metric, given the `dataset` entry of a metrics.json.

    An unofficial split, or the drawn sample, has none.
    """
    figures = {} if dataset["synthetic"] else PUBLISHED.get((dataset["name"], dataset["split"]), {})
    if figures and dataset["name"] == "compcars" and set(pair_counts.values()) == {COMPCARS_PAIRS}:
        return figures | VERIFICATION
    return figures
