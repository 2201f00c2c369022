"""Forking a KV cache for K sibling tokens a row, and keeping the chosen sibling."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from steerx.candidates.shared_kv import Packed, SharedKV

SPARE_SLOTS = 64  # a store has between one and two times this much room when it is allocated


class Store:
    """Room behind one of a layer's tensors, which becomes a view of it. Nothing is concatenated."""

    def __init__(self) -> None:
        self.data = torch.empty(0)
        self.start = 0
        self.view: Tensor | None = None
        self.order: Tensor | None = None  # see `Packed`

    def hold(self, tensor: Tensor, room: int) -> Tensor:
        """A view equal to ``tensor [B, heads, L, D]`` with ``room`` free slots after it."""
        batch, heads, length, width = tensor.shape
        if tensor is not self.view or self.start + length + room > self.data.shape[2]:
            # Few distinct sizes give few distinct strides, and cuDNN's attention makes a plan for each.
            size = ((length + room) // SPARE_SLOTS + 2) * SPARE_SLOTS
            self.data = tensor.new_empty(batch, heads, size, width)
            self.start, self.view = 0, self.data.narrow(2, 0, length).copy_(tensor)
        return self.view

    def followed_by(self, slots: Tensor) -> Tensor:
        """The view with ``slots [B, heads, n, D]`` after it."""
        assert self.view is not None
        length, count = self.view.shape[2], slots.shape[2]
        self.data.narrow(2, self.start + length, count).copy_(slots)
        return self.data.narrow(2, self.start, length + count)

    def append(self, tensor: Tensor, slot: Tensor, limit: int | None) -> Tensor:
        """The last ``limit`` slots of ``tensor`` followed by ``slot``."""
        self.hold(tensor, 1)
        self.view = self.followed_by(slot)
        if limit is not None and self.view.shape[2] > limit:
            self.start += 1
            self.view = self.view[:, :, 1:]
        return self.view


class SharedLayer(DynamicLayer):
    """Stands in for an attention layer during one forward of B * K siblings."""

    source: Any
    stores: tuple[Store, Store]
    siblings: int
    new: list[Tensor]  # the siblings' keys and values, [B * K, heads, 1, D]
    packs: list[Packed]
    masks: dict[Any, Any]

    # Made afresh on each read, so that copies written out for one layer do not outlive it.
    @property
    def keys(self) -> Any:  # type: ignore[override]
        return SharedKV.of(self.packs[0]) if self.packs else self.source.keys

    @property
    def values(self) -> Any:  # type: ignore[override]
        return SharedKV.of(self.packs[1]) if self.packs else self.source.values

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.new:
            raise ValueError("model: it wrote to one cache layer twice in one step")
        for store, states in zip(self.stores, (key_states, value_states), strict=True):
            _, heads, _, width = states.shape
            slots = states.reshape(self.source.keys.shape[0], self.siblings, heads, width).transpose(1, 2)
            self.new.append(states)
            self.packs.append(Packed(store.followed_by(slots), self.siblings, self.masks, store.order))
        if self.is_sliding:
            vars(self)["cumulative_length"] += 1
        return self.keys, self.values


class _SharedSlidingLayer(SharedLayer, DynamicSlidingWindowLayer):
    pass


# Exact types: a subclass may keep more than keys and values.
_STAND_INS: dict[type, type[SharedLayer]] = {
    DynamicLayer: SharedLayer,
    DynamicSlidingWindowLayer: _SharedSlidingLayer,
}


def _shareable(layer: Any) -> bool:
    return (
        type(layer) in _STAND_INS
        and layer.is_initialized
        and layer.keys.ndim == layer.values.ndim == 4
        and not getattr(layer, "record_past", False)
    )


def _bytes(layer: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(vars(layer)) if isinstance(leaf, Tensor))


class ForkableCache:
    """A model's own cache, with the stores that let it fork and grow without copying its prefix."""

    def __init__(self, cache: Any) -> None:
        self.cache = cache
        self.stores = [(Store(), Store()) for _ in cache.layers]

    def copied_bytes(self, unpacks: bool) -> int:
        """What a fork copies for one more sibling in each row: recurrent states, mostly.

        An attention that ``unpacks`` shared keys and values holds one layer's copies at a time.
        """
        layers = self.cache.layers
        unpacked = max(map(_bytes, filter(_shareable, layers)), default=0) if unpacks else 0
        return unpacked + sum(_bytes(layer) for layer in layers if not _shareable(layer))

    def is_all_attention(self) -> bool:
        return all(map(_shareable, self.cache.layers))

    def fork(self, parents: Tensor, siblings: int) -> Any:
        """A cache for one step of rows ``parents [B * K]``. The contents of this one do not change."""
        fork = copy.copy(self.cache)
        fork.layers = []
        masks: dict[Any, Any] = {}
        for layer, stores in zip(self.cache.layers, self.stores, strict=True):
            if _shareable(layer):
                layer.keys = stores[0].hold(layer.keys, siblings)
                layer.values = stores[1].hold(layer.values, siblings)
                forked: Any = object.__new__(_STAND_INS[type(layer)])
                vars(forked).update(
                    vars(layer), source=layer, stores=stores, siblings=siblings, new=[], packs=[], masks=masks
                )
            else:
                forked = copy.deepcopy(layer)
                forked.reorder_cache(parents)
            fork.layers.append(forked)
        return fork

    def keep(self, fork: Any, chosen: Tensor) -> None:
        """Advance by one token: rows ``chosen [B]`` of a fork that the model has run on."""
        for layer, forked in zip(self.cache.layers, fork.layers, strict=True):
            if not isinstance(forked, SharedLayer):
                forked.reorder_cache(chosen)
                vars(layer).update(vars(forked))
            elif forked.new:
                limit = layer.sliding_window - 1 if layer.is_sliding else None
                key, value = chosen_slots(forked, chosen)
                layer.keys = forked.stores[0].append(layer.keys, key, limit)
                layer.values = forked.stores[1].append(layer.values, value, limit)
                if layer.is_sliding:
                    layer.cumulative_length += 1


def chosen_slots(forked: Any, chosen: Tensor) -> list[Tensor]:
    """The keys and the values ``[B, heads, 1, D]`` that a shared layer got for rows ``chosen``."""
    return [new.index_select(0, chosen.to(new.device)) for new in forked.new]


def was_unpacked(fork: Any) -> bool:
    """Whether the attention that ran on a fork, as FlashAttention does, made it write out shared layers."""
    return any(
        packed.copied for layer in fork.layers if isinstance(layer, SharedLayer) for packed in layer.packs
    )


def was_copied(fork: Any) -> bool:
    """Whether any layer of a used fork had to copy its past for each sibling."""
    return was_unpacked(fork) or any(
        _bytes(layer) for layer in fork.layers if not isinstance(layer, SharedLayer)
    )
