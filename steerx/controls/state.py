"""A control as its file holds it, and what it is loaded for."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor


@dataclass(frozen=True, eq=False)
class State:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # values that JSON can hold


@dataclass(frozen=True, eq=False)
class Target:
    """The arguments of `steerx.load`, and the folder that the control's file is in."""

    model: Any
    tokenizer: Any
    folder: Path
    scorer: Any = None
    value: Any = None
    allow_transfer: bool = False

    def check_extras(self, scorer: bool = False, value: bool = False) -> None:
        """Raise unless ``scorer=`` and ``value=`` suit a control that has, or has not, such parts."""
        if self.scorer is not None and not scorer:
            raise ValueError("it has no scorer, so leave scorer= out")
        if self.value is None and value:
            raise ValueError(
                "its value is a Python function, which a file cannot hold; pass it to steerx.load as value="
            )
        if self.value is not None and not value:
            raise ValueError("its value is not a function of your own, so leave value= out")
