"""Means with 95% confidence intervals."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit


def mean_interval(
    values: Sequence[float], counts: Sequence[float] | None = None
) -> tuple[float, float, float]:
    """The mean and its interval by Student's t. With one value the ends are infinite.

    With ``counts``, each value is a sum over that many items, which need not be independent of each other.
    """
    sums = np.asarray(values, dtype=np.float64)
    sizes = np.ones_like(sums) if counts is None else np.asarray(counts, dtype=np.float64)
    mean = float(sums.sum() / sizes.sum())
    if len(sums) < 2:
        return mean, -math.inf, math.inf
    error = float((sums - mean * sizes).std(ddof=1) / sizes.mean()) / math.sqrt(len(sums))
    reach = float(stdtrit(len(sums) - 1, 0.975)) * error
    return mean, mean - reach, mean + reach
