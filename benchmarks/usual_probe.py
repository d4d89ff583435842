"""The usual way to the same classifier: transformers' features, and scikit-learn on them.

python -m benchmarks.usual_probe BACKBONE TABLE.csv prints the test top-1.
"""

import csv
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torchvision.transforms import v2
from transformers import SiglipVisionModel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH_SIZE = 16 if DEVICE == "cpu" else 256
INVERSE_PENALTY = 100
PREPARE = v2.Compose([v2.Resize((224, 224)), v2.PILToTensor()])


def read(files: list[str]) -> torch.Tensor:
    return torch.stack([PREPARE(Image.open(file).convert("RGB")) for file in files])


@torch.inference_mode()
def features_of(backbone: str, files: list[str]) -> np.ndarray:
    network = SiglipVisionModel.from_pretrained(backbone, dtype=torch.bfloat16).to(DEVICE).eval()
    workers = torch.get_num_threads()
    loader = torch.utils.data.DataLoader(files, BATCH_SIZE, num_workers=workers, collate_fn=read)
    pooled = [network((x.to(DEVICE) / 127.5 - 1).bfloat16()).pooler_output for x in loader]
    return torch.nn.functional.normalize(torch.cat(pooled).float()).cpu().numpy()


def main(backbone: str, table: str) -> None:
    files, labels, splits = np.array(list(csv.reader(Path(table).read_text().splitlines()))).T
    features, test = features_of(backbone, files.tolist()), splits == "test"
    probe = LogisticRegression(C=INVERSE_PENALTY, max_iter=300).fit(features[~test], labels[~test])
    print(probe.score(features[test], labels[test]))


if __name__ == "__main__":
    main(*sys.argv[1:])
