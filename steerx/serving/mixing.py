"""Many rows' controls as a few operations on the whole batch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor

from steerx.controls import Call
from steerx.hf.structure import TextStack
from steerx.hooks.steering import Edit, Steering
from steerx.serving.edit_table import EditTable, Gathered
from steerx.serving.row import Row


class MixedEdits:
    """The rows' edits, for forwards that hold the last token of each."""

    def __init__(self, stack: TextStack, rows: Sequence[Row]) -> None:
        self._stack, self._rows = stack, rows
        # One for each place in a stack of controls: each row's steering at that place, or None.
        self._places = list(zip_longest(*(row.call.steerings for row in rows)))
        self._tables = [
            EditTable([steering.edits if steering else () for steering in place], stack.device)
            for place in self._places
        ]
        self._call = Call(stack.model)
        self._strengths: list[list[float]] = []

    def editing(self) -> AbstractContextManager[None]:
        strengths = [[*map(_strength, place, self._rows)] for place in self._places]
        if strengths != self._strengths:
            self._call, self._strengths = self._gathered(strengths), strengths
        return self._call.editing()

    def _gathered(self, strengths: list[list[float]]) -> Call:
        device, changes = self._stack.device, defaultdict(list)
        choice = torch.arange(len(self._rows), device=device)
        for table, strength in zip(self._tables, torch.tensor(strengths, device=device), strict=True):
            for block in table.blocks:
                changes[block] += table.gather(block, choice, strength)
        call = Call(self._stack.model)
        call.edit([Edit(block, partial(_in_turn, each)) for block, each in changes.items()], torch.ones(()))
        return call


def _strength(steering: Steering | None, row: Row) -> float:
    if steering is None or not steering.acts_at(row.ids[0], len(row.job.prompt)):
        return 0.0
    return float(steering.strength)


def _in_turn(changes: Sequence[Gathered], states: Tensor, strength: Tensor) -> Tensor:
    for change in changes:
        states = change(states)
    return states


def mixed_processors(rows: Sequence[Row]) -> list[Callable[[Tensor, Tensor], Tensor]]:
    """Functions from the batch's scores and final states to its scores.

    A processor takes part by having a ``join_key``. Its ``join`` is then given each row's processor with that
    key, or None, and returns such a function. `ValueHead` and `SASA` do this.
    """
    found = []
    for place in zip_longest(*(row.joinable for row in rows)):
        for key, example in {each.join_key: each for each in place if each is not None}.items():
            found.append(example.join([each if each and each.join_key == key else None for each in place]))
    return found
