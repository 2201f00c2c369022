"""Models whose weights are spread over several processes, which must all run the same forwards."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from steerx._support import ranks
from steerx.hf.structure import unwrapped


def model_group(model: Any) -> Any:
    """The ranks that compute each of the model's forwards under tensor parallelism, or None."""
    inner = unwrapped(model)
    if (inner.tp_size or 1) == 1:
        return None
    mesh = inner._device_mesh
    return mesh.get_group() if mesh.ndim == 1 else mesh.get_group("tp")


def check_replicas(model: Any, group: Any) -> None:
    """Raise unless each rank of ``group`` can run the model on inputs of its own."""
    mesh = unwrapped(model)._device_mesh if ranks.place(group)[1] > 1 else None
    if mesh is not None and len({*mesh.mesh.flatten().tolist()} & {*dist.get_process_group_ranks(group)}) > 1:
        raise ValueError(
            "group: these ranks each hold a part of one model, so they cannot share out its inputs; "
            "leave out group"
        )


def common_seed(model: Any, seed: int | None) -> int | None:
    """The seed of the model's first rank. Without one, the ranks take its random state."""
    if seed is None:
        sample_in_step(model)
    return ranks.broadcast(seed, model_group(model))


def sample_in_step(model: Any) -> None:
    """Give the model's ranks the first one's random state. Other draws would mix up different texts."""
    group = model_group(model)
    if group is None:
        return
    device = unwrapped(model).device
    if device.type == "cpu":
        torch.set_rng_state(ranks.broadcast(torch.get_rng_state(), group))
    else:
        module = torch.get_device_module(device)
        module.set_rng_state(ranks.broadcast(module.get_rng_state(device), group), device)


def is_sharded(weight: object) -> bool:
    return hasattr(weight, "full_tensor")  # a DTensor, whose module is slow to import


def whole(weight: Any) -> Tensor:
    """The weight with all of its shards. Every rank that holds one must ask."""
    return weight.full_tensor() if is_sharded(weight) else weight
