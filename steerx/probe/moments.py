"""Running statistics of two classes of states, in memory that depends on the width alone."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Moments:
    """Each class's mean and the pooled scatter about those means, in float64. Class 0 is the positive one."""

    texts: list[int]  # [2]
    states: list[int]  # [2]
    means: Tensor  # [2, H]
    scatter: Tensor  # [H, H]

    @classmethod
    def empty(cls, width: int, device: torch.device) -> Moments:
        means = torch.zeros(2, width, dtype=torch.float64, device=device)
        return cls([0, 0], [0, 0], means, means.new_zeros(width, width))

    @property
    def gap(self) -> Tensor:
        return self.means[0] - self.means[1]

    @property
    def midpoint(self) -> Tensor:
        return self.means.mean(dim=0)

    @property
    def degrees_of_freedom(self) -> int:
        return max(sum(self.states) - 2, 1)

    def cpu(self) -> Moments:
        return Moments(self.texts, self.states, self.means.cpu(), self.scatter.cpu())

    def add(self, label: int, texts: int, states: Tensor) -> None:
        """Take in the states ``[N, H]`` of so many texts of one class."""
        states = states.to(self.means.device).double()
        mean = states.mean(dim=0)
        centred = states - mean
        self.scatter.addmm_(centred.T, centred)
        self._join(label, texts, len(states), mean)

    def __add__(self, other: Moments) -> Moments:
        total = Moments([*self.texts], [*self.states], self.means.clone(), self.scatter + other.scatter)
        for label in range(2):
            if other.states[label]:
                total._join(label, other.texts[label], other.states[label], other.means[label])
        return total

    def along(self, weight: Tensor, bias: float) -> Moments:
        """The moments of the margins ``weight . h + bias``, as states of width one."""
        means = self.means @ weight + bias
        scatter = weight @ self.scatter @ weight
        return Moments([*self.texts], [*self.states], means.view(2, 1), scatter.view(1, 1))

    def _join(self, label: int, texts: int, states: int, mean: Tensor) -> None:
        """Chan's update, for a group whose own scatter is already counted. Raw squares would cancel."""
        share = states / (self.states[label] + states)
        step = mean - self.means[label]
        self.scatter.addr_(step, step, alpha=self.states[label] * share)
        self.means[label] += share * step
        self.states[label] += states
        self.texts[label] += texts
