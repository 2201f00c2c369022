"""Telling whether a CUDA graph still stands for the model."""

from __future__ import annotations

from typing import Any

import torch

from steerx.hf.structure import TextStack


def is_customised(module: torch.nn.Module, replayed: type | tuple[()] = ()) -> bool:
    """Whether it has a forward or hooks, other than ``replayed`` ones, that a replay would skip."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    owners = (getattr(hook, "__module__", "") for hook in hooks if not isinstance(hook, replayed))
    foreign = any(not owner.startswith("transformers.") for owner in owners)
    return foreign or "forward" in vars(module)


def model_key(stack: TextStack) -> list[Any]:
    """What a captured forward depends on, apart from the numbers in the weights, which it reads in place."""
    key: list[Any] = [stack.config._attn_implementation]
    for module in stack.model.modules():
        key.append(type(module))
        for value in (*module._parameters.values(), *module._buffers.values(), *vars(module).values()):
            if isinstance(value, torch.Tensor):
                key.append((value.data_ptr(), value.dtype, value.shape, value.stride()))
            elif _is_setting(value):
                key.append(repr(value))
    return key


def _is_setting(value: Any) -> bool:
    """Plain Python values, such as an adapter's name and scale."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_setting, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bool | int | float | str)
