"""Scoring only some of the candidates.

A sample is the arg-max of score + Gumbel noise. Drawing the noise first shows which candidates matter.

`choose_lazily` is exact. A bound on the value bounds each candidate's result, and one whose best case is
below another's worst case need not be scored. A value opts in with an attribute ``bounds = (low, high)``.
It is then called several times a step, and computes only the slots in ``step.active``.

`choose_from_shortlist` is approximate and needs no bound: it scores the few tokens that lead.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

import torch
import transformers
from torch import Tensor

from steerx.candidates.session import Session
from steerx.decoding.sampling import TIES, apply
from steerx.ops import Candidates, select_candidates
from steerx.ops.guidance.shift_logits import VALUE_LIMIT
from steerx.processors.guidance import ValueGuidance, check_scores, is_plain_guidance, step_of
from steerx.processors.gumbel import gumbel_like, leaders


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
    signs = torch.as_tensor(guidance.beta, device="cpu").sign() * (-1 if guidance.invert else 1)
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
    check_scores(session.live(scores), session.faults)
    candidates = guidance.select(scores, session)
    race, used = _Race.among(candidates, warpers, session, do_sample), candidates.ids >= 0

    def results(values: Tensor) -> Tensor:
        return race.results(guidance.shift(candidates.scores, as_slots(candidates), values))

    low, high = guidance.value.bounds  # type: ignore[attr-defined]
    ends = [results(torch.full_like(candidates.scores, bound)) for bound in (low, high)]
    worst, best = torch.minimum(*ends), torch.maximum(*ends)
    unscored, outside = used.clone(), f"value returned a number outside its bounds, {low} to {high}"
    for size in _round_sizes(scores.device):
        in_play = used & (best >= worst.amax(dim=1, keepdim=True))
        wanted = in_play & unscored & (in_play.sum(dim=1, keepdim=True) > 1)
        if wanted.is_cpu and not wanted.any():
            break
        ranks = best.where(wanted, -math.inf).argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        wanted &= ranks < size
        step = step_of(session, candidates, wanted)
        if not step.on_cpu.active.any():  # the round's one transfer, which a scorer of texts reads too
            break
        values = guidance.evaluate(step)
        session.faults.refuse(wanted & ((values < low) | (values > high)), outside)
        exact = results(values)
        worst, best, unscored = exact.where(wanted, worst), exact.where(wanted, best), unscored & ~wanted
    return race.winners(best.where(in_play, -math.inf))


def shortlisting(processors: Sequence[Any], scores: Tensor) -> int:
    """How many of the last ``processors`` can work from one shortlist."""

    def able(each: Any) -> bool:
        return (
            is_plain_guidance(each)
            and (each.shortlist or math.inf) < each.width(scores)
            and each.trace is None
            and not each.spares_zeros
        )

    return len([*takewhile(able, reversed(processors))])


def choose_from_shortlist(
    stack: Sequence[ValueGuidance], warpers: Sequence[Any], session: Session, scores: Tensor, do_sample: bool
) -> Tensor:
    """The next tokens ``[B]``. A candidate that is not on the shortlist is taken to have the mean value."""
    check_scores(session.live(scores), session.faults)
    selected = [guidance.select(scores, session) for guidance in stack]
    pool = _pool(stack, selected, warpers, scores, do_sample)  # each one's candidates are its first slots
    race = _Race.among(pool, warpers, session, do_sample)
    columns = torch.arange(pool.ids.shape[1], device=scores.device)
    eligible = columns < torch.stack([each.counts for each in selected]).amax(dim=0)[:, None]
    # No shift moves the other tokens, so only their leader can win. Listing it saves a forward when it does.
    others = race.results(race.warped(pool.scores)).masked_fill(eligible, -math.inf).max(dim=1, keepdim=True)
    eligible |= (columns == others.indices) & (others.values > -math.inf)
    size = max(guidance.shortlist or 0 for guidance in stack)
    tempered = pool.scores.where(eligible, -math.inf) / race.temperature
    slots, log_chances = leaders(tempered, race.noise / race.temperature, size)
    listed = Candidates(
        pool.ids.gather(1, slots).where(eligible.gather(1, slots), -1),
        pool.scores.gather(1, slots) - log_chances * do_sample,  # the mass that each stands for
        eligible.sum(dim=1, dtype=torch.int32).clamp(max=size),
    )
    steered = pool.scores
    for guidance, candidates in zip(stack, selected, strict=True):
        active = (listed.ids >= 0) & (slots < candidates.counts[:, None])
        values = (
            guidance.evaluate(step_of(session, listed, active))
            .clamp(-VALUE_LIMIT, VALUE_LIMIT)
            .where(active, 0.0)
        )
        mean = (listed.scores.where(active, -math.inf).softmax(dim=1).nan_to_num() * values).sum(
            1, keepdim=True
        )
        guessed = mean.expand_as(steered).scatter(1, slots, values.where(active, mean))
        steered = guidance.shift(steered, as_slots(pool._replace(counts=candidates.counts)), guessed)
    return race.winners(race.results(race.warped(steered)))


def _pool(
    stack: Sequence[ValueGuidance],
    selected: Sequence[Candidates],
    warpers: Sequence[Any],
    scores: Tensor,
    do_sample: bool,
) -> Candidates:
    """Every token that can be chosen, whatever the values are."""
    banning = [each for guidance, each in zip(stack, selected, strict=True) if guidance.mask_non_candidates]
    if banning:
        return min(banning, key=lambda candidates: candidates.ids.shape[1])
    kept = (leading_top_k(warpers) or scores.shape[1]) + TIES if do_sample else 1
    return select_candidates(scores, top_k=kept + max(each.ids.shape[1] for each in selected))


def leading_top_k(warpers: Sequence[Any]) -> int | None:
    """How many tokens the first warper that cuts any keeps, if that is a top-k."""
    cuts = [warper for warper in warpers if type(warper) is not transformers.TemperatureLogitsWarper]
    return cuts[0].top_k if cuts and type(cuts[0]) is transformers.TopKLogitsWarper else None


def as_slots(candidates: Candidates) -> Candidates:
    """The same candidates in a vocabulary that is only their own ``scores``."""
    slots = torch.arange(candidates.ids.shape[1], device=candidates.ids.device)
    return candidates._replace(ids=slots.where(slots < candidates.counts[:, None], -1))


@dataclass(frozen=True, eq=False)
class _Race:
    """One step's choice among a few tokens, with its noise drawn before any is valued."""

    runners: Candidates
    noise: Tensor  # in the units of the scores, so already multiplied by the temperature
    temperature: float
    warpers: Sequence[Any]
    input_ids: Tensor

    @classmethod
    def among(cls, runners: Candidates, warpers: Sequence[Any], session: Session, do_sample: bool) -> _Race:
        message = "cannot choose a token: a row's scores are all -inf, or contain +inf"
        session.faults.refuse(session.live(runners.counts) == 0, message)
        if do_sample:
            session.faults.refuse(runners.scores == math.inf, message)
        if not runners.ids.numel():
            raise ValueError(message)
        temperature = math.prod(getattr(warper, "temperature", 1.0) for warper in warpers)
        noise = torch.zeros_like(runners.scores)
        if do_sample:
            noise = temperature * gumbel_like(noise, session.generator)
        return cls(runners, noise, temperature, warpers, session.input_ids)

    def warped(self, scores: Tensor) -> Tensor:
        """``scores``, less those that the warpers cut."""
        return scores.where(apply(self.warpers, self.input_ids, scores) > -math.inf, -math.inf)

    def results(self, scores: Tensor) -> Tensor:
        wide = (
            torch.float32 if scores.device.type == "mps" else torch.float64
        )  # keeps noise beside huge shifts
        return (scores.to(wide) + self.noise).where(self.runners.ids >= 0, -math.inf)

    def winners(self, results: Tensor) -> Tensor:
        """Token ids ``[B]``. A tie goes to the lowest, as in an arg-max over the vocabulary."""
        ids = self.runners.ids
        tied = (results == results.amax(dim=1, keepdim=True)) & (ids >= 0)
        return ids.where(tied, ids.amax(dim=1, keepdim=True)).amin(dim=1).clamp(min=0)


def _round_sizes(device: torch.device) -> Iterator[int]:
    """How many candidates a row to score in each round.

    On a CPU a text costs more than a round; on an accelerator a round costs more than dozens of texts.
    """
    for index in count():
        yield int(1.4**index) if device.type == "cpu" else 8 ** min(index + 1, 8)
