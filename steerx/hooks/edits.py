"""Editing the outputs of a model's blocks with forward hooks, at chosen positions and row by row."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from steerx.hf.intercept import uncompiled
from steerx.hf.parallel import sample_in_step
from steerx.hf.structure import Site, TextStack
from steerx.hooks.placement import Forward, ForwardReader, Placement

Positions = Literal["all", "prompt", "response"]


@dataclass(frozen=True, eq=False)
class Edit:
    """Replaces a block's output ``states [B, T, H]`` by ``change(states, strength, *tensors)``.

    ``strength`` is float32, a scalar or ``[B, 1, 1]``. It and ``tensors`` arrive on the states' device, and
    the result is cast to the states' dtype. ``change`` treats each position alone and modifies nothing.

    A CUDA graph holds ``change`` itself, and takes new ``tensors`` and strengths without a new capture. So
    pass the same function each time, with all that varies in ``tensors``. If it syncs with the host or reads
    state that can change, set ``replayable`` to False.

    Set ``stackable`` if ``change`` also takes each of its tensors with one for each row, as
    ``[B, 1, *shape]``. A server then makes all of its requests' edits with that function in one call.
    """

    block: int
    change: Callable[..., Tensor]
    tensors: tuple[Tensor, ...] = ()
    replayable: bool = True
    stackable: bool = False


@dataclass(frozen=True, eq=False)
class Steering:
    """Edits with their checked options. It holds no reference to a model."""

    edits: tuple[Edit, ...]
    strength: Tensor  # float32, a scalar or one for each prompt
    positions: Positions = "all"
    prompt_lengths: tuple[int, ...] = ()  # none, one for all prompts, or one for each

    @property
    def tensors(self) -> list[Tensor]:
        return [self.strength, *(tensor for edit in self.edits for tensor in edit.tensors)]

    @property
    def is_uniform(self) -> bool:
        """Whether every row and position is treated alike."""
        return self.positions == "all" and self.strength.ndim == 0

    @property
    def prompts(self) -> int:
        """How many prompts it tells apart."""
        return max(self.strength.numel(), len(self.prompt_lengths))

    def chosen(self, placement: Placement, forward: Forward) -> bool | Tensor:
        """Whether the forward's positions are edited: all, none, or each of ``[B or 1, T, 1]``."""
        if self.positions == "all":
            return True
        end = placement.prompt_end(forward, self.prompt_lengths)
        response = self.positions == "response"
        # The prompt's last position belongs to both: its state chooses the response's first token.
        edge = end - 1 if response else end
        if isinstance(edge, int):
            if not 0 < edge < forward.tokens:
                return response == (edge <= 0)
            edge = torch.tensor([edge])
        columns = torch.arange(forward.tokens, device=edge.device)
        return ((columns >= edge[:, None]) == response)[:, :, None]


# While this is set, the steerings that it names act through their stand-ins, and no others act.
_stand_ins: ContextVar[Mapping[Steering, Steering] | None] = ContextVar("steerx_stand_ins", default=None)


@contextmanager
def standing_in(stand_ins: Mapping[Steering, Steering]) -> Iterator[None]:
    token = _stand_ins.set(stand_ins)
    try:
        yield
    finally:
        _stand_ins.reset(token)


def unedited() -> AbstractContextManager[None]:
    """A block in which no edit acts on this thread's forwards."""
    return standing_in({})


