"""Applying edits of blocks' outputs: the options that all edits share, and a vector's two edits."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from steerx._support.arguments import check_choice, check_count, checked_number
from steerx.hf.structure import text_stack
from steerx.hooks.edits import Edit, Positions, Steering, editing
from steerx.ops import checks

Strength = float | Sequence[float] | Tensor
PromptLength = int | Sequence[int] | Tensor | None


def apply_edits(
    model: Any,
    edits: Iterable[Edit],
    strength: Strength = 1.0,
    *,
    positions: Positions = "all",
    prompt_length: PromptLength = None,
    this_thread: bool = False,
) -> AbstractContextManager[None]:
    """A block in which ``edits`` act on the model, with the options of `SteeringVector.apply`."""
    check_choice("positions", positions, Positions)
    checks.flag("this_thread", this_thread)
    lengths = [] if prompt_length is None else _for_each_prompt("prompt_length", prompt_length)
    for length in lengths:
        check_count("prompt_length", length, 1)
    if lengths and positions == "all":
        raise ValueError("prompt_length has no effect on positions 'all'; choose 'prompt' or 'response'")
    steering = Steering(tuple(edits), checked_strength(strength), positions, tuple(map(int, lengths)))
    return _Block(partial(editing, text_stack(model), steering, this_thread))


class _Block(AbstractContextManager[None]):
    """A context that warns if it is never entered: then nothing was steered."""

    def __init__(self, make: Callable[[], AbstractContextManager[None]]) -> None:
        self._make, self._used = make, False
        self._open: list[AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        self._used, context = True, self._make()
        context.__enter__()
        self._open.append(context)

    def __exit__(self, *error: Any) -> None:
        self._open.pop().__exit__(*error)

    def __del__(self) -> None:
        if not self._used:
            warnings.warn(
                "apply() steers only inside a with block: `with vector.apply(model):`", stacklevel=2
            )


def checked_strength(strength: Strength) -> Tensor:
    """float32: a scalar, or one for each of several prompts."""
    values = [checked_number("strength", value) for value in _for_each_prompt("strength", strength)]
    return torch.tensor(values, dtype=torch.float32, device="cpu").squeeze(0)


def _for_each_prompt(name: str, value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    values = list(value) if isinstance(value, list | tuple | range) else [value]
    if not values:
        raise ValueError(f"{name} must be a number, or one for each prompt, but is empty")
    return values


def add(states: Tensor, strength: Tensor, direction: Tensor) -> Tensor:
    """``h + strength * direction``, summed in float32 and so rounded once."""
    return torch.addcmul(states, strength, direction)


def project_out(states: Tensor, strength: Tensor, unit: Tensor) -> Tensor:
    """``h - strength * (h . unit) * unit``"""
    along = (states * unit).sum(dim=-1, keepdim=True)  # not a matrix product, which autocast would round
    return torch.addcmul(states, strength * along, unit, value=-1)
