"""95% confidence intervals."""

from typing import Any

import numpy as np

Z, RESAMPLES = 1.959964, 1000


def wilson(rate: Any, count: Any) -> tuple[Any, Any]:
    """Returns Wilson's interval for a rate over independent photos, which holds near 0 and 1."""
    center = rate + Z**2 / (2 * count)
    reach = Z * np.sqrt(rate * (1 - rate) / count + Z**2 / (4 * count**2))
    return (center - reach) / (1 + Z**2 / count), (center + reach) / (1 + Z**2 / count)


def bootstrap(sums: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """Returns the interval of the mean over columns of `sums.sum(0) / counts.sum(0)`.

    Whole rows are resampled. A row is a group of correlated cases, such as one model's photos.
    """
    # Equal rows are merged, so that memory does not grow with the number of photos.
    rows, repeats = np.unique(np.hstack([sums, counts], dtype=float), axis=0, return_counts=True)
    draws = np.random.default_rng(0).multinomial(len(sums), repeats / len(sums), RESAMPLES)
    drawn_sums, totals = np.hsplit(draws @ rows, 2)
    ratios = np.ma.masked_array(drawn_sums, totals == 0) / totals.clip(1)
    low, high = np.quantile(ratios.mean(1).compressed(), [0.025, 0.975])
    return float(low), float(high)
