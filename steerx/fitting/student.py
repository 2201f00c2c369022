"""Training one vector a block, with the model frozen, to give a teacher's distributions."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from steerx.fitting.answers import answer_logits
from steerx.fitting.quantised import differentiable_layers
from steerx.fitting.teacher import Lesson
from steerx.hf.intercept import Handler
from steerx.hf.states import read_sites
from steerx.hf.structure import Site, TextStack, evaluating, text_stack
from steerx.vectors import Edit, apply_edits

LESSONS_A_STEP = 6
_TOKENS_A_FORWARD = 1024  # bounds the memory of a backward pass, unless one prompt is longer
_RATE = 2e-3  # in units of a block's RMS state. At 5e-3 more facts are lost
_BETAS = 0.7, 0.95


def train(
    model: Any,
    lessons: Sequence[Lesson],
    steps: int,
    seed: int,
    on_step: Callable[[], object],
    start: Mapping[int, Tensor] | None = None,
) -> dict[int, Tensor]:
    """The direction for each block. Only they get gradients: the model is not touched."""
    stack = text_stack(model)
    units = _state_sizes(stack, lessons[0])
    shifts = [torch.zeros(stack.width, dtype=torch.float32, device="cpu", requires_grad=True) for _ in units]
    for block, direction in (start or {}).items():
        shifts[block].detach().copy_(direction / units[block])
    optimizer = torch.optim.Adam(shifts, _RATE, _BETAS)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, 2 * (1 - step / steps)))
    vocabulary = torch.cat([t.flatten() for each in lessons for t in (each.tokens, each.rivals)]).unique()
    student = Student(stack, vocabulary)
    with evaluating(model), torch.enable_grad(), stack.running(differentiable_layers(model)):
        for batch in islice(_batches(lessons, seed), steps):
            optimizer.zero_grad()
            for part in _parts(batch):
                edits = [Edit(b, _add, (unit * shifts[b],)) for b, unit in enumerate(units)]
                with apply_edits(model, edits, this_thread=True):
                    loss = student.loss(part)
                loss.backward(inputs=shifts)
            nn.utils.clip_grad_norm_(shifts, 1.0, error_if_nonfinite=True)
            optimizer.step()
            schedule.step()
            on_step()
    return {block: unit * shifts[block].detach() for block, unit in enumerate(units)}


class Student:
    """The model without the instruction, choosing among the tokens that the lessons name.

    Those hold nearly all of either model's probability, and are a small share of a real vocabulary.
    """

    def __init__(self, stack: TextStack, vocabulary: Tensor) -> None:
        self._stack, self._vocabulary = stack, vocabulary  # sorted ids
        head: Any = stack.head
        self._rows: list[Tensor] | None = None  # of the head's weight and bias
        # A quantised, adapted or offloaded head has to compute every logit.
        if type(head) is nn.Linear and "forward" not in vars(head) and type(head.weight.data) is Tensor:
            self._rows = [weight.detach()[vocabulary.to(weight.device)] for weight in head.parameters()]

    def loss(self, lessons: Sequence[Lesson]) -> Tensor:
        """The weighted sum over the answers' tokens of the cross-entropy to their targets."""
        logits = self._logits(lessons).float().log_softmax(dim=-1)
        places = torch.searchsorted(self._vocabulary, torch.cat([each.tokens for each in lessons]))
        wanted = [each.wanted * each.weights[:, None] for each in lessons]
        return -(logits.gather(1, places.to(logits.device)) * torch.cat(wanted).to(logits.device)).sum()

    def _logits(self, lessons: Sequence[Lesson]) -> Tensor:
        """``[tokens of all answers, vocabulary]``"""

        def project(head: Handler, states: Tensor) -> Tensor:
            if self._rows is None:
                return head(states)[..., self._vocabulary]
            return nn.functional.linear(states, *self._rows)

        prompts, answers = [each.prompt for each in lessons], [each.answer for each in lessons]
        return answer_logits(self._stack, prompts, answers, project)[0]


def _add(states: Tensor, strength: Tensor, direction: Tensor) -> Tensor:
    return states + direction


def _state_sizes(stack: TextStack, lesson: Lesson) -> list[float]:
    """Each block's RMS output. The median passes over the few tokens whose states are far larger."""
    ids = torch.tensor([(*lesson.prompt, *lesson.answer)[-256:]], device=stack.device)
    sites = [Site("block_output", block) for block in range(len(stack.blocks))]
    states = read_sites(stack.model, ids, torch.ones_like(ids), sites)[:, 0].float()
    return states.square().mean(dim=-1).sqrt().median(dim=-1).values.tolist()


def _length(lesson: Lesson) -> int:
    return len(lesson.prompt) + len(lesson.answer)


def _batches(lessons: Sequence[Lesson], seed: int) -> Iterator[list[Lesson]]:
    """Endless. Lessons of like length go together, so that little is padding."""
    chance = random.Random(seed)
    count = -(-len(lessons) // LESSONS_A_STEP)
    while True:
        order = sorted(lessons, key=lambda lesson: _length(lesson) + chance.uniform(0, 8))
        for at in chance.sample(range(count), count):
            yield order[at * len(order) // count : (at + 1) * len(order) // count]


def _parts(batch: list[Lesson]) -> list[list[Lesson]]:
    size = max(1, _TOKENS_A_FORWARD // max(map(_length, batch)))
    return [batch[at : at + size] for at in range(0, len(batch), size)]
