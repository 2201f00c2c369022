"""A control is a processor or a vector. These functions treat both alike."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from steerx.guidance import TraceStep, ValueGuidance
from steerx.probe import Probe
from steerx.vectors import SteeringVector

Control = ValueGuidance | SteeringVector
Controls = Control | Sequence[Control] | None

_TRANSFER = "Use steerx.load(path, model, allow_transfer=True), or SteeringVector(vector.directions),"


def check_control(control: object) -> None:
    if not isinstance(control, Control):
        advice = "; make one with steerx.SASA(model, probe)" if isinstance(control, Probe) else ""
        raise TypeError(
            f"control must be a steerx processor or a SteeringVector, got {type(control).__name__}{advice}"
        )


def listed(controls: Controls) -> list[Control]:
    found: list[Any] = (
        [] if controls is None else [*controls] if isinstance(controls, Sequence) else [controls]
    )
    for control in found:
        check_control(control)
    return found


def strength_of(control: Control) -> float:
    """A vector's strength or a processor's beta."""
    check_control(control)
    strength = control.strength if isinstance(control, SteeringVector) else control.beta
    if isinstance(strength, Tensor) and strength.numel() > 1:
        raise ValueError("control has a beta for each prompt; give it one with control.with_strength(beta)")
    return float(strength)


@contextmanager
def steering(model: Any, controls: Controls) -> Iterator[list[ValueGuidance]]:
    """Apply the vectors among ``controls`` inside the block, and give the processors."""
    found = listed(controls)
    with ExitStack() as stack:
        for control in found:
            if isinstance(control, SteeringVector):
                try:
                    stack.enter_context(control.apply(model, this_thread=True))
                except ValueError as error:  # the callers have no allow_transfer of their own
                    raise ValueError(str(error).replace("Pass allow_transfer=True", _TRANSFER)) from None
        yield [control for control in found if isinstance(control, ValueGuidance)]


def with_trace(processor: ValueGuidance, trace: list[TraceStep] | None) -> ValueGuidance:
    """A copy that records in ``trace``, and leaves the processor's own list as it is."""
    other = copy.copy(processor)
    other.trace = trace
    return other
