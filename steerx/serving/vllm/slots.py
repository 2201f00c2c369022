"""What the requests in a worker's slots have chosen, as arrays from which a step's rows are taken at once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from steerx.hooks.steering import Steering
from steerx.serving.edit_table import NONE


class Slots:
    """For each slot, and each place in a request's stack: the index of a control, and its strength."""

    def __init__(self, slots: int, places: int) -> None:
        self.choices = np.full((slots, places), NONE, np.int64)
        self.strengths = np.zeros((slots, places), np.float32)

    def set(self, slot: int, chosen: Sequence[tuple[int, float]]) -> None:
        """Nothing stays of the slot's last request."""
        self.choices[slot], self.strengths[slot] = NONE, 0
        for place, (choice, strength) in enumerate(chosen):
            self.choices[slot, place], self.strengths[slot, place] = choice, strength


class TokenSlots:
    """`Slots` for vectors, whose position rules make a strength 0 at some tokens."""

    def __init__(self, slots: int, places: int, steerings: Sequence[Steering]) -> None:
        self._steerings = steerings
        # A rule treats all tokens past some position alike. So only those before it are listed one by one.
        self._late = Slots(slots, places)
        self._early = [np.zeros((0, places), np.float32)] * slots
        self._early_tokens = np.zeros(slots, np.int64)

    def set(self, slot: int, chosen: Sequence[tuple[int, float]], prompt_length: int, most: int) -> None:
        """``most`` is the length that no text exceeds."""
        self._late.set(slot, chosen)
        steerings = [self._steerings[choice] for choice, _ in chosen]
        early = min(most, max((_varies_before(each, prompt_length) for each in steerings), default=0))
        strengths = np.tile(self._late.strengths[slot], (early + 1, 1))
        for place, steering in enumerate(steerings):
            acts = torch.as_tensor(steering.among(early + 1, prompt_length), device="cpu")
            strengths[:, place] *= acts.reshape(-1).numpy()
        self._early[slot], self._early_tokens[slot] = strengths[:early], early
        self._late.strengths[slot] = strengths[early]

    def tokens(self, slots: np.ndarray, starts: np.ndarray, bounds: np.ndarray, padded: int) -> Slots:
        """A row for each token of a step, and rows that choose nothing up to ``padded``.

        Request ``i`` has rows ``bounds[i]`` to ``bounds[i + 1]``, from position ``starts[i]`` of its text.
        """
        rows, owners = Slots(padded, self._late.choices.shape[1]), np.repeat(slots, np.diff(bounds))
        rows.choices[: len(owners)] = self._late.choices[owners]
        rows.strengths[: len(owners)] = self._late.strengths[owners]
        for at in np.flatnonzero(starts < self._early_tokens[slots]):
            early = self._early[slots[at]][starts[at] :][: bounds[at + 1] - bounds[at]]
            rows.strengths[bounds[at] : bounds[at] + len(early)] = early
        return rows


def _varies_before(steering: Steering, prompt_length: int) -> int:
    if isinstance(steering.positions, str):
        return 0 if steering.positions == "all" else prompt_length
    return max(prompt_length, max(steering.positions) + 1)
