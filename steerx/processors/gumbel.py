"""Sampling as an arg-max of score + Gumbel noise, which also orders tokens as draws without replacement."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from steerx.ops import Candidates

# Steering lifts unlikely tokens, so `thinned` draws at this temperature, and reaches more of them.
_SPREAD = 2.0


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


def thinned(scores: Tensor, candidates: Candidates, count: int, generator: torch.Generator | None) -> Tensor:
    """``scores [B, V]`` with a random ``count`` of each row's candidates left, and all other tokens banned.

    Each one's score is raised to cover the mass that it stands for, so that the few estimate the whole.
    """
    noise = gumbel_like(candidates.scores, generator)
    slots, log_chances = leaders(candidates.scores / _SPREAD, noise, count)
    ids, kept = candidates.ids.gather(1, slots), candidates.scores.gather(1, slots) - log_chances
    # Unused slots hold -inf, and so change nothing.
    return torch.full_like(scores, -math.inf).scatter_reduce_(1, ids.clamp(min=0), kept.to(scores), "amax")
