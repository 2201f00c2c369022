"""Running a model's linear layers on the fastest matrix product for their few rows."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from steerx.hf.intercept import Handler
from steerx.ops import packed
from steerx.ops.linear import linear, linear_is_faster

_packed: weakref.WeakKeyDictionary[nn.Module, packed.PackedWeight] = weakref.WeakKeyDictionary()
# Inside `packing`: the layers whose copy has been checked against their weight.
_checked: ContextVar[dict[nn.Module, packed.PackedWeight] | None] = ContextVar("steerx_packed", default=None)


def fast_linears(model: nn.Module) -> list[tuple[nn.Module, Handler]]:
    """Handlers for `intercepting`. Outside `packing` they read the weights in place and cost no memory."""
    if torch.is_autocast_enabled("cpu") or not any(weight.is_cpu for weight in model.parameters()):
        return []
    # A subclass, or an instance with its own forward (offloading), may do anything.
    plain = (module for module in model.modules() if "forward" not in vars(module))
    return [
        (module, partial(_HANDLERS[type(module)], module)) for module in plain if type(module) in _HANDLERS
    ]


@contextmanager
def packing() -> Iterator[None]:
    """Inside the block, layers that gain from a packed copy get one, which is kept for next time."""
    token = _checked.set({})
    try:
        yield
    finally:
        _checked.reset(token)


def _linear(module: Any, proceed: Handler, /, *args: Any, **kwargs: Any) -> Any:
    weights = module._parameters  # attribute access on a module takes as long as a small product
    if not _is_ordinary(module, args, kwargs) or "weight" not in weights:
        return proceed(*args, **kwargs)
    x, weight, bias = args[0], _weight(module), weights.get("bias")
    rows = x.numel() // weight.shape[1]
    checked = _checked.get()
    if checked is None or not packed.packing_pays(rows, weight):
        return linear(x, weight, bias) if linear_is_faster(rows, weight) else proceed(x)
    if module not in checked:
        if not _is_current(module):
            _packed[module] = packed.PackedWeight(weight)
        checked[module] = _packed[module]
    return checked[module].linear(x, bias)


def _weight(module: Any) -> Tensor:
    """``[outputs, inputs]``"""
    weight: Tensor = module._parameters["weight"]
    return weight.T if type(module) is Conv1D else weight


def _is_current(module: nn.Module) -> bool:
    """Whether the layer has a copy of its weight as it is now."""
    copy = _packed.get(module)
    return copy is not None and copy.checksum == packed.checksum(_weight(module))


def _gelu(module: Any, proceed: Handler, /, *args: Any, **kwargs: Any) -> Any:
    """The same formula in one pass instead of eight."""
    if not _is_ordinary(module, args, kwargs):
        return proceed(*args, **kwargs)
    return nn.functional.gelu(args[0], approximate="tanh")


def _is_ordinary(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    hooked = module._forward_hooks or module._forward_pre_hooks
    return not hooked and not kwargs and type(args[0]) is Tensor


_HANDLERS: dict[type, Handler] = {nn.Linear: _linear, Conv1D: _linear, NewGELUActivation: _gelu}
