"""A control that acts on a reply's reasoning alone, or on its answer alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from steerx._support.arguments import check_choice
from steerx.controls.call import Call, Processor
from steerx.controls.control import Control
from steerx.controls.state import State, Target
from steerx.controls.wrapping import Wrapper
from steerx.hooks.steering import Steering
from steerx.text import Part, tokens_of
from steerx.text.following import Follower

Where = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False, repr=False)
class Only(Wrapper):
    """What `Control.only` gives."""

    kind = "only"

    part: Part
    tokenizer: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("part", self.part, Part)
        if tokens_of(self.tokenizer).markers is None and self.part == "reasoning":
            raise ValueError("this tokenizer marks no reasoning, so a control on that alone would never act")

    def attach(self, call: Call, strength: Tensor) -> None:
        if call.input_ids is None:
            raise ValueError(f"a control on the {self.part} alone needs the prompts as input_ids")
        steerings, processors = len(call.steerings), len(call.processors)
        self.control.attach(call, strength)
        # An encoder-decoder's processors are shown one start token in place of the prompt.
        length = 1 if call.model.config.is_encoder_decoder else call.input_ids.shape[1]
        where = self._where(length)
        call.steerings[steerings:] = [_steering_at(each, where) for each in call.steerings[steerings:]]
        call.processors[processors:] = [_processor_at(each, where) for each in call.processors[processors:]]

    def _where(self, prompt_length: int) -> Where:
        follower = Follower(self.tokenizer)

        def where(ids: Tensor) -> Tensor:
            """``[B, T]``: whether the token that each position chooses is in the part."""
            chosen = torch.zeros(ids.shape, dtype=torch.bool, device="cpu")
            if ids.shape[1] >= prompt_length:
                rows = follower.follow(ids[:, :prompt_length].tolist(), ids[:, prompt_length:].tolist())
                inside = [[part == self.part for part in row.parts] for row in rows]
                chosen[:, prompt_length - 1 :] = torch.tensor(inside, device="cpu")
            return chosen.to(ids.device)

        return where

    def own_state(self) -> State:
        return State(settings={"part": self.part})

    @classmethod
    def around(cls, control: Control, own: State, target: Target) -> Control:
        if target.tokenizer is None:
            raise ValueError("it acts on a part of the reply, so pass the model's tokenizer to steerx.load")
        return cls(control, own.settings["part"], target.tokenizer)

    def __repr__(self) -> str:
        return f"{self.control!r}.only({self.part!r})"


def _steering_at(steering: Steering, where: Where) -> Steering:
    own = steering.where
    return replace(steering, where=where if own is None else lambda ids: where(ids) & own(ids))


def _processor_at(processor: Processor, where: Where) -> Processor:
    def process(input_ids: Tensor, scores: Tensor) -> Tensor:
        # Called at every step, since a processor may count them.
        return processor(input_ids, scores.clone()).where(where(input_ids)[:, -1:].to(scores.device), scores)

    return process
