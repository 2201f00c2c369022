"""Editing the outputs of a model's blocks with forward hooks, at chosen positions and row by row."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from steerx._support.cleanup import setting
from steerx.hf.intercept import Handler, Interception, compiled_parts
from steerx.hf.structure import Site, TextStack, text_stack
from steerx.hooks.overflow import Overflow, can_be_stopped, check_logits
from steerx.hooks.placement import ForwardReader, Placement, Run, named_inputs, placed, placing, row_prompts
from steerx.hooks.reach import Reach
from steerx.hooks.steering import Edit, Steering

# While this is set, the steerings that it names act through their stand-ins, and no others act.
_stand_ins: ContextVar[Mapping[Steering, Steering] | None] = ContextVar("steerx_stand_ins", default=None)


def standing_in(stand_ins: Mapping[Steering, Steering]) -> AbstractContextManager[None]:
    return setting(_stand_ins, stand_ins)


def unedited() -> AbstractContextManager[None]:
    """A block in which no edit acts on this caller's forwards."""
    return standing_in({})


class _UnderWay(threading.local):
    """What a thread is doing with the model."""

    run: Run | None = None
    inputs: Mapping[str, Any] = {}  # of the whole model's forward
    plan: tuple[Tensor, bool | Tensor] | None = None  # the strength and positions of the decoder's
    backward = -1  # the backward pass that the plan was made in


class Application:
    """A steering on a model. It stands in for the model's public methods, to be handed their arguments."""

    def __init__(self, stack: TextStack, steering: Steering, this_thread: bool | None) -> None:
        self.stack, self.steering = stack, steering
        self.reach = Reach(this_thread, self._remove)
        self.started = self.finished = False  # whether a forward of one of its callers has
        self.unreached = set(range(len(steering.edits)))  # the edits whose block has not run
        self._recorded = False  # whether autograd has recorded a steered forward
        self._removed = False
        self._reader, self._now = ForwardReader(), _UnderWay()
        self._interception = Interception(shared=True)
        self._hooks: list[Any] = []

    def install(self, model: nn.Module) -> None:
        """``model`` is the stack's, inside any wrappers."""
        stack, add = self.stack, self._interception.add
        self._interception.uncompile(compiled_parts(model))  # compiled code does not notice a new hook
        add([(stack.decoder, self._decoder_forward), (stack.model, self._model_forward)], "forward")
        if stack.model.can_generate():
            add([(stack.model, self._generate)], "generate")
            if not self.steering.is_uniform:
                add([(stack.model, self._prepare)], "prepare_inputs_for_generation")
        for index, edit in enumerate(self.steering.edits):
            self._hooks.append(_register(stack.blocks[edit.block], EditHook(self, index)))

    def _remove(self) -> None:
        self._removed = True
        for hook in self._hooks:
            hook.remove()
        self._interception.remove()

    def acting(self) -> Steering | None:
        if not self.reach.has_caller() and not (self._recorded and _is_autograd_thread()):
            return None
        self.started, stand_ins = True, _stand_ins.get()
        return self.steering if stand_ins is None else stand_ins.get(self.steering)

    def _generate(self, proceed: Handler, /, *args: Any, **kwargs: Any) -> Any:
        if self.acting() is None:
            return proceed(*args, **kwargs)
        run = Run(named_inputs(args, kwargs, "inputs"))
        outer, self._now.run = self._now.run, run
        if self.stack.device.type != "cpu" and can_be_stopped(self.stack.model, args, kwargs):
            run.overflow = Overflow(self.stack.device)
            kwargs["stopping_criteria"] = [*(kwargs.get("stopping_criteria") or ()), run.overflow]
        try:
            with placing(None):
                output = self.reach.run(partial(proceed, *args, **kwargs))
        finally:
            self._now.run = outer
        if run.overflow is not None:
            run.overflow.check()
        return output

    def _prepare(self, proceed: Handler, /, *args: Any, **kwargs: Any) -> Any:
        prepared, texts, now = proceed(*args, **kwargs), placed(self.stack.model), self._now
        if self.acting() is not None and (texts is None or texts.ids is None):
            inputs = named_inputs(args, kwargs)
            known = now.run is not None and (now.run.seen_whole or now.run.continues(inputs))
            if inputs.get("is_first_iteration") and not known:
                now.run = Run(None)
            if now.run is not None:
                now.run.step(inputs, prepared)
        return prepared

    def _model_forward(self, proceed: Handler, /, *args: Any, **kwargs: Any) -> Any:
        if self.acting() is None:
            return proceed(*args, **kwargs)
        now = self._now
        outer, now.inputs = now.inputs, named_inputs(args, kwargs)
        try:
            output = proceed(*args, **kwargs)
        finally:
            now.inputs = outer
        if now.run is not None:
            now.run.due = None
            logits = None if now.run.own_loop else getattr(output, "logits", None)
            # transformers' greedy loop would take token 0, again and again. Ours checks for itself.
            if logits is not None:
                (now.run.overflow.note if now.run.overflow else check_logits)(logits)
        return output

    def _decoder_forward(self, proceed: Handler, /, *args: Any, **kwargs: Any) -> Any:
        steering, now = self.acting(), self._now
        if steering is None:
            return proceed(*args, **kwargs)
        self._recorded = self._recorded or torch.is_grad_enabled()
        if not steering.is_uniform:
            forward = self._reader.read(named_inputs(args, kwargs), now.inputs)
            placement, strength = Placement(self.stack.model, now.run, forward), steering.strength
            if strength.ndim:
                strength = placement.for_rows("strength", strength)[:, None, None]
            now.plan, now.backward = (strength, placement.chosen(steering)), _backward_pass()
        output = proceed(*args, **kwargs)
        self.finished = True
        if torch.is_grad_enabled() and self._needs_hooks_in_backward() and output[0].requires_grad:
            output[0].register_hook(self._check_open)
        return output

    def _needs_hooks_in_backward(self) -> bool:
        """Whether a block will be recomputed whose edit changes gradients, or has some of its own."""
        learns = any(tensor.requires_grad for tensor in self.steering.tensors)
        blocks = (self.stack.blocks[e.block] for e in self.steering.edits if learns or not e.additive)
        return any(block.training and getattr(block, "gradient_checkpointing", False) for block in blocks)

    def _check_open(self, gradient: Tensor) -> None:
        if self._removed:
            raise ValueError(
                "gradient checkpointing runs the steered blocks again, so call backward inside the with block"
            )

    def edited(self, steering: Steering, index: int, states: Tensor) -> Tensor:
        self.unreached.discard(index)
        if states.ndim == 4:
            axis = self.stack.stream_axis
            return torch.stack([self.edited(steering, index, part) for part in states.unbind(axis)], axis)
        strength = steering.strength
        chosen: bool | Tensor = True
        if not steering.is_uniform:
            if states.ndim != 3:
                raise ValueError(f"model: a block gave states of shape {list(states.shape)}, not [B, T, H]")
            # A block that a backward pass recomputes would get the plan of whichever forward came last.
            if _backward_pass() not in (-1, self._now.backward):
                raise ValueError(
                    "gradient checkpointing takes only positions='all' and one strength; turn it off"
                )
            # No plan: another thread's forward was under way when the hooks arrived.
            strength, chosen = self._now.plan or (strength, False)
        if chosen is False:
            return states
        edit, device = steering.edits[index], states.device
        changed = edit.change(states, strength.to(device), *(tensor.to(device) for tensor in edit.tensors))
        changed = changed.to(states.dtype)
        return changed.where(chosen.to(device), states) if isinstance(chosen, Tensor) else changed


