"""Writes drawn photos in the Stanford devkit's layout."""

import shutil

import numpy as np
from scipy.io import savemat

NAMES = ["Land Rover LR2 SUV 2012", "Ram C/V Cargo Van Minivan 2012", "Acura TL Type-S 2008"]
FIELDS = ("bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2", "class", "fname")


def write_devkit(root, photos, test_labels=True):
    """Returns the test photos' classes."""
    (root / "devkit").mkdir(parents=True)
    savemat(root / "devkit/cars_meta.mat", {"class_names": np.array([NAMES], object)})
    test_file = "cars_test_annos_withlabels.mat" if test_labels else "devkit/cars_test_annos.mat"
    for split, file, start, count in (
        ("train", "devkit/cars_train_annos.mat", 0, 36),
        ("test", test_file, 12, 9),
    ):
        (root / f"cars_{split}").mkdir()
        rows = []
        for n in range(count):
            shutil.copy(photos[200 * (n % 3) + start + n // 3], root / f"cars_{split}/{n:05}.jpg")
            rows.append(
                dict(
                    zip(
                        FIELDS, (*np.uint8([9, 9, 250, 230, n % 3 + 1]), f"{n:05}.jpg"), strict=True
                    )
                )
            )
        fields = [field for field in FIELDS if field != "class" or test_labels or split == "train"]
        records = np.array(
            [[tuple(row[f] for f in fields) for row in rows]], [(f, object) for f in fields]
        )
        savemat(root / file, {"annotations": records})
    return [n % 3 + 1 for n in range(9)]
