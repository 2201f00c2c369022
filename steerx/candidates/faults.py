"""Checks of tensors' contents that do not make the host wait for an accelerator."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

Message = str | Callable[[], str]


class Faults:
    """One step's checks. On the CPU each raises at once; elsewhere it is read with the next transfer.

    So the code between a check and that transfer must bear the bad values without indexing out of range.
    """

    def __init__(self) -> None:
        self.awaited = False  # whether the loop will `fetch` before this step's token is used
        self._pending: list[tuple[Tensor, Message]] = []

    def refuse(self, wrong: Tensor, message: Message) -> None:
        """A ValueError if any of ``wrong`` is True."""
        if wrong.is_cpu:
            _raise_if(wrong.any(), message)
        else:
            self._pending.append((wrong.any(), message))

    def settle(self) -> None:
        """Raise now for what is pending, unless the loop will."""
        if not self.awaited:
            self.fetch()

    def fetch(self, *tensors: Tensor) -> list[Tensor]:
        """Integer or boolean ``tensors`` on the CPU. One transfer brings them and the pending checks."""
        pending, self._pending = self._pending, []
        parts = [*tensors, *(flag for flag, _ in pending)]
        if all(part.is_cpu for part in parts):
            return parts
        flat = torch.cat([part.flatten().to(parts[0].device, torch.long) for part in parts]).cpu()
        pieces = flat.split([part.numel() for part in parts])
        for flag, (_, message) in zip(pieces[len(tensors) :], pending, strict=True):
            _raise_if(flag, message)
        return [piece.view(each.shape).to(each.dtype) for piece, each in zip(pieces, tensors, strict=False)]


def _raise_if(flag: Tensor, message: Message) -> None:
    if flag:
        raise ValueError(message if isinstance(message, str) else message())
