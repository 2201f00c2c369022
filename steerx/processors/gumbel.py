"""Sampling as an arg-max of score + Gumbel noise, which also orders tokens as draws without replacement."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def gumbel_like(scores: Tensor, generator: torch.Generator | None) -> Tensor:
    draws = torch.empty_like(scores).exponential_(generator=generator)
    return -draws.clamp_(min=torch.finfo(draws.dtype).tiny).log_()


def leaders(scores: Tensor, noise: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The ``count`` slots of each row that lead in ``scores + noise``, and the log of each one's chance to.

    A sum over the leaders, with each term divided by its chance, is an unbiased estimate of the sum over all
    slots (Kool et al., arXiv 1903.06059).
    """
    ranked, slots = (scores + noise).sort(dim=1, descending=True, stable=True)
    bar = ranked[:, count : count + 1] if count < scores.shape[1] else -math.inf
    above = (scores.gather(1, slots[:, :count]) - bar).nan_to_num(0.0)
    # The chance that Gumbel noise lifts a score over the bar. Far below it, that is exp(above).
    return slots[:, :count], above.where(above < -20, (-(-above.exp()).expm1()).log())
