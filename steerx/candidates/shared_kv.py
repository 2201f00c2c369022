"""Keys and values that K siblings share, dressed as the K separate copies a model expects.

The model sees a batch of ``B * K`` ordinary sequences, so its positions, masks and windows are right
without any knowledge of them here. Its cache hands it a `SharedKV`. The operations that attention is
known to use run on the one stored prefix; any other operation gets the real copies. So a model that
does something unforeseen is slower, never wrong.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from steerx.ops.attention import allowed_slots, attend_to_slots, sibling_attention

_ALL = slice(None)


@dataclass(eq=False)
class Packed:
    """``[B, heads, L + K, D]``: the prefix's L slots, then one slot for each of K siblings."""

    data: Tensor
    siblings: int
    masks: dict[Any, Any]  # what `attend` has built in this forward; all layers have the same dict
    order: Tensor | None = None  # [L]: the slot of each of the prefix's tokens, if they are not in order
    copied: bool = False  # whether the model made us write out the K copies

    @property
    def length(self) -> int:
        return self.data.shape[2] - self.siblings

    def by_token(self, by_slot: Tensor, axis: int) -> Tensor:
        return by_slot if self.order is None else by_slot.index_select(axis, self.order)

    def by_slot(self, by_token: Tensor) -> Tensor:
        """The inverse of `by_token`, on the last axis."""
        if self.order is None:
            return by_token
        return by_token.new_empty(by_token.shape).index_copy_(-1, self.order, by_token)

    def unpacked(self) -> Tensor:
        """``[B * K, heads, L + 1, D]``"""
        prefix, own = self.data.split([self.length, self.siblings], dim=2)
        prefix = self.by_token(prefix, 2)[:, None].expand(-1, self.siblings, -1, -1, -1)
        return torch.cat([prefix, own.transpose(1, 2)[..., None, :]], dim=3).flatten(0, 1)


