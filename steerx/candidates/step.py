"""What a value function is given."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from steerx.candidates.session import Session


class Step:
    """One decoding step of B rows with K candidates each.

    K may differ from step to step.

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

    @cached_property
    def on_cpu(self) -> Step:
        """The same step with its tensors on the CPU, brought by one transfer."""
        tensors = (self.input_ids, self.attention_mask, self.candidate_ids, self.active)
        input_ids, mask, candidate_ids, active = self.session.faults.fetch(*tensors)
        return Step(input_ids, mask, candidate_ids, active, self.session)


Value = Callable[[Step], Tensor]


def checked_chunk_size(chunk_size: int | None) -> int | None:
    if chunk_size is not None and (type(chunk_size) is not int or chunk_size < 1):
        raise ValueError(f"chunk_size must be a positive int or None, got {chunk_size!r}")
    return chunk_size
