"""Many rows' controls as a few operations on the whole batch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from steerx.hf.intercept import Handler
from steerx.hf.states import hidden
from steerx.hf.structure import TextStack
from steerx.hooks.steering import Steering
from steerx.serving.edit_table import NONE, EditTable, Gathered
from steerx.serving.row import Row


class MixedEdits:
    """The rows' edits, for forwards that hold the last token of each, or its candidates.

    It takes over the tables of an ``earlier`` batch where they have every edit that is needed.
    """

    def __init__(self, stack: TextStack, rows: Sequence[Row], earlier: MixedEdits | None = None) -> None:
        self._stack, self._rows = stack, rows
        # One for each place in a stack of controls: each row's steering at that place, or None.
        self._places = list(zip_longest(*(row.call.steerings for row in rows)))
        self._tables: list[_Table] = []
        self._choices: list[Tensor] = []
        for at, place in enumerate(self._places):
            keys = [each and _key(each) for each in place]
            needed = {key: each for key, each in zip(keys, place, strict=True) if each}
            known = (each for each in (earlier._tables[at:] if earlier else ()) if each.has(needed))
            table = next(known, None) or _Table(needed, stack.device)
            self._tables.append(table)
            self._choices.append(
                torch.tensor([table.index.get(key, NONE) for key in keys], device=stack.device)
            )
        self._handlers: list[tuple[nn.Module, Handler]] = []
        self._strengths: list[list[float]] = []

    def editing(self) -> AbstractContextManager[None]:
        strengths = [[*map(_strength, place, self._rows)] for place in self._places]
        if strengths != self._strengths:
            self._handlers, self._strengths = self._gathered(strengths), strengths
        return self._stack.running(self._handlers)

    def _gathered(self, strengths: list[list[float]]) -> list[tuple[nn.Module, Handler]]:
        stack, changes = self._stack, defaultdict(list)
        rows = torch.tensor(strengths, device=stack.device)
        for table, choice, strength in zip(self._tables, self._choices, rows, strict=True):
            for block in table.blocks:
                for gathered in table.gather(block, choice, strength):
                    if count := int(gathered.strength.count_nonzero()):
                        changes[block].append(
                            replace(gathered, acts=None) if count == len(choice) else gathered
                        )
        return [(stack.blocks[block], partial(_edit, stack, each)) for block, each in changes.items()]


class _Table(EditTable):
    def __init__(self, steerings: dict[Hashable, Steering], device: torch.device) -> None:
        super().__init__([steering.edits for steering in steerings.values()], device)
        self.index = {key: at for at, key in enumerate(steerings)}
        self._steerings = steerings  # keeps the tensors alive whose ids are in the keys

    def has(self, steerings: dict[Hashable, Steering]) -> bool:
        return steerings.keys() <= self.index.keys()


def _key(steering: Steering) -> Hashable:
    """Equal for two attachments of one control, whatever their strengths."""
    return tuple([(edit.block, id(edit.change), *map(id, edit.tensors)) for edit in steering.edits])


def _strength(steering: Steering | None, row: Row) -> float:
    if steering is None or not steering.acts_at(row.ids[0], len(row.job.prompt)):
        return 0.0
    return float(steering.strength)


def _edit(stack: TextStack, changes: list[Gathered], proceed: Handler, /, *args: Any, **kwargs: Any) -> Any:
    output = proceed(*args, **kwargs)
    states = hidden(output)
    has_streams = states.ndim == 4
    states = states.movedim(stack.stream_axis, 1) if has_streams else states  # so that rows come first
    for change in changes:
        states = change(states)
    states = states.movedim(1, stack.stream_axis) if has_streams else states
    return states if isinstance(output, Tensor) else type(output)([states, *output[1:]])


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
