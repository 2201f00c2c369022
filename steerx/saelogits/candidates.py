"""Stage 4: what each ranked latent makes the model say, through the logit lens."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from steerx.lens import logit_lens
from steerx.sae import SAE
from steerx.saelogits.checks import check_sae, checked_latents
from steerx.saelogits.statistics import Statistics, check_statistics
from steerx.vectors import Dropped


@dataclass(frozen=True)
class Candidate:
    """A ranked latent, as a judge sees it."""

    latent: int
    tokens: tuple[str, ...]  # its signature: the tokens that its decoder row promotes most
    purity: float  # the mean of their logits
    top_logit: float  # t
    activation: float  # c+, its mean on the positive tokens where it fires
    score: float  # from the ranking
    place: int = 0  # in the ranking, from 0. An ensemble's scores have different scales, so order by this

    def dropped(self, reason: str) -> Dropped:
        return Dropped(self.latent, reason, self.score, self.purity, self.tokens)


def describe(
    model: Any,
    tokenizer: Any,
    sae: SAE,
    statistics: Statistics,
    scores: Mapping[int, float],
    *,
    top_tokens: int = 5,
    allow_transfer: bool = False,
) -> list[Candidate]:
    """The latents of ``scores``, which `rank` gives, with their signatures; purest first.

    A latent's signature is the top ``tokens`` of its decoder row under the logit lens, and their mean logit
    is its ``purity``.
    """
    check_sae(sae)
    sae.check_model(model, allow_transfer)
    check_statistics(statistics, sae)
    if not isinstance(scores, Mapping):
        raise TypeError(f"scores must be a dict from latents to scores, got {type(scores).__name__}")
    ids = checked_latents(sae, scores)
    if not ids:
        return []
    top = logit_lens(model, tokenizer, sae.W_dec[ids], top_tokens)
    activations = statistics.positive.active_mean
    candidates = [
        Candidate(i, tokens, float(logits.mean()), float(logits[0]), float(activations[i]), scores[i], place)
        for place, (i, tokens, logits) in enumerate(zip(ids, top.tokens, top.logits, strict=True))
    ]
    return sorted(candidates, key=lambda candidate: -candidate.purity)


def as_ranked(candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: (candidate.place, -candidate.score))


def checked_candidates(candidates: Iterable[Candidate]) -> list[Candidate]:
    found = list(candidates) if isinstance(candidates, Iterable) else [candidates]
    if not all(isinstance(candidate, Candidate) for candidate in found):
        raise TypeError("candidates must be a list of Candidate, as `describe` gives")
    if len({candidate.latent for candidate in found}) < len(found):
        raise ValueError("candidates must not hold a latent twice")
    return found
