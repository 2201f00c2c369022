"""Steering only the prompts that a probe accepts, as in CAST (Lee et al., arXiv 2409.05907)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from steerx._support.arguments import checked_number
from steerx.controls import Call, Control, State, Target
from steerx.controls.wrapping import Wrapper
from steerx.hf.identity import identify
from steerx.hooks.edits import unedited
from steerx.probe import Probe, files
from steerx.text.turns import user_turn


@dataclass(frozen=True, eq=False, repr=False)
class Gate(Wrapper):
    """What `Control.when` returns."""

    kind = "gate"

    probe: Probe
    threshold: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.probe, Probe):
            raise TypeError(f"probe must be a steerx.Probe, got {type(self.probe).__name__}")
        self.probe.log_odds(self.probe.weight[:0])  # refuses a probe that gives no probabilities
        vars(self)["threshold"] = checked_number("threshold", self.threshold)
        if not 0 <= self.threshold <= 1:
            raise ValueError(f"threshold is a probability, from 0 to 1; got {self.threshold}")

    def attach(self, call: Call, strength: Tensor) -> None:
        probe, ids, mask = self.probe, call.input_ids, call.attention_mask
        if ids is None:
            raise ValueError("a gate reads the prompts, so it needs input_ids")
        call.check(probe.identity, "gate", len(probe.weight), [probe.site])
        if strength.numel() not in (1, len(ids)):
            raise ValueError(f"the strength has {strength.numel()} entries, for {len(ids)} prompts")
        strength = strength.expand(len(ids)).clone()
        asked = strength.nonzero()[:, 0]
        with unedited():  # the probe was fitted on the plain model
            scores = probe.score_ids(call.model, ids[asked], None if mask is None else mask[asked])
        strength[asked[scores < self.threshold]] = 0
        if strength.any():
            self.control.attach(call, strength[0] if torch.all(strength == strength[0]) else strength)

    def own_state(self) -> State:
        settings = {"threshold": self.threshold, "probe": files.settings_of(self.probe)}
        return State({"weight": self.probe.weight}, settings)

    @classmethod
    def around(cls, control: Control, own: State, target: Target) -> Gate:
        probe = Probe(**files.fields_of(own.tensors, own.settings["probe"]))
        probe = suited(probe, target.model, target.tokenizer, target.allow_transfer)
        return cls(control, probe, own.settings["threshold"])

    @classmethod
    def own_summary(cls, own: State) -> dict[str, Any]:
        return {"threshold": own.settings["threshold"], "site": own.settings["probe"]["site"]}

    def __repr__(self) -> str:
        return f"{self.control!r}.when(probe at {self.probe.site}, threshold={self.threshold:g})"


def suited(probe: Probe, model: Any, tokenizer: Any, allow_transfer: bool) -> Probe:
    """A saved probe, ready to read this model's prompts. ``tokenizer`` may be None."""
    probe.check_model(model, allow_transfer)
    if allow_transfer:
        probe = replace(probe, identity=identify(model))
    if tokenizer is not None and probe.prompt_format == "raw":  # the template may be another one
        probe = replace(probe, user_turn=user_turn(tokenizer))
    return probe
