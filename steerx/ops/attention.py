"""Attention for candidate tokens that share one prefix."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from steerx.ops import checks, trials
from steerx.ops.backends import backend_for
from steerx.ops.fields import DTYPE_CODES, strided
from steerx.ops.linear import check_devices, is_plain
from steerx.ops.rule import real_number
from steerx.ops.trials import Launch, numbers


def sibling_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """Attend each of K sibling queries to the L prefix slots and to its own slot. For inference only.

        slots = [slot for slot in range(L) if mask[b, k, slot]] + [L + k]
        out[b, k, h] = softmax(scale * keys[b, g, slots] @ query[b, k, h]) @ values[b, g, slots]

    where g = h // (Hq / Hkv). Hidden slots must hold finite numbers, as for PyTorch's attention.

    Grouped heads are never repeated, and the prefix is read once for up to 96 queries that share a head.
    Blocks of 128 slots that the mask hides from all of them are skipped. On other devices than the CPU it is
    one call of `scaled_dot_product_attention`, with no host sync.

    Args:
        query: [B, K, Hq, D]
        keys: [B, Hkv, L + K, D]
        values: [B, Hkv, L + K, Dv]
        mask: bool [B, K, L], True to attend; None attends to the whole prefix.

    Returns a contiguous [B, K, Hq, Dv].
    """
    scale = real_number("scale", scale)
    plain = is_plain(query) and is_plain(keys) and is_plain(values) and (mask is None or is_plain(mask))
    if not plain:
        check_devices(query=query, keys=keys, values=values, mask=query if mask is None else mask)
    launch = plain and backend_for(query).launch
    if launch and query.dtype in DTYPE_CODES and query.numel() and values.numel():
        return _kernel(launch, query, keys, values, mask, scale)
    _sizes(query, keys, values, mask)
    return _definition(query, keys, values, mask, scale)


def _kernel(
    launch: Launch, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    sizes = batch, siblings, kv_heads, group, _, _, value_size = _sizes(query, keys, values, mask)
    dtype = DTYPE_CODES[query.dtype]
    query, query_strides = strided(query)
    keys, key_strides = strided(keys)
    values, value_strides = strided(values)
    mask, mask_strides = (None, (0, 0)) if mask is None else strided(mask)
    out = query.new_empty(batch, siblings, kv_heads * group, value_size)
    strides = *query_strides, *key_strides, *value_strides, *mask_strides
    launch("sibling_attention", (query, keys, values, mask, out, dtype, *sizes, scale, *strides))
    return out


def _definition(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    return attend_to_slots(query, keys, values, allowed_slots(query, keys, mask), scale)


def allowed_slots(query: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor | None:
    """``[B or 1, 1, group * K, L + K]``. It depends on no content but the mask's, so layers can share it."""
    siblings, group = query.shape[1], query.shape[2] // keys.shape[1]
    if mask is None and siblings <= 1:
        return None
    own = torch.eye(siblings, dtype=torch.bool, device=query.device)
    shared = own.new_ones(1, siblings, keys.shape[2] - siblings) if mask is None else mask
    return torch.cat([shared, own.expand(len(shared), -1, -1)], dim=2)[:, None].repeat(1, 1, group, 1)


@torch.no_grad()
def attend_to_slots(
    query: Tensor, keys: Tensor, values: Tensor, allowed: Tensor | None, scale: float
) -> Tensor:
    """One fused attention call, with a group's heads as more queries so that no key or value is repeated."""
    batch, siblings, heads, key_size = query.shape
    _, kv_heads, _, value_size = values.shape
    group = heads // kv_heads
    folded = query.transpose(1, 2).reshape(batch, kv_heads, group * siblings, key_size)
    out = torch.nn.functional.scaled_dot_product_attention(folded, keys, values, allowed, scale=scale)
    out = out.unflatten(2, (group, siblings)).permute(0, 3, 1, 2, 4)
    return out.reshape(batch, siblings, heads, value_size).contiguous()


def _sizes(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> tuple[int, ...]:
    """Check shapes and dtypes, and return the sizes in the order of AttentionArgs."""
    for name, tensor in ("query", query), ("keys", keys), ("values", values):
        if tensor.dim() != 4:
            raise ValueError(f"{name} must have 4 dimensions, got shape {list(tensor.shape)}")
        if tensor.dtype is not query.dtype:
            raise TypeError(f"{name} must have the query's dtype {query.dtype}, got {tensor.dtype}")
    checks.dtype("query", query, checks.FLOAT_DTYPES)
    batch, siblings, heads, key_size = query.shape
    key_batch, kv_heads, slots, size = keys.shape
    *value_slots, value_size = values.shape
    if key_batch != batch or size != key_size or slots < siblings:
        raise ValueError(
            f"keys must have shape [{batch}, heads, {siblings} or more, {key_size}], got {list(keys.shape)}"
        )
    if not kv_heads or heads % kv_heads:
        raise ValueError(f"query's {heads} heads must be a multiple of the {kv_heads} heads of keys")
    if value_slots != [batch, kv_heads, slots]:
        raise ValueError(
            f"values must have shape [{batch}, {kv_heads}, {slots}, size], got {list(values.shape)}"
        )
    if mask is not None:
        checks.operand("mask", mask, (batch, siblings, slots - siblings), (torch.bool,), query.device)
    return batch, siblings, kv_heads, heads // kv_heads, slots - siblings, key_size, value_size


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    keys, values = numbers(1, 2, 23, 19, dtype=dtype), numbers(1, 2, 23, 18, dtype=dtype)
    yield numbers(1, 3, 4, 19, dtype=dtype), keys, values, None, 0.05


trials.add("sibling_attention", _kernel, trials.in_float32(_definition), _samples)
