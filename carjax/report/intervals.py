"""95% confidence intervals."""

from typing import Any

import numpy as np

Z, RESAMPLES = 1.959964, 1000


def wilson(rate: Any, count: Any) -> tuple[Any, Any]:
    """For a rate over independent photos. Unlike the usual formula, it holds near 0 and 1."""
    center = rate + Z**2 / (2 * count)
    reach = Z * np.sqrt(rate * (1 - rate) / count + Z**2 / (4 * count**2))
    return (center - reach) / (1 + Z**2 / count), (center + reach) / (1 + Z**2 / count)


def bootstrap(sums: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """For the mean over columns of a ratio of sums, by drawing whole rows again.

    A row is a group whose cases rise and fall together, such as the photos of one model.
    """
    groups = len(sums)
    times = np.random.default_rng(0).multinomial(groups, np.full(groups, 1 / groups), RESAMPLES)
    totals = times @ counts.astype(float)
    ratios = np.ma.masked_array(times @ sums.astype(float), totals == 0) / totals.clip(1)
    low, high = np.quantile(ratios.mean(1).compressed(), [0.025, 0.975])
    return float(low), float(high)
