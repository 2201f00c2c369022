"""A prefix whose tensors keep their shapes and addresses, so that a CUDA graph can hold its step.

It is an ordinary left-padded batch of constant length: each new token pushes one pad out on the left.
The keys and values lie in a ring, so that only the new token's are written.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from steerx.candidates.cache import chosen_slots
from steerx.candidates.prefix import Branches, Prefix
from steerx.candidates.routes import Trial, trial
from steerx.decoding.generation import Generation
from steerx.hf.caches import cache_argument, new_cache
from steerx.hf.staleness import is_customised
from steerx.hooks.edits import applied, standing_in
from steerx.hooks.steering import Steering


def can_be_static(generation: Generation, max_length: int) -> bool:
    prefix = generation.session.prefix
    if prefix is None or generation.session.beyond_text:
        return False
    stack, positions = prefix.stack, generation.kwargs.get("position_ids")
    kinds = set(getattr(stack.config, "layer_types", None) or ())
    if (
        positions is None
        or positions.ndim != 2
        or trial(stack) != Trial("shared", pads_exactly=True)
        or not prefix.cache.is_all_attention()
        or not kinds <= {"full_attention", "sliding_attention"}
        or max_length > (stack.max_positions or max_length)
        or {weight.device for weight in stack.model.parameters()} != {generation.prompt.device}
        or any(is_customised(module) for module in stack.model.modules())
        or not all(steering.replayable for steering in applied(stack))
    ):
        return False
    # Ask whether the model would still use its cache at the full length.
    longest = generation.prompt.new_zeros(len(generation.prompt), max_length)
    return Prefix(stack, prefix.cache.cache).expect(longest, generation.kwargs)


def steering_key(steerings: Sequence[Steering]) -> list[Any]:
    """What captured edits depend on, apart from the numbers in their tensors."""
    return [
        (
            steering.positions,
            [(edit.block, edit.change) for edit in steering.edits],
            [(tensor.shape, tensor.dtype) for tensor in steering.tensors],
        )
        for steering in steerings
    ]


class StaticSteering:
    """Copies of applied edits. A graph reads these, so a new strength or vector needs no new capture."""

    def __init__(self, steerings: Sequence[Steering]) -> None:
        self._copies = [
            Steering(
                tuple(
                    replace(e, tensors=tuple(t.detach().clone() for t in e.tensors)) for e in steering.edits
                ),
                steering.strength.clone(),
                steering.positions,
            )
            for steering in steerings
        ]

    def capturing(self, steerings: Sequence[Steering]) -> AbstractContextManager[None]:
        """A block in which the hooks of ``steerings`` read the copies."""
        return standing_in(dict(zip(steerings, self._copies, strict=True)))

    def load(self, steerings: Sequence[Steering]) -> None:
        for copy, steering in zip(self._copies, steerings, strict=True):
            for target, source in zip(copy.tensors, steering.tensors, strict=True):
                target.copy_(source)


class StaticState:
    """The cache, mask and positions of ``length`` slots. It holds no reference to the model."""

    def __init__(self, prefix: Prefix, length: int) -> None:
        self.cache = new_cache(prefix.stack)
        for index, source in enumerate(prefix.cache.cache.layers):
            empty = (t.new_zeros(*t.shape[:2], length, t.shape[3]) for t in (source.keys, source.values))
            self.cache.update(*empty, index)  # a sliding layer keeps only its window
        batch, device = len(prefix.inputs["input_ids"]), prefix.stack.device
        sizes = {layer.keys.shape[2] for layer in self.cache.layers}
        self._orders = {size: torch.arange(size, device=device) for size in sizes}  # see `Packed`
        self.mask = torch.zeros(batch, length + 1, dtype=torch.bool, device=device)
        self.positions = torch.zeros(batch, 1, dtype=torch.long, device=device)

    def load(self, generation: Generation) -> None:
        """Take over from a prefill."""
        assert generation.session.prefix is not None
        for layer, source in zip(
            self.cache.layers, generation.session.prefix.cache.cache.layers, strict=True
        ):
            for target, tensor in ((layer.keys, source.keys), (layer.values, source.values)):
                target.zero_()[:, :, target.shape[2] - tensor.shape[2] :] = tensor
        for size, order in self._orders.items():
            order.copy_(torch.arange(size, device=order.device))
        mask = generation.session.attention_mask
        self.mask.zero_()[:, -1 - mask.shape[1] : -1] = mask
        self.mask[:, -1] = True
        self.positions.copy_(generation.kwargs["position_ids"][:, -1:])

    def expect(self, prefix: Prefix) -> None:
        """Start a step of a prefix on this cache."""
        for layer, stores in zip(self.cache.layers, prefix.cache.stores, strict=True):
            for store in stores:
                store.order = self._orders[layer.keys.shape[2]]
        kwargs = {"attention_mask": self.mask, "position_ids": self.positions, "use_cache": True}
        prefix.expect(self.positions, {**kwargs, cache_argument(prefix.stack) or "": self.cache})

    def keep(self, branches: Branches, chosen: Tensor, moves: Tensor) -> None:
        """Add rows ``chosen`` to the cache if the boolean scalar ``moves`` is True."""
        for layer, forked in zip(self.cache.layers, branches.fork.layers, strict=True):
            oldest = self._orders[layer.keys.shape[2]][:1]
            for tensor, new in zip((layer.keys, layer.values), chosen_slots(forked, chosen), strict=True):
                tensor.index_copy_(2, oldest, new.where(moves, tensor.index_select(2, oldest)))
        for size, order in self._orders.items():
            order.add_(moves).remainder_(size)
        self.mask[:, :-1] = self.mask[:, 1:].where(moves, self.mask[:, :-1])
        self.positions += moves
