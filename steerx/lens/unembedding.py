"""What a model does to its last block's output to get logits: its final norm and its unembedding."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from steerx._support.cleanup import contained
from steerx.hf.intercept import Handler
from steerx.hf.linears import fast_linears
from steerx.hf.parallel import whole
from steerx.hf.staleness import stamp
from steerx.hf.states import FINAL_NORM, hidden, run_until
from steerx.hf.structure import Site, TextStack, preserving
from steerx.hf.weights import weights_of
from steerx.hooks.edits import unedited
from steerx.ops.checks import FLOAT_DTYPES

# For each model: what its final modules were found under, and those.
_found: weakref.WeakKeyDictionary[nn.Module, tuple[Any, list[nn.Module], Tensor]] = (
    weakref.WeakKeyDictionary()
)


def unembedding(stack: TextStack) -> Callable[[Tensor], Tensor]:
    """A function from directions ``[n, H]`` to logits ``[n, V]``, less what a zero direction gets.

    That leaves out the biases of the norm and of the unembedding. Use it under `evaluating`.
    """
    head = _head(stack)
    modules, example = _final_modules(stack)
    norm_bias = _through(modules, torch.zeros_like(example))
    unbiased = type(head) is nn.Linear and head.bias is None
    head_bias, linears = None if unbiased else head(torch.zeros_like(norm_bias)), fast_linears(head)

    @contained
    def unembed(rows: Tensor) -> Tensor:
        with stack.running(linears):
            logits: Tensor = head(_through(modules, rows.to(example)[None]) - norm_bias)
        return (logits if head_bias is None else logits - head_bias)[0]

    return unembed


def unembedding_matrix(stack: TextStack) -> Callable[[], Tensor]:
    """A function that gives the ``[V, H]`` weight: in place, or a copy if it is offloaded or sharded."""
    head = _head(stack)
    if type(head.weight) is nn.Parameter and head.weight.dtype in FLOAT_DTYPES and not head.weight.is_meta:
        return lambda: head.weight.detach()
    matrix = whole(next(weights_of(head))).detach()
    if not matrix.is_floating_point():
        raise ValueError(f"model: its unembedding is quantised to {matrix.dtype}; leave that layer in floats")
    copy = matrix if matrix.dtype in FLOAT_DTYPES else matrix.float()
    return lambda: copy


def _head(stack: TextStack) -> Any:
    if stack.head is None:
        raise ValueError(f"model must generate text, but {type(stack.model).__name__} has no unembedding")
    return stack.head


def _final_modules(stack: TextStack) -> tuple[list[nn.Module], Tensor]:
    """The modules that follow the last block, and an input ``[1, 1, H]``."""
    owner = next(module for module in stack.decoder.modules() if stack.blocks in module.children())
    setting = stamp(stack.model, "layout")
    if _found.get(stack.model, (None,))[0] != setting:
        _found[stack.model] = setting, *_watch_forward(stack, owner)
    return _found[stack.model][1:]


@contained
def _watch_forward(stack: TextStack, owner: nn.Module) -> tuple[list[nn.Module], Tensor]:
    last, called = Site("block_output", len(stack.blocks) - 1), []

    passed: dict[nn.Module, Any] = {}

    def watch(module: nn.Module, proceed: Handler, /, *args: Any, **kwargs: Any) -> Any:
        output = proceed(*args, **kwargs)
        called.append(module)
        passed[module] = args, output
        return output

    inputs = {"input_ids": torch.full((1, 1), stack.vocabulary // 2, device=stack.device), "use_cache": False}
    watched = [stack.blocks[-1], *owner.children()]
    handlers = [(module, partial(watch, module)) for module in watched]
    with unedited(), preserving(stack.model), stack.running(handlers):
        seen = run_until(stack, [last, FINAL_NORM], inputs)
    modules = called[called.index(stack.blocks[-1]) + 1 :]
    states, expected = hidden(seen[last]), hidden(seen[FINAL_NORM])
    if (
        modules and hidden(passed[stack.blocks[-1]][1]).ndim == 4
    ):  # the lens begins once the streams are merged
        modules, states = modules[-1:], passed[modules[-1]][0][0]
    found = _through(modules, states)
    if found.shape != expected.shape or not torch.allclose(found.to(expected), expected, 1e-2, 1e-4):
        raise ValueError(f"model: found no final norm that gives {type(stack.model).__name__}'s last states")
    return modules, states


def _through(modules: Sequence[nn.Module], states: Tensor) -> Tensor:
    for module in modules:
        states = module(states)
    return states
