"""Groups the rows that must stay on one side of a split: copies of a photo, and one vehicle's.

Two photos are copies if their small thumbnails agree in every pixel, as they are or mirrored.
Re-encoding and resizing change each pixel a little, whereas another car before the same background
changes a few pixels a lot.
"""

import numpy as np
import polars as pl
from PIL import Image

from carjax.data.photo import Photo
from carjax.data.table import IDENTITY_COLUMNS

GROUP = pl.coalesce("group", "digest")
# False for a row that is alone in its group, and for every row of a run that began before there
# were groups. Such a run sets `group` to `digest`, and so is split as it was.
IS_GROUPED = GROUP.ne_missing(pl.col("digest"))

# A thumbnail is 16 rows of luma above 4 rows of each chroma channel, which JPEG keeps less exactly.
SIDE, CHROMA_ROWS = 16, 4
SHAPE = (SIDE + 2 * CHROMA_ROWS, SIDE)
# Pixels may differ by this fraction of the luma's standard deviation, within these gray levels.
TOLERANCE, TOLERANCE_LIMITS = 0.3, (3, 12)
# Each photo is compared with this many others, if their descriptors are within this distance.
NEIGHBORS, RADIUS = 6, 40
BLOCK = 4


def group_rows(table: pl.DataFrame, clusters: pl.Series) -> pl.Series:
    """Returns each row's group, given a name for each row that copies of its photo have in common.

    Rows are also joined, transitively, by a value of an identity column. A row that is alone has
    its digest as its group. Any other has the lowest digest in its group, followed by "+".
    """
    links = [clusters.rank("dense")]
    for name in IDENTITY_COLUMNS:
        if name in table.columns:
            # "ab12 cde" and "AB12-CDE" are one plate.
            values = table[name].cast(pl.String).str.to_uppercase().str.replace_all(r"[\s-]", "")
            links.append(values.replace("", None).rank("dense"))
    components = links[0] if len(links) == 1 else _connected_components(links)
    rows = table.select("digest").with_columns(component=components)
    group = pl.when(pl.len() > 1).then(pl.min("digest") + "+").otherwise(pl.min("digest"))
    groups = rows.group_by("component").agg(group=group)
    return rows.join(groups, "component", maintain_order="left")["group"]


def _connected_components(links: list[pl.Series]) -> pl.Series:
    """Numbers the rows so that two have one number if any chain of equal values links them."""
    from scipy.sparse import coo_array, csgraph

    count = len(links[0])
    # Each row has an edge to the first row with the same value.
    edges = pl.concat(
        values.to_frame("value")
        .with_row_index("row")
        .drop_nulls()
        .select("row", first=pl.first("row").over("value"))
        for values in links
    )
    graph = coo_array((np.ones(len(edges)), edges.to_numpy().T), shape=(count, count))
    return pl.Series(csgraph.connected_components(graph, directed=False)[1])


def make_thumbnail(photo: Photo) -> bytes:
    """Returns the uint8 pixels, of shape `SHAPE`, by which copies of the photo are found."""
    # In two steps, since a JPEG decoded at barely the thumbnail's size would be aliased.
    channels = Image.fromarray(photo.resized(3 * SIDE, 3 * SIDE)).convert("YCbCr").split()
    return b"".join(
        channel.resize((SIDE, rows), Image.Resampling.BILINEAR).tobytes()
        for channel, rows in zip(channels, (SIDE, CHROMA_ROWS, CHROMA_ROWS), strict=True)
    )


def cluster_copies(thumbnails: list[bytes]) -> np.ndarray:
    """Returns a number for each thumbnail, which copies of a photo have in common.

    Clusters merge, the nearest first, only if their representatives match. Merging every matching
    pair would chain all the frames of a video together.
    """
    if not thumbnails:
        return np.zeros(0, int)
    numbers: dict[bytes, int] = {}  # Equal thumbnails are searched for only once.
    places = np.array([numbers.setdefault(pixels, len(numbers)) for pixels in thumbnails], int)
    pixels = np.frombuffer(b"".join(numbers), np.uint8).reshape(-1, *SHAPE)
    parents, sizes = list(range(len(pixels))), [1] * len(pixels)
    contrasts = np.array([thumbnail[:SIDE].std() for thumbnail in pixels])
    tolerances = (TOLERANCE * contrasts).clip(*TOLERANCE_LIMITS)

    def representative(index: int) -> int:
        while parents[index] != index:
            index = parents[index]
        return index

    for pair in _nearest_pairs(pixels):
        smaller, larger = sorted(map(representative, pair), key=sizes.__getitem__)
        if smaller != larger and _difference(pixels[smaller], pixels[larger]) <= tolerances[larger]:
            parents[smaller] = larger
            sizes[larger] += sizes[smaller]
    return np.array([representative(place) for place in places], int)


def _difference(first: np.ndarray, second: np.ndarray) -> int:
    """Returns the largest difference between two pixels, after mirroring if that lessens it."""
    first = first.astype(np.int16)
    return min(np.abs(first - second).max(), np.abs(first - second[:, ::-1]).max())


def _nearest_pairs(pixels: np.ndarray) -> list[list[int]]:
    """Returns pairs of indices of thumbnails that look alike, the nearest first."""
    from scipy.spatial import KDTree  # Here, since it is slow to import and seldom needed.

    # The descriptors are block means, combined so that mirroring does not change them.
    rows, columns = SHAPE[0] // BLOCK, SIDE // BLOCK
    means = pixels.reshape(-1, rows, BLOCK, columns, BLOCK).mean((2, 4))
    left, right = means[..., : columns // 2], means[..., ::-1][..., : columns // 2]
    descriptors = np.hstack([left + right, np.abs(left - right)]).reshape(-1, rows * columns)
    # An exact search takes quadratic time among many similar photos. `eps` lets it stop early.
    distances, neighbors = KDTree(descriptors).query(descriptors, NEIGHBORS + 1, eps=8)
    found = distances <= RADIUS
    pairs = np.stack([found.nonzero()[0], neighbors[found]], 1)
    pairs = pairs[np.argsort(distances[found], kind="stable")]
    return pairs[pairs[:, 0] != pairs[:, 1]].tolist()
