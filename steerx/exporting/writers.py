"""Finding the layers that write to the residual stream, by nudging each one and watching its block."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from steerx._support.cleanup import contained
from steerx.hf.intercept import Handler, intercepting
from steerx.hf.structure import TextStack, preserving

_NUDGE = 1000  # times the states' size: far more than layers behind a norm can answer with
_STRAY = 0.05  # the share of a block's answer that may point elsewhere than the nudge


@dataclass(frozen=True)
class Writer:
    """A layer whose output is multiplied by ``gain`` and added to its block's output."""

    path: str
    gain: float
    is_last: bool  # nothing in the block reads it, so a bias here is exactly a vector at the block's output


@contained
def find_writers(stack: TextStack, ids: Tensor, blocks: Iterable[int]) -> dict[int, list[Writer]]:
    paths = {module: path for path, module in stack.model.named_modules()}
    found: dict[int, list[Writer]] = {block: [] for block in blocks}

    def try_block(block: int, proceed: Handler, /, *args: Any, **kwargs: Any) -> Any:
        def run() -> Tensor:  # on copies, since a block may work in place
            with preserving(stack.blocks[block]):
                output = proceed(*(a.clone() if isinstance(a, Tensor) else a for a in args), **kwargs)
            return (output if isinstance(output, Tensor) else output[0]).double()

        layers = [each for each in stack.blocks[block].modules() if _may_write(each, stack.width)]
        plain = run()
        jitter = rms(run() - plain)  # some GPU kernels sum in no fixed order
        for layer in layers:
            if (answer := _answer(layer, run, plain, jitter)) is not None:
                found[block].append(Writer(paths[layer], *answer))
        return proceed(*args, **kwargs)

    with stack.running((stack.blocks[block], partial(try_block, block)) for block in found):
        stack.decoder(input_ids=ids.to(stack.device), use_cache=False)
    return found


def _may_write(layer: nn.Module, width: int) -> bool:
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    return getattr(layer, "out_features", width) == width and weight is not None


@contained
def _answer(
    layer: nn.Module, run: Callable[[], Tensor], plain: Tensor, jitter: float
) -> tuple[float, bool] | None:
    """The layer's gain and whether it is last, or None if the block does not pass its output on."""
    # Only every other feature is nudged. The rest change only if a later layer reads this one.
    width = plain.shape[-1]
    pattern = torch.randn(width, generator=torch.Generator().manual_seed(0)) * (torch.arange(width) % 2)
    nudges = []

    def nudged(proceed: Handler, /, *args: Any, **kwargs: Any) -> Any:
        output = proceed(*args, **kwargs)
        if not isinstance(output, Tensor) or output.shape[-1] != width:
            return output
        size = min(_NUDGE * rms(plain), torch.finfo(output.dtype).max / 16)
        nudges.append((size * pattern).to(output))
        return output + nudges[-1]

    with intercepting([(layer, nudged)]):
        change = run() - plain
    if len(nudges) != 1:
        return None
    nudge = nudges[0].to(change).expand_as(change)
    gain = float((change * nudge).sum() / nudge.square().sum())
    if not rms(change - gain * nudge) < _STRAY * rms(change):
        return None
    return gain, rms(change[..., ::2]) <= 2 * jitter + 1e-6 * rms(plain)


def rms(values: Tensor) -> float:
    return float(values.double().square().mean().sqrt())
