"""The SAE ops in plain PyTorch: the definition that the kernels must match, and what other devices run.

Arguments are those of the registered ops, already checked.
"""

import torch
from torch import Tensor

from steerx.ops.reference import used_slots


def sae_encode(
    products: Tensor,
    scales: Tensor | None,
    biases: Tensor | None,
    thresholds: Tensor | None,
    labels: Tensor | None,
    capacity: int,
) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = products.shape
    pre = products.float()
    pre = pre if scales is None else pre * scales.float()
    pre = pre if biases is None else pre + biases.float()
    active = pre > 0 if thresholds is None else (pre > 0) & (pre > thresholds.float())
    if labels is None:
        labels = torch.arange(width, device=pre.device).expand(rows, width)

    # Whatever is inactive or does not fit goes to a spare last slot.
    slots = torch.where(active, active.cumsum(1) - 1, capacity).clamp(max=capacity)
    ids = labels.new_full((rows, capacity + 1), -1).scatter(1, slots, labels)
    values = pre.new_zeros(rows, capacity + 1).scatter(1, slots, pre)
    return _first(ids, capacity), _first(values, capacity), active.sum(1, dtype=torch.int32)


def sae_decode(ids: Tensor, values: Tensor, counts: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    used = used_slots(ids, counts) & (ids < len(weight))
    out = weight.new_zeros(len(ids), weight.shape[1], dtype=torch.float32)
    for slot in range(ids.shape[1] if len(weight) else 0):
        rows = weight[torch.where(used[:, slot], ids[:, slot], 0)].float()
        out += torch.where(used[:, slot, None], values[:, slot, None].float() * rows, 0.0)
    return (out if bias is None else out + bias.float()).to(weight.dtype)


def to_dense(ids: Tensor, values: Tensor, counts: Tensor, size: int) -> Tensor:
    used = used_slots(ids, counts) & (ids < size)
    dense = values.new_zeros(len(ids), size)
    return dense.scatter_add_(1, torch.where(used, ids, 0).long(), torch.where(used, values, 0.0))


def _first(slots: Tensor, count: int) -> Tensor:
    return slots[:, :count].clone(memory_format=torch.contiguous_format)
