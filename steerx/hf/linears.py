"""Running a model's linear layers on the fastest matrix product for their few rows."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from steerx._support.cleanup import setting
from steerx.hf.intercept import Handler
from steerx.hf.staleness import contents, is_hooked
from steerx.ops import packed
from steerx.ops.linear import linear, linear_is_faster

_packed: weakref.WeakKeyDictionary[nn.Module, packed.PackedWeight] = weakref.WeakKeyDictionary()
_packed_from: weakref.WeakKeyDictionary[packed.PackedWeight, Any] = weakref.WeakKeyDictionary()
# Inside `packing`: the layers whose copy has been checked against their weight.
_checked: ContextVar[dict[nn.Module, packed.PackedWeight] | None] = ContextVar("steerx_packed", default=None)


def fast_linears(model: nn.Module) -> list[tuple[nn.Module, Handler]]:
    """Handlers for `intercepting`. Outside `packing` they read the weights in place and cost no memory.

    They serve one generation, during which no weight is replaced.
    """
    if torch.is_autocast_enabled("cpu") or not any(weight.is_cpu for weight in model.parameters()):
        return []
    # A subclass, or an instance with its own forward (offloading), may do anything.
    plain = (module for module in model.modules() if "forward" not in vars(module))
    kinds = ((module, type(module).forward) for module in plain)
    return [
        (module, _HANDLERS[name](module))
        for module, forward in kinds
        if (name := f"{type(module).__module__}.{type(module).__name__}") in _HANDLERS
        and forward.__module__ == type(module).__module__  # nobody has patched the class
    ]


def packing() -> AbstractContextManager[None]:
    """Inside the block, layers that gain from a packed copy get one, which is kept for next time."""
    return setting(_checked, {})


class _Linear:
    """A linear layer's handler. It chooses a product once for each number of rows."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._products: dict[int, Callable[[Tensor], Tensor] | None] = {}  # by the input's size

    def __call__(self, proceed: Handler, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_ordinary(self._module, args, kwargs):
            return proceed(*args, **kwargs)
        size = args[0].numel()
        if size not in self._products:
            self._products[size] = _product(self._module, size)
        return (self._products[size] or proceed)(args[0])


def _product(module: Any, size: int) -> Callable[[Tensor], Tensor] | None:
    """The layer's fastest product for an input of ``size`` numbers, or None for its own."""
    if "weight" not in module._parameters:
        return None
    weight, bias, checked = _weight(module), module._parameters.get("bias"), _checked.get()
    rows = size // weight.shape[1]
    if checked is None or not packed.packing_pays(rows, weight):
        return partial(linear, weight=weight, bias=bias) if linear_is_faster(rows, weight) else None
    if module not in checked:
        copy, now = _packed.get(module), contents(weight)
        if copy is None or _packed_from.get(copy) != now:
            copy = _packed[module] = packed.PackedWeight(weight)
            _packed_from[copy] = now
        checked[module] = copy
    return partial(checked[module].linear, bias=bias)


def _weight(module: Any) -> Tensor:
    """``[outputs, inputs]``"""
    weight: Tensor = module._parameters["weight"]
    return weight.T if type(module) is not nn.Linear else weight


def _gelu(module: Any, proceed: Handler, /, *args: Any, **kwargs: Any) -> Any:
    """The same formula in one pass instead of eight."""
    if not _is_ordinary(module, args, kwargs):
        return proceed(*args, **kwargs)
    return nn.functional.gelu(args[0], approximate="tanh")


def _is_ordinary(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return not (kwargs or is_hooked(module) or torch.is_grad_enabled()) and type(args[0]) is Tensor


# By name, so that this module imports no transformers.
_HANDLERS: dict[str, Callable[[Any], Handler]] = {
    "torch.nn.modules.linear.Linear": _Linear,
    "transformers.pytorch_utils.Conv1D": _Linear,
    "transformers.activations.NewGELUActivation": lambda module: partial(_gelu, module),
}