class _Application:
    """A steering on a model."""

    def __init__(self, model: Any, steering: Steering, thread: int | None) -> None:
        self.model, self.steering, self._thread = model, steering, thread
        self._reader = ForwardReader()
        self._current = threading.local()  # .plan: the strength and positions of the forward under way

    def acting(self) -> Steering | None:
        if self._thread is not None and self._thread != threading.get_ident():
            return None
        stand_ins = _stand_ins.get()
        return self.steering if stand_ins is None else stand_ins.get(self.steering)

    def plan(self, steering: Steering, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        forward, placement = self._reader.read(args, kwargs), Placement(self.model)
        strength = steering.strength
        if strength.ndim:
            strength = placement.for_rows("strength", strength, forward.rows)[:, None, None]
        self._current.plan = strength, steering.chosen(placement, forward)
        self._current.backward = torch._C._current_graph_task_id()

    def edited(self, steering: Steering, index: int, states: Tensor) -> Tensor:
        strength, chosen = steering.strength, True
        if not steering.is_uniform:
            if states.ndim != 3:
                raise ValueError(f"model: a block gave states of shape {list(states.shape)}, not [B, T, H]")
            # A block that a backward pass recomputes would get the plan of whichever forward came last.
            if torch._C._current_graph_task_id() not in (-1, getattr(self._current, "backward", -1)):
                raise ValueError(
                    "gradient checkpointing takes only positions='all' and one strength; turn it off"
                )
            # No plan: another thread's forward was under way when the hooks arrived.
            strength, chosen = getattr(self._current, "plan", (strength, False))
        if chosen is False:
            return states
        edit, device = steering.edits[index], states.device
        changed = edit.change(states, strength.to(device), *(tensor.to(device) for tensor in edit.tensors))
        changed = changed.to(states.dtype)
        return changed.where(chosen.to(device), states) if isinstance(chosen, Tensor) else changed


class EditHook:
    """The hook of edit ``index``, or with None the decoder's hook. In a copy of the model it is idle."""

    def __init__(self, application: _Application | None = None, index: int | None = None) -> None:
        self.application, self._index = application, index

    def __reduce__(self) -> tuple[Any, ...]:
        return EditHook, ()

    # torch leaves out the keyword arguments when another thread is adding or removing the hook.
    def __call__(self, module: nn.Module, args: Any, value: Any = None) -> Any:
        steering = None if self.application is None else self.application.acting()
        if self.application is None or steering is None or value is None:
            return None
        if self._index is None:
            self.application.plan(steering, args, value)
            return None
        if isinstance(value, Tensor):
            return self.application.edited(steering, self._index, value)
        return type(value)([self.application.edited(steering, self._index, value[0]), *value[1:]])


@contextmanager
def editing(stack: TextStack, steering: Steering, this_thread: bool = False) -> Iterator[None]:
    """Hook ``steering`` into the model for the length of the block."""
    blocks = [stack.module_at(Site("block_output", edit.block)) for edit in steering.edits]
    edits = tuple(_beside(edit, block) for edit, block in zip(steering.edits, blocks, strict=True))
    steering = replace(steering, edits=edits, strength=steering.strength.to(stack.device))
    application = _Application(stack.model, steering, threading.get_ident() if this_thread else None)
    sample_in_step(stack.model)
    with ExitStack() as hooks:
        # Compiled code does not notice a new hook, and a function that calls the model cannot be found.
        hooks.enter_context(uncompiled())
        if not steering.is_uniform:
            hooks.enter_context(
                stack.decoder.register_forward_pre_hook(EditHook(application), with_kwargs=True)
            )
        for index, block in enumerate(blocks):
            hooks.enter_context(_register(block, EditHook(application, index)))
        yield


def _beside(edit: Edit, block: nn.Module) -> Edit:
    """``edit`` with its tensors on the block's device, unless the block is offloaded."""
    weight = next(block.parameters(), None)
    if weight is None or weight.is_meta:
        return edit
    return replace(edit, tensors=tuple(tensor.to(weight.device) for tensor in edit.tensors))


def _register(block: nn.Module, hook: EditHook) -> Any:
    """After earlier edits but before all other hooks, so that those which record states see the edit."""
    hooks: Any = block._forward_hooks
    earlier = [key for key, other in list(hooks.items()) if isinstance(other, EditHook)]
    handle = block.register_forward_hook(hook, prepend=True)
    for key in reversed(earlier):
        if key in hooks:
            hooks.move_to_end(key, last=False)
    return handle


def applied(stack: TextStack) -> list[Steering]:
    """What acts on this thread's forwards of the model, oldest first."""
    hooks = sorted(item for block in stack.blocks for item in list(block._forward_hooks.items()))
    applications = (hook.application for _, hook in hooks if isinstance(hook, EditHook) and hook.application)
    return [each.steering for each in dict.fromkeys(applications) if each.acting() is not None]


def row_groups(stack: TextStack, rows: int) -> Tensor:
    """``[rows]``, equal for rows that are steered alike. Only those can take over each other's cache."""
    prompts = math.lcm(*(steering.prompts for steering in applied(stack)))
    if prompts == 1:
        return torch.zeros(rows, dtype=torch.long)
    return Placement(stack.model).for_rows("strength", torch.arange(prompts), rows)
