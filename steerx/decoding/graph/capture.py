"""Recording a function's device work as a CUDA graph."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten


class DeviceOnly(TorchDispatchMode):
    """Raises RuntimeError at an operation that waits for the device, or that brings it data from the host.

    It also refuses to copy more experts than a layer has, as transformers does in a capture to save a sync.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _multiplies_experts(func, args):
            raise RuntimeError("it would copy its experts' weights for each token")
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
        if needs_host(func, args, tensors, self.device):
            raise RuntimeError(f"{func} needs the host")
        return result


def _multiplies_experts(func: Any, args: Any) -> bool:
    if func is not _aten.index.Tensor or not isinstance(args[0], torch.nn.Parameter) or args[0].ndim != 3:
        return False
    return len(args[1]) == 1 and args[1][0].numel() > len(args[0])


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


@contextmanager
def refusing_syncs() -> Iterator[None]:
    """Raises RuntimeError after a block in which CUDA saw a sync, also one inside another library's op."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")  # "error" would raise in other threads too
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    for each in caught:
        if "called a synchronizing CUDA operation" in str(each.message):
            raise RuntimeError(f"{each.filename}:{each.lineno} needs the host")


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
                with refusing_syncs():
                    rehearse(step, DeviceOnly(device))
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    step()
        finally:
            torch.cuda.current_stream().wait_stream(stream)
    return graph.replay
