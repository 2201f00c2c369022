"""Many value heads in one batch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from steerx.heads.head import Head, queries


class HeadBank:
    """Heads of one model, side by side on one device. Their ranks and rules may differ.

    A step takes two matrix products, and one fused op for each distinct `Rule`, however many heads there are.
    """

    def __init__(self, heads: Sequence[Head], device: torch.device | str = "cpu") -> None:
        if len({(len(head.table), len(head.weight)) for head in heads}) != 1:
            raise ValueError("heads must hold at least one head, and all must be made for the same model")
        self.heads = tuple(heads)
        self._tables, self._weights = (
            torch.stack([getattr(head, name).to(device) for head in heads]) for name in ("table", "weight")
        )
        self._factors = [
            torch.cat([getattr(head, name).to(device) for head in heads]) for name in ("down", "offset", "up")
        ]
        self._owners = torch.tensor([at for at, head in enumerate(heads) for _ in head.offset], device=device)
        # For each rule, a map from a row's choice to its table. The last entry serves the choice -1.
        self._rules = {
            rule: torch.tensor(
                [at if head.rule == rule else -1 for at, head in enumerate(heads)] + [-1], device=device
            )
            for rule in dict.fromkeys(head.rule for head in heads)
        }

    def shift(
        self, scores: Tensor, states: Tensor, unembedding: Tensor, choices: Tensor, strengths: Tensor
    ) -> Tensor:
        """A steered copy of ``scores [B, V]``, with no host sync. Call it again to stack a second head.

        Args:
            states: ``[B, H]``, after the final norm.
            unembedding: the model's ``[V, H]``, in any float dtype.
            choices: int64 ``[B]``, each row's index in ``heads``. A row at -1 is unchanged.
            strengths: float32 ``[B]``. A row at 0 is unchanged.
        """
        down, offset, up = self._factors
        found = queries(states, down, offset, up, self._weights[choices], self._owners == choices[:, None])
        for rule, tables in self._rules.items():
            scores = rule.shift(scores, found, unembedding, self._tables, tables[choices], strengths)
        return scores
