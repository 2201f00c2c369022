"""Running a model's linear layers on steerx's matrix product, where that is the faster one."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from steerx.hf.intercept import Handler
from steerx.ops.linear import linear, linear_is_faster


def fast_linears(model: nn.Module) -> list[tuple[nn.Module, Handler]]:
    """Handlers for `intercepting`. They read the weights in place, so they cannot go stale."""
    if torch.is_autocast_enabled("cpu"):
        return []
    return [
        (module, partial(_run, module))
        for module in model.modules()
        # A subclass, or an instance with its own forward (offloading), may do anything.
        if type(module) in (nn.Linear, Conv1D) and "forward" not in vars(module) and module.weight.is_cpu
    ]


def _run(module: Any, proceed: Handler, x: Tensor) -> Any:
    weight = module.weight.T if type(module) is Conv1D else module.weight
    hooked = module._forward_hooks or module._forward_pre_hooks
    if hooked or type(x) is not Tensor or not linear_is_faster(x.numel() // weight.shape[1], weight):
        return proceed(x)
    return linear(x, weight, module.bias)
