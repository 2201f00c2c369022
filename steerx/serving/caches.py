"""Putting the rows of several key-value caches into one, padded on the left."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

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


def joined(caches: Sequence[Any], rows: Sequence[Sequence[int]], width: int) -> Any:
    """A cache of those ``rows`` of each of ``caches``, with ``width`` columns. The sources do not change.

    Each source is padded on the left, or loses the columns on its left, which must be padding.
    """
    cache = copy.copy(caches[0])
    stacks = zip(*(each.layers for each in caches), strict=True)
    cache.layers = [_joined_layer(layers, rows, width) for layers in stacks]
    return cache


def _joined_layer(layers: Sequence[Any], rows: Sequence[Sequence[int]], width: int) -> Any:
    def join(name: str, values: Sequence[Any]) -> Any:
        first = values[0]
        if isinstance(first, dict):
            return {key: join(name, [value[key] for value in values]) for key in first}
        if name.startswith("cumulative_length"):
            return torch.full_like(first, width) if isinstance(first, Tensor) else width
        if not isinstance(first, Tensor) or first.ndim < 2:
            return first
        if name in ("keys", "values"):
            return _right_aligned(values, rows, min(width, layer.sliding_window - 1) if slides else width)
        return torch.cat([value[list(kept)] for value, kept in zip(values, rows, strict=True)])

    layer, slides = copy.copy(layers[0]), getattr(layers[0], "is_sliding", False)
    vars(layer).update({name: join(name, [vars(each)[name] for each in layers]) for name in vars(layer)})
    return layer


def _right_aligned(tensors: Sequence[Tensor], rows: Sequence[Sequence[int]], width: int) -> Tensor:
    """``[rows, heads, width, D]``"""
    sources = [tensor[row] for tensor, kept in zip(tensors, rows, strict=True) for row in kept]
    heads, _, size = sources[0].shape
    result = sources[0].new_zeros(len(sources), heads, width, size)
    for target, source in zip(result, sources, strict=True):
        count = min(width, source.shape[1])
        target[:, width - count :] = source[:, source.shape[1] - count :]
    return result
