"""Weights in oneDNN's blocked layout, for the products that `steerx.ops.linear` leaves to PyTorch."""

import torch
from torch import Tensor

from steerx.ops.linear import is_plain

MAX_ROWS = 256  # beyond this, PyTorch's own packing at each call no longer shows
_LAYOUT_ROWS = 32  # the number of rows that oneDNN chooses the layout for


def can_pack(weight: Tensor) -> bool:
    if not (is_plain(weight) and torch.backends.mkldnn.is_available() and weight.numel()):
        return False
    if weight.dtype is torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype is torch.float32


def checksum(weight: Tensor) -> tuple[object, ...]:
    """Changes with the weight, also after a write through ``.data``, which no version counter sees."""
    rows = weight.detach() if weight.stride(1) == 1 else weight.detach().T
    whole_words = rows.is_contiguous() and not (rows.shape[1] | int(rows.storage_offset())) % 4
    bits = rows.view(torch.int64) if whole_words else rows.float().contiguous().view(torch.int32)
    # A row's sum misses a reordering of columns; the first and last rows themselves show it.
    return weight.dtype, weight.shape, bits.sum(dim=1).tolist(), bits[[0, -1]].tolist()


class PackedWeight:
    """A copy of ``weight [O, I]``, as large as it."""

    def __init__(self, weight: Tensor) -> None:
        self.checksum = checksum(weight)
        self._blocks = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), _LAYOUT_ROWS)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._blocks, bias, "none", [], "")
        return result
