"""Letting the teacher write, and noting the model's states and the teacher's shifts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from steerx import ops
from steerx.candidates.current import current_states
from steerx.candidates.dropin import session_for
from steerx.controls import Call, Control
from steerx.decoding.sampling import apply
from steerx.distilling.teacher import Teacher
from steerx.hf.structure import text_stack
from steerx.processors.gumbel import gumbel_like, thinned

# The strengths at which the texts are written, as multiples of the teacher's. A head is used at any.
_WEAKEST, _STRONGEST = -0.5, 1.5
_BAN = -10.0  # stands for a shift of -inf


@dataclass(frozen=True, eq=False)
class Lessons:
    """N steps of the teacher's texts, with m candidates each, on the CPU."""

    states: Tensor  # [N, H], after the final norm
    ids: Tensor  # [N, m]
    priors: Tensor  # [N, m]: the log of the plain probability that each stands for; -inf in an unused slot
    shifts: Tensor  # [N, m]: log p(teacher) - log p(plain)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Any) -> Lessons:
        return Lessons(*(getattr(self, each.name)[rows] for each in fields(self)))

    @staticmethod
    def joined(parts: Sequence[Lessons]) -> Lessons:
        return Lessons(*(torch.cat([getattr(part, each.name) for part in parts]) for each in fields(Lessons)))


@dataclass(eq=False)
class Recorder(Control):
    """Steers as the teacher does, and keeps a lesson for each token of each text.

    With ``draws``, the teacher sees only that many of a step's candidates, since more states teach more than
    more candidates do. Without, it sees the real scores and writes at its own strength.
    """

    teacher: Teacher
    draws: int | None
    generator: torch.Generator
    lessons: list[Lessons] = field(default_factory=list)
    strength: float = 1.0

    def attach(self, call: Call, strength: Tensor) -> None:
        assert call.input_ids is not None
        stack, strengths = text_stack(call.model), torch.ones_like(call.input_ids[:, :1], dtype=torch.float32)
        if self.draws is not None:
            strengths.uniform_(_WEAKEST, _STRONGEST, generator=self.generator)

        def process(input_ids: Tensor, scores: Tensor) -> Tensor:
            session = session_for(self, input_ids)
            states = current_states(session, stack)
            ids, priors, shifts = self._ask(input_ids, scores)
            lesson = Lessons(
                *(session.live(each.to(ids.device)).cpu() for each in (states, ids, priors, shifts))
            )
            self.lessons.append(lesson[lesson.priors[:, 0].isfinite()])
            # A token that the teacher has tried needs no forward of its own.
            chances = priors + strengths * shifts + gumbel_like(priors, self.generator)
            tokens = ids.gather(1, chances.argmax(dim=1, keepdim=True))
            return torch.full_like(scores, -math.inf).scatter_(1, tokens, 0.0)

        call.process(process)

    def _ask(self, input_ids: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The ids, priors and shifts of this step's lessons."""
        rule = self.teacher.rule
        candidates = ops.select_candidates(scores, rule.top_k, rule.top_p, rule.max_candidates)
        if self.draws is not None:
            scores = thinned(scores, candidates, self.draws, self.generator)
            candidates = ops.select_candidates(scores, self.draws)
        ids, priors = candidates.ids.clamp(min=0), candidates.scores
        steered = apply(self.teacher.parts, input_ids, scores.clone())
        after = steered.gather(1, ids).where(priors > -math.inf, -math.inf)
        priors = priors - (priors if rule.mask_non_candidates else scores).logsumexp(dim=1, keepdim=True)
        after = after - (after if rule.mask_non_candidates else steered).logsumexp(dim=1, keepdim=True)
        return ids, priors, (after - priors).nan_to_num(0.0).clamp(min=_BAN)
