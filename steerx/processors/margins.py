"""SASA's value: a probe's margin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steerx.candidates.routes import trial
from steerx.candidates.step import Step, checked_chunk_size
from steerx.hf.structure import text_stack
from steerx.ops import candidate_margins
from steerx.probe import Probe


class MarginValue:
    """``probe.weight . h + probe.bias``, where h is ``model``'s state after reading text + candidate.

    Args:
        chunk_size: the most candidates a row in one forward. By default, as many as a memory bound allows.
        allow_transfer: accept a probe that was made for another model of the same shape.
    """

    def __init__(
        self, model: Any, probe: Probe, *, chunk_size: int | None = None, allow_transfer: bool = False
    ) -> None:
        if not isinstance(probe, Probe):
            raise TypeError(f"probe must be a steerx.Probe, got {type(probe).__name__}")
        self.stack = text_stack(model)
        probe.check_model(model, allow_transfer=allow_transfer)
        self.probe = probe
        self.chunk_size = checked_chunk_size(chunk_size)
        self._weights: dict[torch.device, Tensor] = {}
        trial(self.stack)  # now, so that the first token does not wait for it

    def __call__(self, step: Step) -> Tensor:
        return step.session.score(
            self.stack, step.candidate_ids, self.probe.site, self.margins, self.chunk_size
        )

    def weight_on(self, device: torch.device) -> Tensor:
        if device not in self._weights:
            self._weights[device] = self.probe.weight.to(device)
        return self._weights[device]

    def margins(self, states: Tensor) -> Tensor:
        weight = self.weight_on(states.device)
        return candidate_margins(
            states.float() if states.dtype == torch.float64 else states, weight, self.probe.bias
        )


class RowMargins:
    """A `MarginValue` for each row. They are of one model and one site, so one forward serves them all."""

    def __init__(self, values: Sequence[MarginValue]) -> None:
        self._values = values

    def __call__(self, step: Step) -> Tensor:
        first = self._values[0]
        return step.session.score(
            first.stack, step.candidate_ids, first.probe.site, self._read, first.chunk_size
        )

    def _read(self, states: Tensor) -> Tensor:
        return torch.cat(
            [value.margins(row) for value, row in zip(self._values, states.split(1), strict=True)]
        )
