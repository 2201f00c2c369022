"""Applying edits of blocks' outputs in a ``with`` block, with the options that all edits share."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from steerx._support.arguments import check_count, checked_number
from steerx.hf.parallel import sample_in_step
from steerx.hf.structure import text_stack
from steerx.hooks.edits import Application, editing
from steerx.hooks.steering import Edit, Positions, Steering, checked_positions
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
    this_thread: bool | None = None,
) -> AbstractContextManager[None]:
    """A block in which ``edits`` act on the model, with the options of `SteeringVector.apply`."""
    text_stack(model)  # refuses now what is no decoder-only model
    positions = checked_positions(positions)
    if this_thread is not None:
        checks.flag("this_thread", this_thread)
    lengths = [] if prompt_length is None else _for_each_prompt("prompt_length", prompt_length)
    for length in lengths:
        check_count("prompt_length", length, 1)
    if lengths and positions == "all":
        raise ValueError("prompt_length has no effect on positions 'all'; choose 'prompt' or 'response'")
    steering = Steering(tuple(edits), checked_strength(strength), positions, tuple(map(int, lengths)))
    return _Block(model, steering, this_thread)


class _Block(AbstractContextManager[None]):
    """A context that warns if it steers nothing: if it is never entered, or the model never runs in it."""

    def __init__(self, model: Any, steering: Steering, this_thread: bool | None) -> None:
        self._arguments, self._used = (model, steering, this_thread), False
        self._open: list[tuple[int, AbstractContextManager[Application], Application]] = []

    def __enter__(self) -> None:
        self._used, context = True, editing(*self._arguments)
        self._open.append((threading.get_ident(), context, context.__enter__()))
        sample_in_step(self._arguments[0])

    def __exit__(self, *error: Any) -> None:
        # Several threads may be inside one block, and a generator may leave it in another than it entered in.
        own = (entry for entry in self._open[::-1] if entry[0] == threading.get_ident())
        self._open.remove(entry := next(own, self._open[-1]))
        _, context, application = entry
        context.__exit__(*error)
        if error[0] is None and not (application.started or application.reach.handed_on):
            warnings.warn(
                "this with block steered nothing: neither its code nor a thread that it started ran the "
                "model. To steer a call elsewhere, use steerx.generate(model, ..., control=vector) there",
                stacklevel=2,
            )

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
