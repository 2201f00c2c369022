"""Scoring only the candidates that can win.

A sample is the arg-max of score + Gumbel noise. With the noise drawn first, a bound on the value bounds
each candidate's result, and one whose best case is below another's worst case need not be scored.
The token is the one that scoring all of them would give with that noise, so the distribution is exact.

A value opts in with an attribute ``bounds = (low, high)``. It is then called several times a step, and
computes only the slots in ``step.active``.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import torch
import transformers
from torch import Tensor

from steerx.candidates.session import Session
from steerx.ops import Candidates
from steerx.processors.guidance import ValueGuidance, check_scores, is_plain_guidance


def can_be_lazy(guidance: Any, warpers: Sequence[Any], scores: Tensor) -> bool:
    """Whether nothing but the choice of a token will see the scores that ``guidance`` gives."""
    if not is_plain_guidance(guidance):
        return False
    bounds = getattr(guidance.value, "bounds", None)
    if (
        bounds is None
        or guidance.trace is not None
        or not guidance.mask_non_candidates
        or guidance.spares_zeros
    ):
        return False
    signs = torch.as_tensor(guidance.beta).sign() * (-1 if guidance.invert else 1)
    low, high = bounds
    bounded = (high < math.inf or (signs <= 0).all()) and (low > -math.inf or (signs >= 0).all())
    return bool(guidance.normalize == "clamp" or (guidance.normalize == "none" and bounded)) and all(
        type(warper) in (transformers.TemperatureLogitsWarper, transformers.LogitNormalization)
        or (type(warper) is transformers.TopKLogitsWarper and warper.top_k >= guidance.width(scores))
        for warper in warpers
    )


def choose_lazily(
    guidance: ValueGuidance, warpers: Sequence[Any], session: Session, scores: Tensor, do_sample: bool
) -> Tensor:
    """The next tokens ``[B]``."""
    check_scores(session.live(scores))
    candidates = guidance.select(scores, session)
    used = candidates.ids >= 0
    if not session.live(candidates.counts).all() or (do_sample and (candidates.scores == math.inf).any()):
        raise ValueError("cannot choose a token: a row's scores are all -inf, or contain +inf")
    # In the order of their ids, so that ties go where an arg-max over the vocabulary sends them.
    order = candidates.ids.where(used, scores.shape[1]).argsort(dim=1)
    noise = torch.zeros_like(candidates.scores)
    if do_sample:
        temperature = math.prod(getattr(warper, "temperature", 1.0) for warper in warpers)
        noise.exponential_(generator=session.generator)
        noise = -temperature * noise.clamp_(min=torch.finfo(noise.dtype).tiny).log_()
    wide = (
        torch.float32 if noise.device.type == "mps" else torch.float64
    )  # keeps the noise beside huge shifts
    slots = torch.arange(used.shape[1], device=used.device).expand_as(used).where(used, -1)
    compact = Candidates(slots, candidates.scores, candidates.counts)

    def results(values: Tensor) -> Tensor:
        shifted = guidance.shift(candidates.scores, compact, values).to(wide)
        return (shifted + noise).where(used, -math.inf)

    low, high = guidance.value.bounds  # type: ignore[attr-defined]
    ends = [results(torch.full_like(noise, bound)) for bound in (low, high)]
    worst, best = torch.minimum(*ends), torch.maximum(*ends)
    unscored = used.clone()
    for size in _round_sizes(scores.device):
        in_play = used & (best >= worst.amax(dim=1, keepdim=True))
        wanted = in_play & unscored & (in_play.sum(dim=1, keepdim=True) > 1)
        if not wanted.any():
            break
        ranks = best.where(wanted, -math.inf).argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        wanted &= ranks < size
        values = guidance.evaluate(session, candidates, wanted)
        if (wanted & ((values < low) | (values > high))).any():
            raise ValueError(f"value returned a number outside its bounds, {low} to {high}")
        exact = results(values)
        worst, best, unscored = exact.where(wanted, worst), exact.where(wanted, best), unscored & ~wanted
    winners = order.gather(1, best.where(in_play, -math.inf).gather(1, order).argmax(dim=1, keepdim=True))
    return candidates.ids.gather(1, winners)[:, 0].clamp(min=0)


def _round_sizes(device: torch.device) -> Iterator[int]:
    """How many candidates a row to score in each round.

    On a CPU a text costs more than a round; on an accelerator a round costs more than dozens of texts.
    """
    for index in count():
        yield int(1.4**index) if device.type == "cpu" else 8 ** min(index + 1, 8)
