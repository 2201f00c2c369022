"""Stage 5: asking a judge which candidates mean the concept, and checking its answer."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from steerx.saelogits.candidates import Candidate, as_ranked, checked_candidates
from steerx.vectors import Dropped

_NEAREST = 5


@dataclass(frozen=True)
class Verdict:
    """A judge's full answer. A plain list of latents stands for ``Verdict(keep)``."""

    keep: Sequence[int]  # best first
    reasons: Mapping[int, str] = field(default_factory=dict)  # why others were dropped
    nearest: Sequence[int] = ()  # shown when none is kept


# judge(concept, candidates), with exclude=topics as well when there are any
Judge = Callable[..., Verdict | Sequence[int]]


class JudgeError(ValueError):
    """A judge's answer cannot be used."""


class NoLatentFitsError(ValueError):
    """No latent means the concept. ``nearest`` holds those that came closest."""

    def __init__(self, message: str, nearest: Sequence[Dropped] = ()) -> None:
        super().__init__(message)
        self.nearest = tuple(nearest)


def choose(
    judge: Judge, concept: str, candidates: Iterable[Candidate], exclude: Iterable[str] = ()
) -> tuple[list[Candidate], list[Dropped]]:
    """The candidates that ``judge`` keeps, best first, and the others with their reasons.

    A judge is called with the concept and the `Candidate` rows, and with ``exclude=topics`` if there are any.
    It returns the ids to keep or a `Verdict`. An id that is no candidate's, a repeated id or an unreadable
    reply raises `JudgeError`; a chat model or an endpoint is first asked once more, with the fault. Those two
    get the concept, topics and tokens as one line of JSON that is marked as data.
    """
    options = judge_options(judge, concept, exclude)
    candidates = checked_candidates(candidates)
    if not candidates:
        raise no_latent_fits(concept, [])
    verdict = checked_verdict(judge(concept, tuple(candidates), **options), candidates)
    by_id = {candidate.latent: candidate for candidate in candidates}
    dropped = {
        latent: candidate.dropped(verdict.reasons.get(latent, "the judge did not keep it"))
        for latent, candidate in by_id.items()
        if latent not in verdict.keep
    }
    if not verdict.keep:
        raise no_latent_fits(concept, [dropped[latent] for latent in verdict.nearest or _best(candidates)])
    return [by_id[latent] for latent in verdict.keep], list(dropped.values())


def no_latent_fits(concept: str, nearest: Sequence[Dropped]) -> NoLatentFitsError:
    lines = [f"\n  {row.latent} {list(row.tokens)}: {row.reason}" for row in nearest[:_NEAREST]]
    detail = "The nearest:" + "".join(lines) if lines else "None fires more on the positives."
    return NoLatentFitsError(f"no latent fits {concept!r}. {detail}", nearest[:_NEAREST])


def judge_options(judge: Judge, concept: str, exclude: Iterable[str]) -> dict[str, Any]:
    """The keyword arguments of a call of ``judge``, once everything in that call is checked."""
    if isinstance(exclude, str) or not isinstance(exclude, Iterable):
        raise TypeError(f'exclude must be a list of topics, such as ["food"]; got {exclude!r}')
    topics = tuple(exclude)
    for name, text in [("concept", concept), *(("each topic in exclude", topic) for topic in topics)]:
        if not isinstance(text, str):
            raise TypeError(f"{name} must be a str, got {type(text).__name__}")
        if not text.strip():
            raise ValueError(f"{name} must not be blank")
    options = {"exclude": topics} if topics else {}
    wanted = f"judge must be callable as judge(concept, candidates{', exclude=topics' if topics else ''})"
    if hasattr(judge, "generate"):
        raise TypeError(f"{wanted}; wrap a language model in ChatJudge(model, tokenizer)")
    try:
        inspect.signature(judge).bind(concept, (), **options)
    except TypeError as error:
        raise TypeError(f"{wanted}: {error}") from None
    return options


def checked_verdict(answer: object, candidates: Sequence[Candidate]) -> Verdict:
    """Raise JudgeError unless the answer names only candidates, each once."""
    verdict = answer if isinstance(answer, Verdict) else Verdict(answer)  # type: ignore[arg-type]
    if not isinstance(verdict.reasons, Mapping):
        raise JudgeError(
            f"the judge's reasons must be a dict from latents to texts, got {verdict.reasons!r:.200}"
        )
    known = {candidate.latent for candidate in candidates}
    return Verdict(_ids(verdict.keep, known), verdict.reasons, _ids(verdict.nearest, known))


def _ids(answer: Any, known: set[int]) -> list[int]:
    answer = answer.tolist() if hasattr(answer, "tolist") else answer
    if not isinstance(answer, list | tuple):  # not a set: the order sets the weights
        raise JudgeError(f"the judge must give a list of latents, but gave {answer!r:.200}")
    ids: list[int] = []
    for item in answer:
        latent = item.latent if isinstance(item, Candidate) else item
        if isinstance(latent, bool) or not isinstance(latent, Integral) or latent not in known:
            raise JudgeError(f"the judge named {latent!r:.200}, which is not a candidate's id")
        if latent in ids:
            raise JudgeError(f"the judge named latent {latent} twice")
        ids.append(int(latent))
    return ids


def _best(candidates: Sequence[Candidate]) -> list[int]:
    return [candidate.latent for candidate in as_ranked(candidates)]
