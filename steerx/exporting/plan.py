"""What each format is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from steerx.exporting.writers import Writer, find_writers
from steerx.hf.structure import TextStack
from steerx.vectors import SteeringVector


class Unfit(Exception):
    """A format cannot hold this vector for this model. The message says why."""


@dataclass(frozen=True, eq=False)
class Job:
    stack: TextStack
    tokenizer: Any
    vector: SteeringVector
    ids: Tensor  # [1, T]: the text on which the model is tried

    @cached_property
    def writers(self) -> dict[int, list[Writer]]:
        """Those of each of the vector's blocks. At least one of each is last."""
        found = find_writers(self.stack, self.ids[:, :8], self.vector.directions)
        for block, writers in found.items():
            if not any(writer.is_last for writer in writers):
                raise Unfit(f"block {block} does not end in one layer that every token passes")
        return found

    def biases(self, holds: Callable[[str], bool], lack: str) -> dict[str, Tensor]:
        """What to add to which layers' outputs, to add the vector. ``holds(path)`` says which can take it."""
        found = {}
        for block, direction in self.vector.directions.items():
            last = [writer for writer in self.writers[block] if writer.is_last]
            writer = next((writer for writer in last if holds(writer.path)), None)
            if writer is None:
                raise Unfit(f"block {block} ends in {last[0].path}, {lack}")
            found[writer.path] = self.vector.strength * direction / writer.gain
        return found


@dataclass(frozen=True, eq=False)
class Plan:
    write: Callable[[Path], None]
    logits: Callable[[Path], Tensor]  # for the job's ids, from what was written alone
    # Only for an approximation: how it departs from the vector, and a block in which the model does the same.
    departure: str | None = None
    imitation: Callable[[], AbstractContextManager[Any]] | None = None
    doubt: str = "this architecture does not suit it"  # the likely cause, should the logits differ
