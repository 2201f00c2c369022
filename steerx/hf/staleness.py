"""Telling whether what steerx has kept about a model, or a copy of a weight, still stands for it."""

from __future__ import annotations

import dataclasses
from types import SimpleNamespace
from typing import Any, Literal

import torch
import xxhash
from torch import Tensor, nn

from steerx.hf.intercept import own_attribute
from steerx.hf.last_states import note_forward
from steerx.hf.parallel import is_sharded

Depth = Literal["layout", "settings", "weights"]

_torch_modules: Any = torch.nn.modules.module
_MODULE_SLOTS = frozenset(vars(nn.Module())) - {"training"}
_MAX_NESTING = 4


def stamp(model: nn.Module, depth: Depth) -> list[Any]:
    """A value that changes when the model does. Each depth notices all that the one before it does.

    "layout": its modules, their code, their weights' dtypes and devices, and its kind of attention.
    "settings": its config, hooks, plain attributes such as an adapter's scale, and where its tensors lie.
    "weights": every number in its tensors, which takes one pass over them.
    """
    config = getattr(model, "config", None)
    found: list[Any] = [config and config.get_text_config(decoder=True)._attn_implementation]
    if depth != "layout":
        found += [config and config.to_dict(), *_global_hooks()]
    for module in model.modules():
        weights = [weight for weight in module._parameters.values() if weight is not None]
        found.append((id(module), type(module).forward, [(each.dtype, each.device) for each in weights]))
        if depth != "layout":
            own = (own_attribute(module, name) for name in [*vars(module)] if name not in _MODULE_SLOTS)
            parts = (*weights, *module._buffers.values(), *own)
            found += [_described(part, depth) for part in parts if part is not None]
            found += [key for key, hook in _hooks(module) if not getattr(hook, "is_edit", False)]
    return found


def contents(tensor: Tensor) -> Any:
    """A value that changes with any number in the tensor, also after a write through ``.data``."""
    tensor = tensor.detach()
    stored = tensor.T if tensor.ndim == 2 and tensor.T.is_contiguous() else tensor
    data = stored.contiguous().view(-1).view(torch.uint8)
    layout = tensor.dtype, tensor.shape, tensor.stride()
    if data.is_cpu:
        return *layout, xxhash.xxh3_128_intdigest(data.numpy().data)
    # Copying a model to the host would take seconds. Few edits keep the sums of both rows and columns.
    rows = data.view(len(stored) if stored.ndim > 1 else 1, -1)
    return *layout, contents(torch.cat([rows.sum(dim=axis, dtype=torch.int32) for axis in (0, 1)]).cpu())


def _described(value: Any, depth: Depth, nesting: int = 0) -> Any:
    if isinstance(value, bool | int | float | str):
        return repr(value)  # NaN must equal itself
    if isinstance(value, Tensor):
        if is_sharded(value):
            return _described(value.to_local(), depth)  # type: ignore[attr-defined]
        if value.is_meta or not value.numel():  # offloaded weights are remade at each call
            return None
        if hasattr(value, "__tensor_flatten__"):  # a quantised weight
            return [_described(getattr(value, name), depth) for name in value.__tensor_flatten__()[0]]
        if value.layout is not torch.strided or value.is_quantized:
            return id(value)
        return contents(value) if depth == "weights" else (value.data_ptr(), value.shape, value.stride())
    if isinstance(value, SimpleNamespace) or (
        dataclasses.is_dataclass(value) and not hasattr(value, "to_dict")
    ):
        value = getattr(value, "__dict__", None)
    if isinstance(value, dict):
        value = [*value.items()]
    if isinstance(value, list | tuple) and nesting < _MAX_NESTING:
        return [_described(item, depth, nesting + 1) for item in value]
    return getattr(value, "__code__", None)


def _hooks(module: nn.Module) -> list[tuple[int, Any]]:
    """All but the one that notes states for value heads, which changes nothing and may be skipped."""
    hooks = (*module._forward_pre_hooks.items(), *module._forward_hooks.items())
    return [(key, hook) for key, hook in hooks if hook is not note_forward]


def _global_hooks() -> list[int]:
    return [*_torch_modules._global_forward_pre_hooks, *_torch_modules._global_forward_hooks]


def is_hooked(module: nn.Module) -> bool:
    """Whether any forward hook, the module's own or a global one, expects to see its calls."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or _torch_modules._global_forward_hooks
        or _torch_modules._global_forward_pre_hooks
    )


def is_customised(module: nn.Module) -> bool:
    """Whether it has a forward or hooks, other than steerx's edits, that a CUDA graph's replay would skip."""
    hooks = (hook for _, hook in _hooks(module) if not getattr(hook, "is_edit", False))
    foreign = any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
    return foreign or bool(_global_hooks()) or own_attribute(module, "forward") is not None


def block_hooks(blocks: nn.ModuleList) -> list[int]:
    """The one part of a `stamp` that is cheap enough to compare at every token."""
    return [*_global_hooks(), *(key for block in blocks for key, _ in _hooks(block))]
