"""A value head on a transformers model."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steerx._support.arguments import checked_number
from steerx.candidates.current import current_states
from steerx.candidates.session import Session
from steerx.candidates.step import Step
from steerx.controls import State, Target
from steerx.heads.bank import HeadBank
from steerx.heads.head import Head
from steerx.heads.report import Report
from steerx.hf import last_states
from steerx.hf.identity import ModelIdentity, check_model, identify, summary_of
from steerx.hf.structure import text_stack
from steerx.lens.unembedding import unembedding_matrix
from steerx.processors.guidance import TraceStep, ValueGuidance

_banks: weakref.WeakKeyDictionary[Any, tuple[torch.device, HeadBank]] = weakref.WeakKeyDictionary()


class HeadValue:
    """A head's values, read from the state that gave the step's scores."""

    def __init__(self, model: Any, head: Head) -> None:
        self.stack, self.head = text_stack(model), head
        self.unembedding = unembedding_matrix(self.stack)
        found, needed = list(self.unembedding().shape), [len(head.table), len(head.weight)]
        if found != needed:
            raise ValueError(f"this head needs an unembedding of shape {needed}, but the model's is {found}")
        self._watch = last_states.watch(self.stack.decoder)
        self._heads: dict[torch.device, Head] = {}

    def __call__(self, step: Step) -> Tensor:
        unembedding = self.unembedding()
        device, states = unembedding.device, current_states(step.session, self.stack)
        return self.head_on(device).values(states.to(device), unembedding, step.candidate_ids.to(device))

    def head_on(self, device: torch.device) -> Head:
        if device not in self._heads:
            self._heads[device] = self.head.to(device)
        return self._heads[device]


class ValueHead(ValueGuidance):
    """Guidance at the price of plain generation. `steerx.distill` makes one, and `steerx.load` reads one.

    It reads the state that the model has computed anyway. To get that inside ``model.generate``, it keeps
    one forward hook on the model while it lives; the hook changes no result. A few callers cannot give it
    the state, and then it reads the text on a cache of its own: calls by hand, assisted decoding, a static
    cache or none, and ``model.generate`` on a compiled model.

    Args:
        beta, trace: see `ValueGuidance`. A prompt whose beta is 0 is left as it is.
        report: how well the head imitated its teacher.
    """

    kind = "head"
    format_version = 1
    spares_zeros = True
    value: HeadValue

    def __init__(
        self,
        model: Any,
        head: Head,
        beta: float | Tensor = 1.0,
        *,
        report: Report | None = None,
        trace: list[TraceStep] | None = None,
    ) -> None:
        if not isinstance(head, Head):
            raise TypeError(f"head must be a Head, got {type(head).__name__}; steerx.distill makes one")
        super().__init__(HeadValue(model, head), beta, normalize="center", trace=trace, **asdict(head.rule))
        self.head, self.report, self.identity = head, report, identify(model)

    @torch.no_grad()
    def _steer(self, session: Session, scores: Tensor) -> Tensor:
        if self.trace is not None:
            return super()._steer(session, scores)
        self.check_betas(session)
        unembedding, betas = self.value.unembedding(), self.betas(scores)
        device, states = unembedding.device, current_states(session, self.value.stack)
        betas = betas.to(device) if isinstance(betas, Tensor) else betas
        head = self.value.head_on(device)
        return head.shift(scores.to(device), states.to(device), unembedding, betas).to(scores.device)

    @property
    def join_key(self) -> Hashable | None:
        """Equal for heads that `join` can run as one."""
        return (ValueHead, id(self.value.stack.model)) if self.trace is None else None

    @staticmethod
    def join(rows: Sequence[ValueHead | None]) -> Callable[[Tensor, Tensor], Tensor]:
        """A function from ``scores [B, V]`` and final ``states [B, H]`` to scores, with a head for each row.

        A row whose head is None is unchanged. The heads' tensors are copied only when a new head appears.
        """
        present = [row for row in rows if row is not None]
        if not present:
            return lambda scores, states: scores
        model, unembedding = present[0].value.stack.model, present[0].value.unembedding()
        device, heads = unembedding.device, dict.fromkeys(row.head for row in present)
        known = _banks.get(model)
        if known is None or known[0] != device or not heads.keys() <= {*known[1].heads}:
            known = _banks[model] = device, HeadBank(list(heads), device)
        bank = known[1]
        choices = torch.tensor([bank.heads.index(row.head) if row else -1 for row in rows], device=device)
        strengths = torch.tensor([float(row.beta) if row else 0.0 for row in rows], device=device)

        def shift(scores: Tensor, states: Tensor) -> Tensor:
            shifted = bank.shift(scores.to(device), states.to(device), unembedding, choices, strengths)
            return shifted.to(scores.device)

        return shift

    def state(self, folder: Path) -> State:
        if type(self) is not ValueHead:
            raise TypeError(f"{type(self).__name__} is a subclass, whose code a file cannot hold")
        if isinstance(self.beta, Tensor) and self.beta.numel() > 1:
            raise ValueError("a head is saved with one beta; give it one with head.with_strength(beta)")
        settings = {
            **self.head.settings(),
            "strength": float(self.beta),
            "identity": self.identity and asdict(self.identity),
            "report": self.report and asdict(self.report),
        }
        return State(self.head.tensors(), settings)

    @classmethod
    def restore(cls, state: State, target: Target) -> ValueHead:
        head, strength, identity, report = _parts(state)
        target.check_extras()
        width, transfer = text_stack(target.model).width, target.allow_transfer
        check_model(target.model, identity, what="head", width=width, sites=(), allow_transfer=transfer)
        return cls(target.model, head, strength, report=report)

    @classmethod
    def summary(cls, state: State) -> dict[str, Any]:
        head, strength, identity, report = _parts(state)
        settings = {"beta": strength, **asdict(head.rule), "rank": len(head.offset)}
        if report:
            settings["report"] = asdict(report)
        return {"settings": settings, "model": summary_of(identity)}


def _parts(state: State) -> tuple[Head, float, ModelIdentity, Report | None]:
    settings, report = state.settings, state.settings["report"]
    return (
        Head.from_file(state.tensors, settings),
        checked_number("strength", settings["strength"]),
        ModelIdentity(**settings["identity"]),
        None if report is None else Report(**report),
    )
