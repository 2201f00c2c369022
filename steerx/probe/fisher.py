"""Fisher's discriminant, its scale and its calibration, all in closed form from `Moments`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steerx.probe.moments import Moments

# The length of a fitted weight in standardised features. The spread of margins among one step's candidates
# follows this length closely, whatever the model and the amount of data, and at this length SASA's default
# beta moves the next-token distribution by 0.3 to 0.5 nats; see docs/results/experiments.md.
MARGIN_SCALE = 0.12

_RIDGE = 1e-6  # relative; what the toolkit's float32 SVD amounts to, and the least shrinkage
_PRIOR_DEVIATION = 2 * MARGIN_SCALE  # of held-out margins within a class; typical of language models
_PRIOR_TEXTS = 4  # that prior's weight


class Discriminant(NamedTuple):
    weight: Tensor
    bias: float
    log_odds_scale: float | None


def toolkit_discriminant(moments: Moments) -> Discriminant:
    """The steerability toolkit's recipe: next to no regularisation, and a weight of unit length."""
    variance = moments.scatter.diagonal().mean() / moments.degrees_of_freedom
    ridge = (_RIDGE * variance if variance > 0 else torch.ones_like(variance)).expand_as(moments.gap)
    weight = _unit(fisher_direction(moments, 1.0, ridge))
    return Discriminant(weight, _bias(weight, moments), None)


def shrunk_discriminant(folds: Sequence[Moments], shrinkage: float) -> Discriminant:
    """The discriminant of both folds together, calibrated by fitting on each and testing on the other."""
    first, second = folds
    total = first + second
    variances = _variances(total)

    def fit(moments: Moments) -> tuple[Tensor, float]:
        direction = fisher_direction(moments, 1 - shrinkage, max(shrinkage, _RIDGE) * variances)
        weight = MARGIN_SCALE * _unit(direction * variances.sqrt()) / variances.sqrt()
        return weight, _bias(weight, moments)

    weight, bias = fit(total)
    held_out = second.along(*fit(first)) + first.along(*fit(second))
    gap, variance = _separation(held_out)
    # The fit exaggerates the gap, mostly on the side of the rarer class, which drags the midpoint there.
    exaggeration = max(float(weight @ total.gap) - max(gap, float(held_out.gap)), 0.0)
    positives, negatives = total.texts
    bias += exaggeration * (negatives - positives) / (negatives + positives) / 2
    # For two normal classes of one variance, the log-odds are gap / variance times the margin.
    return Discriminant(weight, bias, gap / variance)


def fisher_direction(moments: Moments, keep: float, ridge: Tensor) -> Tensor:
    """``(keep * S + diag(ridge))^-1 (mu+ - mu-)``, with S the pooled covariance."""
    covariance = moments.scatter * (keep / moments.degrees_of_freedom)
    covariance.diagonal().add_(ridge)
    direction: Tensor = torch.linalg.solve(covariance, moments.gap)
    return direction


def _bias(weight: Tensor, moments: Moments) -> float:
    return -float(weight @ moments.midpoint)


def _unit(vector: Tensor) -> Tensor:
    return torch.nn.functional.normalize(vector, dim=0, eps=1e-150)


def _variances(moments: Moments) -> Tensor:
    """Each feature's variance over both classes. It ignores the labels, so both folds may share it."""
    count = sum(moments.states)
    between = moments.gap.square() * math.prod(moments.states) / count
    variances = (moments.scatter.diagonal() + between) / (count - 1)
    # The floor keeps a feature that is constant, or nearly so by chance, from taking over.
    return variances.clamp_min(variances[variances > 0].median() / count)


def _separation(margins: Moments) -> tuple[float, float]:
    """The gap between the classes' held-out margins and their variance, as far as the data bear them out.

    Few texts can show a wide gap or a small variance by luck, so both are drawn toward a prior. Evidence is
    counted in texts, because the prefixes of one text are not independent.
    """
    texts = sum(margins.texts) - 2
    observed = float(margins.scatter) / margins.degrees_of_freedom
    variance = (texts * observed + _PRIOR_TEXTS * _PRIOR_DEVIATION**2) / (texts + _PRIOR_TEXTS)
    deviation = math.sqrt(variance)
    # Both folds measure much the same product of their two gaps, so they count as one measurement.
    noise = sum(2 / count for count in margins.texts)
    gap = deviation * _posterior_mean(float(margins.gap) / deviation, noise)
    return gap, variance * (1 + noise / 2)  # the midpoint is an estimate too


def _posterior_mean(observed: float, noise: float) -> float:
    """The mean of a standard half-normal quantity, given one observation with variance ``noise``."""
    mean, deviation = observed / (1 + noise), math.sqrt(noise / (1 + noise))
    # The normal's density over its distribution function, in a form that does not underflow.
    scaled = torch.special.erfcx(torch.tensor(-mean / deviation / math.sqrt(2), dtype=torch.float64))
    return mean + deviation * math.sqrt(2 / math.pi) / float(scaled)
