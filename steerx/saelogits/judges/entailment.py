"""The default judge: a natural language inference model reads each signature as a premise."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from steerx._support.arguments import check_count, checked_number
from steerx.hf.models import choose_device
from steerx.saelogits.candidates import Candidate, as_ranked
from steerx.saelogits.checks import is_model_name
from steerx.saelogits.judging import Verdict
from steerx.scorers.classifiers import classify, load_classifier, token_limit

DEFAULT_MODEL = "facebook/bart-large-mnli"

_HYPOTHESIS = "This is about {}."
_LENIENCE = 3  # once a latent shows that the concept is there, others need only this power of the threshold
_UNWANTED = 0.5  # far below the threshold: dropping a good latent costs less than keeping an unwanted one
_SUPPORTING = 0.5  # the examples vouch for such a latent, so its tokens need only not contradict the concept
_DUPLICATE = 0.6  # the share of two signatures' words that both have


class EntailmentJudge:
    """Keeps the latents whose tokens entail "This is about <concept>." It needs no key and no server.

    A latent's fit is the probability of entailment against contradiction, as in zero-shot classification.

    Candidates are taken by the odds of their fit, divided by the square root of their place in the ranking.
    Near-duplicates are dropped, and so is a latent whose fit to an excluded topic is 0.5 or more. The default
    model is a 1.6 GB download. It reads English only, and now and then takes a signature of word fragments
    for a fit. Reuse one judge to load it once.

    Args:
        model: A hub id or a folder, loaded on first use, or a loaded model with ``tokenizer``.
        threshold: The fit that the first latent must reach. Further ones need its cube.
        max_latents: The most latents that are kept for their fit.
        support: Also keep those of the ranking's first ``support`` whose fit is at least 0.5. This helps
            where the SAE has no latent for the whole concept, and makes the composition less readable.
        device: Where a hub id or folder is loaded. By default the best available.
    """

    def __init__(
        self,
        model: Any = DEFAULT_MODEL,
        tokenizer: Any = None,
        *,
        threshold: float = 0.97,
        max_latents: int = 3,
        support: int = 0,
        device: Any = None,
    ) -> None:
        is_model_name(model, tokenizer)
        check_count("max_latents", max_latents, 1)
        check_count("support", support, 0)
        if not 0 <= checked_number("threshold", threshold) <= 1:
            raise ValueError(f"threshold must be from 0 to 1, got {threshold}")
        self._model, self._tokenizer, self._device = model, tokenizer, device
        self.threshold, self.max_latents, self.support = threshold, max_latents, support
        self._last_fits: dict[tuple[str, tuple[Candidate, ...]], list[float]] = {}

    def with_support(self, support: int) -> EntailmentJudge:
        """A copy that shares this judge's model, and need not read the same candidates again."""
        check_count("support", support, 0)
        self.load()
        other = copy.copy(self)
        other.support = support
        return other

    def __call__(self, concept: str, candidates: Sequence[Candidate], exclude: Sequence[str] = ()) -> Verdict:
        question = concept, tuple(candidates)
        found = self._last_fits.get(question) or self.fits(concept, candidates)
        self._last_fits.clear()
        self._last_fits[question] = found
        fits = dict(zip(candidates, found, strict=True))
        kept: list[Candidate] = []
        reasons = {}
        for candidate in _most_promising(fits):
            if reason := self._objection(candidate, fits[candidate], kept, exclude):
                reasons[candidate.latent] = reason
            else:
                kept.append(candidate)
        for row in as_ranked(candidates)[: self.support] if kept else ():
            if row not in kept and fits[row] >= _SUPPORTING and not self._unwanted(row, exclude):
                kept.append(row)
        # A weight is raised until it matches all later latents, so an impure latent must not lead.
        kept.sort(key=lambda candidate: -candidate.purity)
        nearest = sorted(candidates, key=lambda candidate: -fits[candidate])
        return Verdict([row.latent for row in kept], reasons, [row.latent for row in nearest])

    def fits(self, topic: str, candidates: Sequence[Candidate]) -> list[float]:
        """How well each candidate's tokens fit ``topic``, from 0 to 1."""
        model, tokenizer = self._loaded
        contradiction, entailment = _columns(model.config.id2label)
        if getattr(model.config, "type_vocab_size", 0) > 1:
            raise ValueError("the judge must not need token type ids; BART, RoBERTa and DeBERTa do not")
        pairs = [
            tokenizer.encode(
                ", ".join(map(str.strip, row.tokens)),
                _HYPOTHESIS.format(topic),
                split_special_tokens=True,
                verbose=False,
            )
            for row in candidates
        ]
        if not pairs:
            return []
        limit = token_limit(model, tokenizer)
        if limit is not None and max(map(len, pairs)) > limit:
            raise ValueError(f"the concept or topic is too long for the judge, which reads {limit} tokens")
        logits = classify(model, pairs, pads=True).cpu().double()
        return (logits[:, entailment] - logits[:, contradiction]).sigmoid().tolist()

    def _objection(
        self, candidate: Candidate, fit: float, kept: Sequence[Candidate], exclude: Sequence[str]
    ) -> str | None:
        least = self.threshold**_LENIENCE if kept else self.threshold
        if not fit >= least:
            return f"its fit {fit:.3f} is below {least:.3f}"
        if topic := self._unwanted(candidate, exclude):
            return f"it is about the excluded topic {topic!r}"
        for other in kept:
            if _overlap(candidate, other) >= _DUPLICATE:
                return f"it nearly duplicates latent {other.latent}"
        return (
            f"max_latents is {self.max_latents}, and others came first"
            if len(kept) == self.max_latents
            else None
        )

    def _unwanted(self, candidate: Candidate, exclude: Sequence[str]) -> str | None:
        return next((topic for topic in exclude if self.fits(topic, [candidate])[0] >= _UNWANTED), None)

    def load(self) -> None:
        """Load the model now instead of at first use."""
        _columns(self._loaded[0].config.id2label)

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        if is_model_name(self._model, self._tokenizer):
            return load_classifier(self._model, choose_device(self._device))
        return self._model, self._tokenizer


def _most_promising(fits: dict[Candidate, float]) -> list[Candidate]:
    """By the odds of the fit, discounted by the place in the ranking: the examples are evidence too."""
    ranked = as_ranked(fits)
    doubt = {row: place**0.5 * (1 - fits[row]) / (fits[row] + 1e-9) for place, row in enumerate(ranked, 1)}
    return sorted(ranked, key=doubt.__getitem__)


def _columns(labels: dict[int, str]) -> tuple[int, int]:
    """Of contradiction and of entailment."""
    columns = {label.lower(): column for column, label in labels.items()}
    against = columns.get("contradiction", columns.get("not_entailment"))
    if against is None or "entailment" not in columns:
        raise ValueError(f"the judge needs the labels entailment and contradiction, but has {list(columns)}")
    return against, columns["entailment"]


def _overlap(first: Candidate, second: Candidate) -> float:
    a, b = ({token.strip().casefold() for token in row.tokens} for row in (first, second))
    return len(a & b) / len(a | b)
