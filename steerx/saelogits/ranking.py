"""Stage 3: which latents tell the positives from the negatives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from steerx._support.arguments import check_count, checked_number
from steerx.saelogits.statistics import Statistics, check_statistics

Score = Callable[[Statistics], Tensor]  # [F]; only a latent that scores above 0 is ranked
Ranking = str | Score | Sequence[str | Score]

_EPSILON = 1e-9


@dataclass(frozen=True)
class Power:
    """``(mu+ - mu-) / mu+ * f+ ** alpha``. A small alpha favours exclusive latents, a large one frequent."""

    alpha: float = 1.0

    def __post_init__(self) -> None:
        if checked_number("alpha", self.alpha) < 0:
            raise ValueError(f"alpha must be at least 0, got {self.alpha}")

    def __call__(self, statistics: Statistics) -> Tensor:
        return _exclusiveness(statistics) * statistics.positive.frequency**self.alpha

    def log(self, statistics: Statistics) -> Tensor:
        """What the latents are ordered by, since a large power of a frequency underflows."""
        return _exclusiveness(statistics).log() + self.alpha * statistics.positive.frequency.log()


def _exclusiveness(statistics: Statistics) -> Tensor:
    positive, negative = statistics.positive.mean, statistics.negative.mean
    return torch.where(positive > 0, (positive - negative) / positive, 0.0)


def magnitude_only(statistics: Statistics) -> Tensor:
    """``r = (c+ - c-) / (c- + 1e-9)``"""
    positive, negative = statistics.positive.active_mean, statistics.negative.active_mean
    return (positive - negative) / (negative + _EPSILON)


def frequency_only(statistics: Statistics) -> Tensor:
    """``df = max(f+ - f-, 0)``"""
    return (statistics.positive.frequency - statistics.negative.frequency).clamp_min(0)


def additive(statistics: Statistics) -> Tensor:
    """``0.5 r + 0.5 df``"""
    return 0.5 * magnitude_only(statistics) + 0.5 * frequency_only(statistics)


SCORES: dict[str, Score] = {
    "power": Power(),
    "additive": additive,
    "frequency": frequency_only,
    "magnitude": magnitude_only,
}
DEFAULT_RANKING: Ranking = "power"


def rank(
    statistics: Statistics, ranking: Ranking = DEFAULT_RANKING, *, top: int = 50, min_firings: int = 3
) -> dict[int, float]:
    """The best latents with their scores, best first; ties go to the lowest id.

    A latent is eligible if ``c+ > c-`` and it fires on ``min_firings`` positive tokens. A list of scores is
    an ensemble: the union of each one's ``top``, ordered by a latent's best place in any of them, and
    with the score of the first that found it.

    Only scores above 0 are ranked. ``ranking`` may also be a function from the statistics to a tensor with a
    score for each latent. The method's author advises ``Power(1)`` for a broad concept with much data, and
    ``[Power(0.05), Power(20)]`` for a narrow one with little.
    """
    check_statistics(statistics)
    check_count("top", top, 1)
    check_count("min_firings", min_firings, 1)
    positive, negative = statistics.positive, statistics.negative
    eligible = (positive.active_mean > negative.active_mean) & (positive.counts >= min_firings)
    found: dict[int, float] = {}
    places: dict[int, int] = {}
    for score in resolve_ranking(ranking):
        values = score(statistics)
        if not isinstance(values, Tensor) or values.shape != eligible.shape:
            raise ValueError(f"ranking {score!r} must give a tensor of {len(eligible)} scores")
        logs = score.log(statistics) if isinstance(score, Power) else values.cpu().double().log()
        ids = (eligible & (logs > -math.inf)).nonzero()[:, 0]
        for place, latent in enumerate(ids[logs[ids].argsort(descending=True, stable=True)[:top]].tolist()):
            found.setdefault(latent, float(values[latent]))
            places[latent] = min(place, places.get(latent, place))
    return {latent: found[latent] for latent in sorted(found, key=places.__getitem__)}


def resolve_ranking(ranking: Ranking) -> list[Score]:
    members = ranking if isinstance(ranking, list | tuple) else [ranking]
    scores = [SCORES.get(member) if isinstance(member, str) else member for member in members]
    if not scores or not all(map(callable, scores)):
        raise ValueError(
            f"ranking must be one of {', '.join(SCORES)}, a Power(alpha), a function of the statistics, "
            f"or a list of those; got {ranking!r}"
        )
    return scores  # type: ignore[return-value]
