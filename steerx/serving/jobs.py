"""What the embedded engine is asked to write, and how it reports."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from steerx.serving.sampling import Sampling

if TYPE_CHECKING:
    from steerx.controls import Control

Finish = Literal["stop", "length"]


@dataclass(frozen=True)
class Update:
    """What a job has written since its last update. One with ``finish`` or ``error`` is its last."""

    text: str = ""
    reasoning: str = ""
    tokens: int = 0  # so far, with the one that ended the text
    finish: Finish | None = None
    error: Exception | None = None

    @property
    def is_last(self) -> bool:
        return self.finish is not None or self.error is not None


Deliver = Callable[[Update], object]  # called in the engine's thread, so it must not block


@dataclass(frozen=True, eq=False)
class Job:
    """One text to write."""

    prompt: Sequence[int]
    max_tokens: int
    deliver: Deliver
    controls: Sequence[Control] = ()
    sampling: Sampling = field(default_factory=Sampling)
    stop: Sequence[str] = ()
    chat: bool = False  # whether reasoning is told apart from the answer
