"""Comparing a head with its teacher, on lessons that hold every candidate."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from scipy.optimize import brentq
from torch import Tensor
from torch.nn.functional import pad

from steerx.distilling.collecting import Lessons
from steerx.heads.head import Head

_MOST_SCALE = 2.5  # a head that needs more to match its teacher's KL has learnt mostly noise
_ROWS = 128  # at a time, since each gathers its candidates' embeddings
_TINY = 1e-12


@dataclass(frozen=True)
class Comparison:
    scale: float  # what the head's values must be multiplied by to have the teacher's KL
    kept: float
    teacher_kl: float
    remaining_kl: float


def compare(head: Head, lessons: Lessons, unembedding: Tensor) -> Comparison:
    """A fit by least squares is weaker than its teacher, so the two are compared at the same KL."""
    device = unembedding.device
    head, parts = head.to(device), zip(lessons.states.split(_ROWS), lessons.ids.split(_ROWS), strict=True)
    values = torch.cat(
        [head.values(states.to(device), unembedding, ids.to(device)).cpu() for states, ids in parts]
    )
    values = pad(values - (lessons.priors.softmax(dim=1) * values).sum(dim=1, keepdim=True), (0, 1)).double()
    plain, teacher = _with_the_rest(lessons.priors), _with_the_rest(lessons.priors + lessons.shifts)
    if head.rule.mask_non_candidates:
        plain, teacher, values = plain[:, :-1], teacher[:, :-1], values[:, :-1]

    def student(scale: float) -> Tensor:
        return (plain + scale * values).log_softmax(dim=1)

    def gain(steered: Tensor) -> float:
        return float(((steered.exp() - plain.exp()) * (teacher - plain)).sum(dim=1).mean())

    teacher_kl, scale = _kl(teacher, plain), _MOST_SCALE
    if _kl(student(scale), plain) > teacher_kl:
        scale = brentq(lambda scale: _kl(student(scale), plain) - teacher_kl, 0, scale, rtol=1e-3)
    return Comparison(scale, gain(student(scale)) / gain(teacher), teacher_kl, _kl(teacher, student(scale)))


def _with_the_rest(log_shares: Tensor) -> Tensor:
    """Finite log-probabilities, with one more slot for all other tokens."""
    shares = log_shares.double().exp()
    return (
        torch.cat([shares, 1 - shares.sum(dim=1, keepdim=True)], dim=1)
        .clamp(min=_TINY)
        .log()
        .log_softmax(dim=1)
    )


def _kl(first: Tensor, second: Tensor) -> float:
    return float((first.exp() * (first - second)).sum(dim=1).mean())
