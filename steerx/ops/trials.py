"""The comparison of each kernel with its definition that comes before a device's first op."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steerx.ops.checks import KERNEL_DTYPES

# Runs the named op on the fields of its struct in csrc/, with tensors for pointers.
Launch = Callable[[str, tuple[Any, ...]], None]
Samples = Callable[[torch.dtype], Iterable[tuple[Any, ...]]]

_TOLERANCE = 0.03  # a few roundings in bfloat16; a broken build is off by far more


class _Trial(NamedTuple):
    kernel: Callable[..., Any]
    definition: Callable[..., Any]
    samples: Samples


_TRIALS: dict[str, _Trial] = {}


def add(op: str, kernel: Callable[..., Any], definition: Callable[..., Any], samples: Samples) -> None:
    _TRIALS[op] = _Trial(kernel, definition, samples)


def numbers(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Numbers within ±7.1 that every dtype holds exactly, and that are the same on every machine."""
    generator = torch.Generator().manual_seed(sum(shape))
    factors = torch.randint(-15, 16, (2, *shape), generator=generator, dtype=torch.float32)
    return (factors[0] * factors[1] / 32).to(dtype)


def in_float32(definition: Callable[..., Any]) -> Callable[..., Any]:
    """For a definition whose 16-bit products would first have oneDNN generate their code."""
    return lambda *args: definition(*(x.float() if isinstance(x, Tensor) else x for x in args))


def find_fault(launch: Launch, device: torch.device, has_kernel: Callable[[str], bool]) -> str | None:
    """What is wrong with the kernels behind `launch`, if anything.

    The definitions run on the CPU, where they need not load any of torch's own GPU kernels.
    """
    for op in filter(has_kernel, list(_TRIALS)):
        kernel, definition, samples = _TRIALS[op]
        for dtype in KERNEL_DTYPES:
            for args in samples(dtype):
                try:
                    actual = kernel(launch, *(x.to(device) if isinstance(x, Tensor) else x for x in args))
                except torch.OutOfMemoryError:
                    raise  # no verdict on the kernels
                except RuntimeError as error:
                    return f"{op} failed ({error})"
                if not _agree(actual, definition(*args)):
                    return f"{op} differs from its definition in {dtype}"
    return None


def _agree(actual: Any, expected: Any) -> bool:
    if not isinstance(expected, Tensor):
        return all(map(_agree, actual, expected))
    if not expected.is_floating_point():
        return torch.equal(actual.cpu(), expected)
    return torch.allclose(actual.cpu().float(), expected.float(), rtol=_TOLERANCE, atol=_TOLERANCE)
