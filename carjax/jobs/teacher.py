"""The run that a student learns from, and what that changes in the student's data and heads."""

from pathlib import Path

from ml_collections import ConfigDict

from carjax.data import unlabelled
from carjax.data.table import Dataset
from carjax.errors import CarjaxError
from carjax.jobs.boxes import with_detected_boxes
from carjax.models.heads import Head
from carjax.models.saved import SavedModel


def load_teacher(config: ConfigDict) -> SavedModel | None:
    if not config.train.teacher:
        if config.data.unlabelled or config.data.source == unlabelled.SOURCE:
            raise CarjaxError("Only a teacher can teach from unlabelled photos. Set train.teacher.")
        return None
    teacher = SavedModel.load(Path(config.train.teacher).expanduser()).with_precision(None)
    if teacher.parts or config.parts.enabled:
        raise CarjaxError("A part-based run can neither be a teacher nor have one.")
    return teacher


def with_unlabelled(dataset: Dataset, settings: ConfigDict) -> Dataset:
    """Adds the photos under `data.unlabelled` to the training split."""
    if not settings.unlabelled:
        return dataset
    photos = with_detected_boxes(unlabelled.new_photos(dataset, settings), settings)
    return unlabelled.joined(dataset, photos)


def teachers_classifiers(teacher: SavedModel, declared: ConfigDict) -> dict[str, Head]:
    """Returns the teacher's classifiers that a config declares, for a student with no labels."""
    return {
        name: head
        for name, head in teacher.network.heads.items()
        if name in declared and declared[name].weight and not head.attribute
    }
