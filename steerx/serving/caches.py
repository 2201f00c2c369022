"""Putting the rows of several key-value caches into one, padded on the left."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from steerx.candidates.cache import SPARE_SLOTS, ForkableCache, Store

_SPARE_ROWS = 2
# Exact types: a subclass may keep more. The last three add a recurrent state, which has no columns.
_JOINABLE = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)


def can_join(cache: Any) -> bool:
    return all(type(layer) in _JOINABLE for layer in cache.layers)


def compacted(rows: Sequence[int]) -> list[int]:
    """``rows`` in the order that leaves most of them at their own index."""
    moved = (row for row in rows if row >= len(rows))
    return [at if at in rows else next(moved) for at in range(len(rows))]


def joined(caches: Sequence[ForkableCache], rows: Sequence[Sequence[int]], width: int) -> ForkableCache:
    """Those ``rows`` of each of ``caches``, with ``width`` columns. The first cache is used up.

    Each source is padded on the left, or loses the columns on its left, which must be padding. The first
    one's rows must be `compacted`: if the others fit beside them, they stay where they are.
    """
    result = ForkableCache(copy.copy(caches[0].cache))
    result.cache.layers = []
    for at, layers in enumerate(zip(*(each.cache.layers for each in caches), strict=True)):
        layer = copy.copy(layers[0])
        for name in vars(layer).keys() - {"keys", "values"}:
            vars(layer)[name] = _joined_state(name, [vars(each)[name] for each in layers], rows, width)
        if getattr(layer, "keys", None) is not None:
            columns = min(width, layer.sliding_window - 1) if layer.is_sliding else width
            keys, values = result.stores[at] = (
                _RowStore(caches[0].stores[at][0], [each.keys for each in layers], rows, columns),
                _RowStore(caches[0].stores[at][1], [each.values for each in layers], rows, columns),
            )
            layer.keys, layer.values = keys.view, values.view
        result.cache.layers.append(layer)
    return result


def _joined_state(name: str, values: Sequence[Any], rows: Sequence[Sequence[int]], width: int) -> Any:
    first = values[0]
    if isinstance(first, dict):
        return {key: _joined_state(name, [value[key] for value in values], rows, width) for key in first}
    if name.startswith("cumulative_length"):
        return torch.full_like(first, width) if isinstance(first, Tensor) else width
    if not isinstance(first, Tensor) or first.ndim < 2:
        return first
    return torch.cat([value[list(kept)] for value, kept in zip(values, rows, strict=True)])


class _RowStore(Store):
    """A store with room for more rows too, so that one can join or leave without a copy of all the others."""

    def __init__(
        self, earlier: Store, tensors: Sequence[Tensor], rows: Sequence[Sequence[int]], width: int
    ) -> None:
        super().__init__()
        first, (_, heads, length, size) = tensors[0], tensors[0].shape
        sources = [(tensor, row) for tensor, kept in zip(tensors, rows, strict=True) for row in kept]
        memory = earlier.memory if isinstance(earlier, _RowStore) else earlier.data
        in_place = first is earlier.view and width <= length and len(sources) <= len(memory)
        if in_place:
            self.start = earlier.start + length - width
        else:
            memory = first.new_empty(len(sources) + _SPARE_ROWS, heads, width + SPARE_SLOTS, size)
        self.data = memory[: len(sources)]
        self.memory: Tensor = memory  # `data`, and the spare rows after it
        self.view = self.data.narrow(2, self.start, width)
        for at, (tensor, row) in enumerate(sources):
            if not (in_place and tensor is first and row == at):
                count = min(width, tensor.shape[2])
                self.view[at, :, : width - count] = 0
                self.view[at, :, width - count :] = tensor[row, :, tensor.shape[2] - count :]

    def hold(self, tensor: Tensor, room: int) -> Tensor:
        data, view = self.data, super().hold(tensor, room)
        if self.data is not data:
            self.memory = self.data
        return view
