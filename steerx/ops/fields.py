"""Checked tensors, brought into the form that the kernels' argument structs in csrc/common/ hold.

A tensor that is already in that form is returned itself, which is what lets `library` replay a call.
"""

import torch
from torch import Tensor

from steerx.ops.checks import KERNEL_DTYPES, MAX_VOCAB

DTYPE_CODES = {dtype: code for code, dtype in enumerate(KERNEL_DTYPES)}


def strided(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """The tensor with a contiguous last dimension, and its other strides."""
    strides = tensor.stride()
    if strides[-1] != 1:
        tensor = tensor.contiguous()
        strides = tensor.stride()
    return tensor, strides[:-1]


def score_rows(scores: Tensor) -> tuple[object, ...]:
    """The first five fields of a struct. Rows may lie apart, as those of logits[:, -1] do."""
    scores, row_stride = strided(scores)
    return scores, DTYPE_CODES[scores.dtype], *scores.shape, *row_stride


def floats(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float().contiguous()


def per_item(tensor: Tensor | None, size: int) -> Tensor | None:
    return floats(tensor if tensor is None or tensor.numel() == size else tensor.expand(size))


def ids(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.long().contiguous()


def counts(tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    return (tensor if tensor.dtype is torch.int32 else tensor.clamp(0, MAX_VOCAB).int()).contiguous()
