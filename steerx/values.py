"""What a value function is given, and SASA's value: a probe's margin."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from steerx.hf.routes import trial
from steerx.hf.session import Session
from steerx.hf.structure import text_stack
from steerx.ops import candidate_margins
from steerx.probe import Probe


class Step:
    """One decoding step of B rows with K candidates each.

    Attributes:
        input_ids: ``[B, T]``, the prompt and the tokens generated so far.
        attention_mask: ``[B, T]``, 0 where ``input_ids`` is padding.
        candidate_ids: ``[B, K]``, best first. Every slot holds a valid token id.
        active: ``[B, K]``, False where the value will not be read, and so need not be computed.
        prompt_length: how many columns of ``input_ids`` are the prompt.
    """

    def __init__(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        candidate_ids: Tensor,
        active: Tensor | None = None,
        session: Session | None = None,
    ) -> None:
        if session is None:
            session = Session(input_ids.shape[1])
            session.begin_step(input_ids, attention_mask)
        self.input_ids = input_ids
        self.attention_mask = attention_mask
        self.candidate_ids = candidate_ids
        self.active = torch.ones_like(candidate_ids, dtype=torch.bool) if active is None else active
        self.prompt_length = session.prompt_length
        self.session = session


Value = Callable[[Step], Tensor]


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


def checked_chunk_size(chunk_size: int | None) -> int | None:
    if chunk_size is not None and (type(chunk_size) is not int or chunk_size < 1):
        raise ValueError(f"chunk_size must be a positive int or None, got {chunk_size!r}")
    return chunk_size
