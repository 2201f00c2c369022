"""A kind of control as another package would define it, from public names alone."""

from dataclasses import dataclass

import torch

import steerx
from steerx.controls import State, for_rows


@dataclass(frozen=True, eq=False)
class Favour(steerx.Control):
    """Adds its strength to the scores of some tokens."""

    kind = "tests.favour"

    tokens: torch.Tensor
    strength: float = 1.0

    def attach(self, call, strength):
        def favour(input_ids, scores):
            shifted = scores.clone()
            shifted[:, self.tokens] += for_rows(strength, scores)[:, None]
            return shifted

        call.process(favour)

    def state(self, folder):
        return State({"tokens": self.tokens}, {"strength": self.strength})

    @classmethod
    def restore(cls, state, target):
        return cls(state.tensors["tokens"], state.settings["strength"])
