"""Sampling from a call's own generator, so that callers cannot draw each other's random numbers."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from steerx._support.arguments import check_count


def check_seed(seed: int | None) -> None:
    if seed is not None:
        check_count("seed", seed, 0, 2**64 - 1)


def generator_of(seed: int | None, device: torch.device) -> torch.Generator | None:
    """None stands for torch's global generator."""
    return None if seed is None else torch.Generator(device).manual_seed(int(seed))


def seeded(seed: int | None) -> AbstractContextManager[Any]:
    """transformers' own loops take no generator. In this block, and this thread, they draw from ``seed``."""
    return nullcontext() if seed is None else _Seeded(seed)


class _Seeded(TorchFunctionMode):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = cache(lambda device: generator_of(seed, device))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.multinomial, torch.rand_like) and args and kwargs.get("generator") is None:
            kwargs = {**kwargs, "generator": self._generator(args[0].device)}
        return func(*args, **kwargs)
