"""Finds the settings that the user changed, but that the rest of the config leaves unused."""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

from ml_collections import ConfigDict

from carjax.config.building import OPEN_SECTIONS, changed_fields
from carjax.errors import CarjaxError

TUNE_THE_BACKBONE = "on a frozen backbone. Set model.frozen=none or a stage, or use recipe=finetune"
TUNE_THE_FEATURES = f"{TUNE_THE_BACKBONE}, or train a model.projection"
# Patterns for the paths of some fields, and why they have no effect.
Rule = tuple[str, str]


def unused_settings(config: ConfigDict, rules: Iterable[Rule] | None = None) -> dict[str, str]:
    """Returns each changed field that has no effect, with what would make it work.

    By default the rules are those that follow from the config alone. Turning a thing off is never
    listed, since the user then gets what they asked for.
    """
    rules = list(_rules(config) if rules is None else rules)
    return {
        path: reason
        for path, value in changed_fields(config).items()
        for patterns, reason in rules
        if value and any(fnmatchcase(path, pattern) for pattern in patterns.split())
    }


def refuse_unused(unused: Mapping[str, str]) -> None:
    if unused:
        raise CarjaxError(" ".join(f"{p} has no effect {reason}." for p, reason in unused.items()))


def _rules(config: ConfigDict) -> Iterator[Rule]:
    if config.model.frozen == "all":
        yield "train.backbone_rate train.layer_decay train.weight_decay", TUNE_THE_BACKBONE
        yield "train.adapter_rank", TUNE_THE_BACKBONE
    if config.model.frozen == "all" and not config.model.projection:
        yield "train.angular_margin train.clip_norm heads.*.backbone_share", TUNE_THE_FEATURES
        yield "train.interpolation", TUNE_THE_FEATURES
    elif not config.train.probe_epochs and not config.parts.enabled:
        reason = "on tuned features, unless the heads first train alone. Set train.probe_epochs"
        yield "heads.*.whiten heads.*.text_prior heads.*.opposites", reason
    if not config.parts.enabled:
        yield "parts.*", "without parts.enabled=true. Use the part_rcnn config"
    if not config.verifier.enabled or "verification" not in config.evaluators:
        yield "verifier.*", "unless verifier.enabled=true and `verification` is in evaluators"
    if config.data.crop == "none" or config.parts.enabled:
        yield "data.margin", "on whole photos. It needs data.crop=box or detector, and no parts"
    if config.data.crop != "detector" and not config.parts.enabled:
        yield "data.detector", "without data.crop=detector"
    if config.data.source != "compcars":
        yield "data.split_lists", "unless data.source=compcars"
    if not config.eval.only:
        yield "eval.known_models_only", "in training. Give it to `carjax eval`"
    for section, listed in zip(OPEN_SECTIONS, ("losses", "evaluators"), strict=True):
        for name in set(config[section]) - set(config[listed]):
            yield f"{section}.{name}.*", f"until {name} is added to {listed}"
    for name, settings in config.heads.items():
        if settings.kind == "continuous":
            yield f"heads.{name}.label_smoothing", "on a measure. It is for a head with classes"
        elif settings.kind in ("tree", "categorical"):
            reason = "on classes. It is for a head of the kind `continuous`"
            yield f"heads.{name}.logarithmic heads.{name}.opposites", reason
