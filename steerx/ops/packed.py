"""Copies of weights in a layout that makes their few-row products faster."""

import torch
from torch import Tensor

from steerx.ops.linear import is_plain, linear, linear_is_faster

_MAX_ROWS = 64  # beyond this, PyTorch's own packing at each call hardly shows
_LAYOUT_ROWS = 32  # the number of rows that oneDNN chooses the layout for


def packing_pays(rows: int, weight: Tensor) -> bool:
    if not (0 < rows <= _MAX_ROWS and is_plain(weight) and weight.numel()):
        return False
    if linear_is_faster(_MAX_ROWS, weight):
        return weight.stride(1) != 1  # steerx's kernel streams whole rows best
    if not torch.backends.mkldnn.is_available():
        return False
    if weight.dtype is torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype is torch.float32


class PackedWeight:
    """A copy of ``weight [O, I]``: row by row for steerx's kernel, else in oneDNN's blocks."""

    def __init__(self, weight: Tensor) -> None:
        self._copy = weight.detach().contiguous()
        if not linear_is_faster(_MAX_ROWS, weight):
            self._copy = torch.ops.mkldnn._reorder_linear_weight(self._copy, _LAYOUT_ROWS)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if not self._copy.is_mkldnn:
            return linear(x, self._copy, bias)
        result: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._copy, bias, "none", [], "")
        return result