def _backward_pass() -> int:
    """The id of the one that this thread is working for, or -1."""
    return torch._C._current_graph_task_id()


def _is_autograd_thread() -> bool:
    """On an accelerator, checkpointed blocks are recomputed in torch's threads, for whoever called."""
    return _backward_pass() != -1 and isinstance(threading.current_thread(), threading._DummyThread)


class EditHook:
    """The hook of edit ``index``. In a copy of the model it is idle."""

    is_edit = True  # `applied` accounts for it, so the model's stamp does not

    def __init__(self, application: Application | None = None, index: int = 0) -> None:
        self.application, self._index = application, index

    def __reduce__(self) -> tuple[Any, ...]:
        return EditHook, ()

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        steering = None if self.application is None else self.application.acting()
        if self.application is None or steering is None:
            return None
        if isinstance(output, Tensor):
            return self.application.edited(steering, self._index, output)
        return type(output)([self.application.edited(steering, self._index, output[0]), *output[1:]])


@contextmanager
def editing(model: Any, steering: Steering, this_thread: bool | None) -> Iterator[Application]:
    """Hook ``steering`` into the model for the callers that ``this_thread`` chooses; see `Reach`."""
    stack = text_stack(model)
    edits = tuple(_beside(edit, stack.module_at(Site("block_output", edit.block))) for edit in steering.edits)
    steering = replace(steering, edits=edits, strength=steering.strength.to(stack.device))
    application = Application(stack, steering, this_thread)
    with application.reach.opened():
        application.install(model)
        yield application
    if application.finished and (blocks := sorted({edits[index].block for index in application.unreached})):
        raise ValueError(
            f"the edits at blocks {blocks} did nothing: {type(stack.model).__name__} ran without calling "
            "those blocks. Steer blocks that it uses for this input"
        )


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
    """What acts on this caller's forwards of the model, oldest first."""
    hooks = sorted(item for block in stack.blocks for item in list(block._forward_hooks.items()))
    applications = (hook.application for _, hook in hooks if isinstance(hook, EditHook) and hook.application)
    return [each.steering for each in dict.fromkeys(applications) if each.acting() is not None]


def row_groups(stack: TextStack, rows: int) -> Tensor:
    """``[rows]``, equal for rows that are steered alike. Only those can take over each other's cache."""
    prompts = math.lcm(*(steering.prompts for steering in applied(stack)))
    return torch.zeros(rows, dtype=torch.long) if prompts == 1 else row_prompts(stack.model, prompts, rows)
