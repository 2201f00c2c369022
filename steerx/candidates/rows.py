"""Finding which earlier row each row continues, after a loop has reordered, repeated or dropped some."""

from __future__ import annotations

import torch
from torch import Tensor


def find_rows(rows: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each of ``rows [n, T]`` is one of ``known [m, T]``, and which.

    By sorting: comparing all pairs would take n * m * T bytes.
    """
    known, device = known.to(rows), rows.device
    if torch.equal(rows, known):
        return torch.ones(len(rows), dtype=torch.bool, device=device), torch.arange(len(rows), device=device)
    both = torch.nn.functional.pad(torch.cat([known, rows]), (0, 1))  # unique needs a column
    theirs, ours = both.unique(dim=0, return_inverse=True)[1].split([len(known), len(rows)])
    first = ours.new_full((len(both),), len(known))
    first.scatter_reduce_(0, theirs, torch.arange(len(known), device=device), "amin")
    found = first[ours] < len(known)
    return found, first[ours].where(found, 0)
