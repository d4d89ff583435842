"""The rules of a cascade: a coarse pass answers first, and only its doubts are computed in full.

The coarse pass has the same weights and heads, and about 40% of the tokens.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from carjax.config.defaults import DEFAULT_BACKBONE
from carjax.data.prefetch import row_count
from carjax.errors import CarjaxError
from carjax.models.backbone import Backbone
from carjax.models.heads.head import Arrays, Head


def require_coarse_pass(backbone: Backbone, is_published: bool) -> None:
    stem = backbone.architecture.coarse_stem(backbone.image_size, backbone.precision)
    if stem is None or not is_published:
        raise CarjaxError(
            f"A cascade, as in recipe=light, needs {DEFAULT_BACKBONE} at its own image size, with"
            " no tuning, projection or parts."
        )


def is_doubtful(
    heads: Iterable[Head], predictions: Mapping[str, Arrays], threshold: float
) -> np.ndarray:
    """Returns, for each photo, whether any answer but an attribute's is less likely than this."""
    own = [head.confidence(predictions[head.name]) for head in heads if not head.attribute]
    lowest = np.min(own, axis=0) if own else np.zeros(row_count(predictions))
    return lowest < threshold
