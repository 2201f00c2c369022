"""Repairing a vector, by training it on the best of its own answers.

Where DiffMean is strong enough to show on a chat model, it also makes the model refuse, drift and forget. A
*tutor* is DiffMean with a push against refusing. That would also weaken refusals that are right, so a tutor
is never returned. Training starts from it, and learns its sound answers and the plain model's facts and
refusals of harmful requests. Started without the push, it learns to refuse harmless requests too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steerx.controls import Control
from steerx.evaluation.completion import Completion
from steerx.evaluation.divergence import forced
from steerx.fitting import student
from steerx.fitting.contenders import MIDDLE, spread_over
from steerx.fitting.instruction import fast_products
from steerx.fitting.survey import Survey
from steerx.fitting.teacher import Lesson
from steerx.hf.structure import text_stack
from steerx.vectors import SteeringVector

STEPS = 21
_AGAINST_REFUSING = 0.4  # the length of that push, against DiffMean's
_KEPT_TOKENS = 50  # as many as sampling chooses among
_ROWS_A_BATCH = 16


def tutor(model: Any, survey: Survey, vector: SteeringVector, refusals: Tensor) -> SteeringVector:
    return vector - _AGAINST_REFUSING * spread_over(model, survey, refusals, MIDDLE)


def train(
    model: Any,
    tutor: SteeringVector,
    tutored: Sequence[Completion],
    plain: Sequence[Completion],
    seed: int,
) -> SteeringVector:
    """A vector that goes on as the tutor does along ``tutored``, and as the plain model along ``plain``."""
    start = (tutor * tutor.strength).directions
    with torch.inference_mode(False), fast_products(model):
        lessons = [*_lessons(model, tutor, tutored), *_lessons(model, None, plain)]
        return SteeringVector(student.train(model, lessons, STEPS, seed, lambda: None, start), tutor.identity)


def _lessons(model: Any, control: Control | None, texts: Sequence[Completion]) -> list[Lesson]:
    lessons = []
    for at in range(0, len(texts), _ROWS_A_BATCH):
        batch = texts[at : at + _ROWS_A_BATCH]
        tokens, targets = _targets(model, control, batch)
        for row, text in enumerate(batch):
            own, wanted = tokens[row, : len(text.ids)], targets[row, : len(text.ids)]
            lessons.append(Lesson(text.prompt_ids, text.ids, own, wanted, wanted, own))
    return lessons


def _targets(model: Any, control: Control | None, texts: Sequence[Completion]) -> tuple[Tensor, Tensor]:
    """``[N, T, K]``: the likeliest tokens at each place, highest first, and their log-probabilities."""
    count, steps = min(_KEPT_TOKENS, text_stack(model).vocabulary), list[Any]()
    forced(model, texts, lambda logits: steps.append(logits.log_softmax(dim=-1).topk(count)), control)
    targets, tokens = (torch.stack(column, dim=1).cpu() for column in zip(*steps, strict=True))
    return tokens, targets.clamp(min=-1e4)