class SharedKV(Tensor):
    """``packed.unpacked()``, perhaps with its heads repeated or its last two axes swapped, not computed."""

    packed: Packed
    transposed: bool
    copy: Tensor | None = None

    @staticmethod
    def of(packed: Packed, shape: Any = None, transposed: bool = False) -> SharedKV:
        data = packed.data
        shape = shape or (data.shape[0] * packed.siblings, data.shape[1], packed.length + 1, data.shape[3])
        made = Tensor._make_wrapper_subclass(SharedKV, shape, dtype=data.dtype, device=data.device)
        made.packed, made.transposed = packed, transposed
        return made

    def dense(self) -> Tensor:
        if self.copy is None:  # kept, so that a write to it lasts
            self.packed.copied = True
            copy, shape = self.packed.unpacked(), self.shape
            repeats = shape[1:-2].numel() // copy.shape[1]
            copy = copy if repeats == 1 else copy.repeat_interleave(repeats, dim=1)
            self.copy = (copy.mT if self.transposed else copy).reshape(shape).contiguous()
        return self.copy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            return _call(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(SharedKV, SharedKV.dense, (args, kwargs or {}))
        return func(*args, **kwargs)


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    shortcut = _SHORTCUTS.get(func)
    if shortcut and all(arg.copy is None for arg in args if isinstance(arg, SharedKV)):
        result = shortcut(*args, **kwargs)
        if result is not None:
            return result
    return func(*args, **kwargs)


# Each shortcut returns None for a call that it does not recognise.


def _is_plain(x: Any) -> bool:
    return isinstance(x, SharedKV) and x.ndim == 4 and not x.transposed


def _add_group_axis(x: SharedKV, index: Any) -> Tensor | None:
    """The first of repeat_kv's three steps."""
    basic = isinstance(index, tuple) and all(part is None or isinstance(part, slice) for part in index)
    if _is_plain(x) and basic and index == (_ALL, _ALL, None, _ALL, _ALL):
        return SharedKV.of(x.packed, (*x.shape[:2], 1, *x.shape[2:]))
    return None


def _expand_groups(x: SharedKV, *shape: Any, **kwargs: Any) -> Tensor | None:
    if x.ndim == len(shape) == 5 and (*shape[:2], 1, *shape[3:]) == x.shape and shape[2] > 0:
        return SharedKV.of(x.packed, shape)
    return None


def _merge_groups(x: SharedKV, *shape: Any, **kwargs: Any) -> Tensor | None:
    if isinstance(x, SharedKV) and x.ndim == 5:
        batch, heads, groups, length, width = x.shape
        if shape == (batch, heads * groups, length, width):
            return SharedKV.of(x.packed, shape)
    return None


def _transpose(x: SharedKV, *axes: int, **kwargs: Any) -> Tensor | None:
    if _is_plain(x) and {axis % 4 for axis in axes} == {2, 3}:
        return SharedKV.of(x.packed, (*x.shape[:2], x.shape[3], x.shape[2]), transposed=True)
    return None


def _matmul(left: Tensor, right: Any = None, **kwargs: Any) -> Tensor | None:
    """Eager attention's two products: ``query @ keys.mT`` and ``weights @ values``."""
    if kwargs or isinstance(left, SharedKV) or not isinstance(right, SharedKV) or right.ndim != 4:
        return None
    if left.shape != (*right.shape[:2], 1, right.shape[2]):
        return None
    packed = right.packed
    batch, heads = packed.data.shape[:2]
    siblings = packed.siblings
    prefix, own = packed.data.split([packed.length, siblings], dim=2)
    own = own[:, :, :, None]  # [B, heads, K, 1, D]
    rows = left.reshape(batch, siblings, heads, -1, left.shape[-1]).transpose(1, 2)  # [B, heads, K, group, *]
    if right.transposed:
        to_prefix = (rows.flatten(2, 3) @ prefix.mT).unflatten(2, rows.shape[2:4])
        product = torch.cat([packed.by_token(to_prefix, -1), rows @ own.mT], dim=-1)
    else:
        product = (packed.by_slot(rows[..., :-1]).flatten(2, 3) @ prefix).unflatten(2, rows.shape[2:4])
        product = product.addcmul(rows[..., -1:], own)
    return product.transpose(1, 2).reshape(*left.shape[:3], -1)


def _attention(
    query: Tensor,
    key: Any,
    value: Any,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if dropout_p or is_causal or not (_is_plain(key) and _is_plain(value)):
        return None
    if (
        query.ndim != 4
        or key.packed.data.shape[:3] != value.packed.data.shape[:3]
        or query.shape[1] % key.shape[1]
    ):
        return None
    if attn_mask is not None:
        if attn_mask.dtype != torch.bool or attn_mask.ndim != 4:
            return None
        if any(attn_mask.shape[axis] > 1 and attn_mask.stride(axis) for axis in (1, 2)):
            return None
    return attend(query, key.packed, value.packed, attn_mask, scale)


def attend(query: Tensor, key: Packed, value: Packed, mask: Tensor | None, scale: float | None) -> Tensor:
    """Attention of ``query [B * K, heads, n, D]`` under a bool mask that is the same for heads and n."""
    keys, values = key.data, value.data
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, keys, values = query.to(dtype), keys.to(dtype), values.to(dtype)
    rows, width = (len(keys), key.siblings), query.shape[-1]
    # Grouped heads arrive on the head axis or folded into the query axis; in both they are adjacent.
    grouped, scale = query.reshape(*rows, -1, width), width**-0.5 if scale is None else scale

    def visible() -> Tensor | None:
        if mask is None:
            return None
        return key.by_slot(mask[:, 0, 0, :-1]).expand(len(query), -1).unflatten(0, rows)

    if query.is_cpu:
        output = sibling_attention(grouped, keys, values, visible(), scale)
    else:  # each operation is a launch, so the mask is built once for all the layers that are alike
        source = None if mask is None else (mask.data_ptr(), mask.shape, mask.stride())
        kind = source, grouped.shape[2], keys.shape[:3], keys.device
        if kind not in key.masks:
            key.masks[kind] = mask, allowed_slots(grouped, keys, visible())  # the mask keeps its address
        output = attend_to_slots(grouped, keys, values, key.masks[kind][1], scale)
    return output.reshape(*query.shape[:3], -1)


_SHORTCUTS: dict[Any, Callable[..., Tensor | None]] = {
    Tensor.__getitem__: _add_group_axis,
    Tensor.expand: _expand_groups,
    Tensor.reshape: _merge_groups,
    Tensor.transpose: _transpose,
    Tensor.matmul: _matmul,
    Tensor.__matmul__: _matmul,
    torch.matmul: _matmul,
    torch.nn.functional.scaled_dot_product_attention: _attention,
}
