"""Gradients through the 4-bit layers that bitsandbytes repacks on a CPU. Its kernel for those gives none."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from steerx.hf.intercept import Handler


def differentiable_layers(model: nn.Module) -> list[tuple[nn.Module, Handler]]:
    """Handlers for `intercepting`. A layer is repacked by its first forward, so call this after one."""
    return [(layer, partial(_Affine.apply, layer)) for layer in model.modules() if _is_repacked(layer)]


def _is_repacked(layer: nn.Module) -> bool:
    state = getattr(getattr(layer, "weight", None), "quant_state", None)
    return bool(getattr(state, "packing_format_for_cpu", False))


class _Affine(torch.autograd.Function):
    """A layer whose matrix is read off its outputs for the unit vectors, however the matrix is stored."""

    @staticmethod
    def forward(ctx: Any, layer: nn.Module, proceed: Handler, states: Tensor) -> Any:
        ctx.layer, ctx.width = layer, states.shape[-1]
        return proceed(states)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        # The last row is zero, and gives the bias.
        outputs = ctx.layer.forward(torch.eye(ctx.width + 1, ctx.width).to(gradient))
        return None, None, gradient @ (outputs[:-1] - outputs[-1]).T
