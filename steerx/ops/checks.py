"""Checks of tensor arguments. Each op puts its own together from these, and runs it on every back end."""

from collections.abc import Collection

import torch
from torch import Tensor

from steerx.ops.rule import real_number

# The order of these two is that of the enums in csrc/common/.
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
NORMALIZATIONS = ("none", "minmax", "softmax", "clamp", "center")

FLOAT_DTYPES = (*KERNEL_DTYPES, torch.float64)
INDEX_DTYPES = (torch.int32, torch.int64)
MAX_VOCAB = 2**31 - 1  # ids share a 64-bit key with their scores, and counts are int32
MAX_FLOAT32 = torch.finfo(torch.float32).max


def normalization(normalize: str) -> None:
    if normalize not in NORMALIZATIONS:
        raise ValueError(f"normalize must be one of {', '.join(NORMALIZATIONS)}; got {normalize!r}")


def flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def dense(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor")


def dtype(name: str, tensor: Tensor, dtypes: Collection[torch.dtype]) -> None:
    dense(name, tensor)
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")


def shape(name: str, tensor: Tensor, *dimensions: str) -> torch.Size:
    """The sizes of a tensor that must have these dimensions."""
    dense(name, tensor)
    if tensor.dim() != len(dimensions):
        raise ValueError(f"{name} must have shape [{', '.join(dimensions)}], got {list(tensor.shape)}")
    return tensor.shape


def matrix(name: str, tensor: Tensor, *dimensions: str) -> torch.Size:
    """The sizes of a matrix that a kernel reads in its own dtype."""
    rows, columns = shape(name, tensor, *dimensions)
    if rows > MAX_VOCAB or columns > MAX_VOCAB:
        raise ValueError(f"{name} must have sizes below 2**31, got {list(tensor.shape)}")
    dtype(name, tensor, KERNEL_DTYPES)
    return tensor.shape


def operand(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtypes: Collection[torch.dtype], device: torch.device
) -> None:
    """Check a tensor whose shape and device follow from the op's first argument."""
    dense(name, tensor)
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    dtype(name, tensor, dtypes)
    if tensor.device != device:
        raise ValueError(f"{name} must be on device {device}, got {tensor.device}")


def vectors(size: int, device: torch.device, **named: Tensor | None) -> None:
    for name, vector in named.items():
        if vector is not None:
            operand(name, vector, (size,), FLOAT_DTYPES, device)


def tensor_or_number(name: str, value: Tensor | float) -> tuple[Tensor | None, float]:
    """Split an argument in two, as an op's schema has no union type."""
    if type(value) is float:
        return None, value
    return (value, 0.0) if isinstance(value, Tensor) else (None, real_number(name, value))


def per_item(name: str, tensor: Tensor | None, number: float, size: int, device: torch.device) -> None:
    """Check the two halves that `tensor_or_number` gave."""
    if tensor is not None:
        dense(name, tensor)
        operand(name, tensor, (size,) if tensor.dim() else (), FLOAT_DTYPES, device)
    if not -MAX_FLOAT32 <= number <= MAX_FLOAT32:
        raise ValueError(f"{name} must be finite in float32, got {number}")
