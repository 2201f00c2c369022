"""Means with 95% confidence intervals."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

_Z = 1.959964
_STUDENT = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}  # where the series below is too rough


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
    reach = _student(len(sums) - 1) * error
    return mean, mean - reach, mean + reach


def _student(freedom: int) -> float:
    """The 97.5% quantile, by the Cornish-Fisher series."""
    terms = (_Z**3 + _Z) / 4, (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96, 2.5558, 1.5895
    return _STUDENT.get(freedom) or _Z + sum(term / freedom**power for power, term in enumerate(terms, 1))
