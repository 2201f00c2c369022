"""Sampling under a value head without writing out the steered scores of the whole vocabulary."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from steerx.candidates.session import Session
from steerx.decoding.pruning import as_slots, leading_top_k
from steerx.decoding.sampling import TIES, sample
from steerx.heads.processor import ValueHead
from steerx.ops import Candidates, select_candidates
from steerx.processors.guidance import check_scores, step_of

# From about this size a CPU's allocator maps fresh pages for each copy, which takes a tenth of a step.
_LARGE_BYTES = 1 << 24


def can_narrow(head: Any, warpers: Sequence[Any], scores: Tensor) -> bool:
    return (
        scores.is_cpu
        and scores.nbytes >= _LARGE_BYTES
        and type(head) is ValueHead
        and head.trace is None
        and head.top_p is None
        and leading_top_k(warpers) is not None
    )


def sample_narrowly(head: ValueHead, warpers: Sequence[Any], session: Session, scores: Tensor) -> Tensor:
    """The next tokens ``[B]``, from the same distribution as after ``head(input_ids, scores)``."""
    check_scores(session.live(scores), session.faults)
    head.check_betas(session)
    width = head.width(scores)
    reach = width + (leading_top_k(warpers) or 0)  # lowering the candidates lets as many others in
    pool = select_candidates(scores, top_k=reach + 4 * TIES)
    best = session.live(pool.scores)
    if best.shape[1] <= reach or ((best[:, -1] == best[:, reach - 1]) & (best[:, -1] > -math.inf)).any():
        steered = session.live(head(session.input_ids, scores))  # the ties go on beyond the pool
        return session.spread(sample(warpers, session.input_ids, steered, session.faults, session.generator))
    candidates = Candidates(pool.ids[:, :width], pool.scores[:, :width], pool.counts.clamp(max=width))
    values = head.evaluate(step_of(session, candidates, candidates.ids >= 0))
    steered = head.shift(pool.scores, as_slots(candidates), values)
    slots = sample(warpers, session.input_ids, session.live(steered), session.faults, session.generator)
    return session.spread(session.live(pool.ids).gather(1, slots[:, None])[:, 0])
