"""Many controls' edits as tables, from which each row of a batch gathers its own."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from steerx.hooks.steering import Edit

NONE = -1  # the choice of a row that is to be left alone


@dataclass(frozen=True, eq=False)
class _Group:
    """Edits of one block that one call of ``change`` can make."""

    change: Callable[..., Tensor]
    tensors: tuple[Tensor, ...]  # if stacked, [members, 1, ...] each
    stacked: bool
    member: Tensor  # [entries + 1]: each entry's place in the tensors, or -1. The last is for NONE


@dataclass(frozen=True, eq=False)
class Gathered:
    """One call that edits some of N rows, each with its own tensors and strength."""

    change: Callable[..., Tensor]
    tensors: tuple[Tensor, ...]
    strength: Tensor  # [N, 1, 1]
    acts: Tensor | None  # [N, 1, 1]. None is for a caller who knows that every row is edited

    def __call__(self, states: Tensor) -> Tensor:
        """``states`` hold the N rows in order, each with as many positions: ``[N, T, H]``, or ``[N, H]``."""
        shape, device, count = states.shape, states.device, self.strength.shape[0]
        # This runs for every block and token, where even an operation that does nothing shows.
        if len(shape) != 3 or shape[0] != count:
            return self(states.reshape(count, -1, shape[-1])).reshape(shape)
        arguments: tuple[Tensor, ...] = self.strength, *self.tensors
        if device != self.strength.device:
            arguments = tuple(tensor.to(device) for tensor in arguments)
        changed = self.change(states, *arguments)
        changed = changed if changed.dtype == states.dtype else changed.to(states.dtype)
        # Chosen, not multiplied by zero, so that another row's infinite tensor cannot reach this one.
        return changed if self.acts is None else changed.where(self.acts.to(device), states)


class EditTable:
    """``entries`` are lists of edits, one for each steering that rows can choose.

    Stackable edits of one block and one mode become one tensor. So the number of operations depends on how
    many blocks and modes there are, and not on how many entries. Any other edit gets a call of its own.
    """

    def __init__(self, entries: Sequence[Sequence[Edit]], device: torch.device) -> None:
        alike: dict[tuple[int, int, Hashable], dict[int, Edit]] = defaultdict(dict)
        for index, edits in enumerate(entries):
            turns: Counter[int] = Counter()  # an entry's edits of one block keep their order
            for edit in edits:
                alike[edit.block, turns[edit.block], _kind(edit)][index] = edit
                turns[edit.block] += 1
        self._groups: dict[int, list[_Group]] = defaultdict(list)
        for key in sorted(alike, key=lambda key: key[:2]):
            self._groups[key[0]].append(_group(alike[key], len(entries), device))

    @property
    def blocks(self) -> list[int]:
        return list(self._groups)

    def gather(self, block: int, choice: Tensor, strength: Tensor) -> list[Gathered]:
        """What to do to a block's output, in order, for rows that chose entries ``choice [N]``.

        A row whose ``strength [N]`` is 0, or whose choice is `NONE`, is left bit for bit as it is. To stack
        controls, gather once for each place in the stack. No shape depends on the data, and the host does
        not wait for the device, so a CUDA graph can hold this.
        """
        found = []
        for group in self._groups.get(block, ()):
            member = group.member[choice]
            own = strength.where(member >= 0, 0.0)[:, None, None]
            tensors = tuple(tensor[member] for tensor in group.tensors) if group.stacked else group.tensors
            found.append(Gathered(group.change, tensors, own, own != 0))
        return found


def _kind(edit: Edit) -> Hashable:
    """Equal for edits that one call can make."""
    if edit.stackable:
        return edit.change, *((tensor.shape, tensor.dtype) for tensor in edit.tensors)
    return edit.change, *map(id, edit.tensors)


def _group(edits: dict[int, Edit], entries: int, device: torch.device) -> _Group:
    first = next(iter(edits.values()))
    places = {entry: place for place, entry in enumerate(edits)}
    member = torch.tensor([places.get(entry, -1) for entry in range(entries + 1)], device=device)
    tensors = first.tensors
    if first.stackable:
        columns = zip(*(edit.tensors for edit in edits.values()), strict=True)
        tensors = tuple(torch.stack([each.to(device) for each in column])[:, None] for column in columns)
    return _Group(first.change, tuple(tensor.to(device) for tensor in tensors), first.stackable, member)
