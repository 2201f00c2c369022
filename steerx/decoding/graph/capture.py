"""Recording a function's device work as a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten


class DeviceOnly(TorchDispatchMode):
    """Raises RuntimeError at an operation that waits for the device, or that brings it data from the host."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
        if needs_host(func, args, tensors, self.device):
            raise RuntimeError(f"{func} needs the host")
        return result


def needs_host(func: Any, args: Any, tensors: list[Tensor], device: torch.device) -> bool:
    """Whether an operation on ``tensors``, its results included, reads or brings data through Python."""
    elsewhere = [tensor.device != device for tensor in tensors]
    if all(elsewhere):
        return False
    if func in (_aten._to_copy.default, _aten.copy_.default):
        return any(elsewhere)
    if func in (_aten.index.Tensor, _aten.index_put_.default):
        indices = [index for index in args[1] if index is not None]
        return any(index.dtype == torch.bool or index.device != device for index in indices)
    reads_data = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
    return bool(reads_data) or func is _aten.lift_fresh.default


def rehearse(step: Callable[[], None], mode: DeviceOnly) -> None:
    """Run ``step`` under ``mode`` as it would run in a capture, where transformers skips its own syncs."""
    with mock.patch("torch.cuda.is_current_stream_capturing", return_value=True), mode:
        step()


def can_capture(device: torch.device) -> bool:
    # Autocast keeps its converted weights only until its block ends.
    return device.type == "cuda" and not torch.is_autocast_enabled("cuda")


def capture(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """A function that repeats the device work of ``step``, which is run three times."""
    with torch.cuda.device(device):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                step()  # libraries set up, and the cache moves to its final address
                # A capture that fails can leave the allocator unusable, so fail here.
                rehearse(step, DeviceOnly(device))
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    step()
        finally:
            torch.cuda.current_stream().wait_stream(stream)
    return graph.replay
