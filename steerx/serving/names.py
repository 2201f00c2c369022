"""Model names that choose steering: ``french``, ``french:0.5``, ``french+happy:-1``."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

from steerx.serving.errors import RequestError, quoted
from steerx.serving.limits import Limits

_NAME = re.compile(r"\w[\w.-]*")
_NUMBER = re.compile(r"-?([0-9]{1,20}(\.[0-9]{0,20})?|\.[0-9]{1,20})")


class Choice(NamedTuple):
    name: str
    factor: float  # of the control's saved strength


def check_name(name: str) -> None:
    """Raise unless a request could name a control so."""
    if not _NAME.fullmatch(name):
        raise ValueError(f"a control's name can hold letters, digits, '_', '.' and '-', got {quoted(name)}")


def parse_model(model: str, base: str, names: Collection[str], limits: Limits) -> tuple[Choice, ...]:
    """The controls that ``model`` names, in the order in which they act. Those at 0 are left out."""
    if model == base:
        return ()
    parts = model.split("+", limits.stack)
    if len(parts) > limits.stack:
        raise RequestError(f"a request can stack at most {limits.stack} controls", "model")
    factors: dict[str, float] = {}
    for part in parts:
        name, colon, factor = part.partition(":")
        if name not in names:
            known = ", ".join([base, *names])
            message = f"there is no model or control {quoted(name)}; choose from {known}"
            raise RequestError(message, "model", 404, "model_not_found")
        if name in factors:  # which would also get round the limit on strength
            raise RequestError(f"{name} is named twice; give it one strength, as in {name}:2", "model")
        if colon and not (_NUMBER.fullmatch(factor) and abs(float(factor)) <= limits.strength):
            raise RequestError(
                f"the strength of {name} must be a decimal number from -{limits.strength:g} to "
                f"{limits.strength:g}, got {quoted(factor)}",
                "model",
            )
        factors[name] = float(factor) if colon else 1.0
    return tuple(Choice(name, factor) for name, factor in factors.items() if factor)
