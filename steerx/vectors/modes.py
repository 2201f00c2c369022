"""The ways in which a vector can act on a state, and the edits that they make."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Literal

from torch import Tensor

from steerx._support.arguments import check_choice, checked_number
from steerx.hooks.steering import Edit
from steerx.vectors import formulas

Mode = Literal["add", "project_out", "cap"]
Threshold = float | Mapping[int, float] | None  # one for all blocks, or one for each


def checked_threshold(mode: Mode, threshold: Threshold, blocks: Collection[int]) -> dict[int, float] | None:
    check_choice("mode", mode, Mode)
    if mode != "cap":
        if threshold is not None:
            raise ValueError(f"threshold has no effect in mode {mode!r}; choose mode 'cap'")
        return None
    if threshold is None:
        raise ValueError("mode 'cap' needs a threshold; vector.capped(model, tokenizer, texts) measures one")
    if not isinstance(threshold, Mapping):
        threshold = dict.fromkeys(blocks, threshold)
    if set(threshold) != set(blocks):
        raise ValueError(f"threshold must have the vector's blocks, {[*blocks]}, got {[*threshold]}")
    return {block: checked_number("threshold", threshold[block]) for block in blocks}


def check_strength(mode: Mode, strength: Tensor) -> None:
    if mode != "add" and (strength.min() < 0 or strength.max() > 1):
        raise ValueError(
            f"with mode {mode!r}, strength is the share that is removed, from 0 to 1; got {strength.tolist()}"
        )


def edits_of(directions: Mapping[int, Tensor], mode: Mode, threshold: Threshold) -> list[Edit]:
    limits, edits = checked_threshold(mode, threshold, directions), []
    for block, direction in directions.items():
        tensors = [direction if mode == "add" else formulas.unit_of(direction)]
        tensors += [direction.new_tensor([limits[block]])] if limits else []
        edits.append(
            Edit(block, getattr(formulas, mode), tuple(tensors), stackable=True, additive=mode == "add")
        )
    return edits
