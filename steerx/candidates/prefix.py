"""A batch of texts that a model has read, and the forward that tries K next tokens on each."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from steerx._support.cleanup import contained
from steerx.candidates.cache import ForkableCache
from steerx.hf import last_states
from steerx.hf.caches import cache_argument, cache_name, forkable_cache, new_cache
from steerx.hf.linears import fast_linears
from steerx.hf.states import FINAL_NORM, hidden, run_until, with_hidden
from steerx.hf.structure import Site, TextStack


@dataclass(frozen=True, eq=False)
class Branches:
    """What one forward over tokens ``ids [B, K]`` left behind."""

    ids: Tensor
    outputs: dict[Site, Any]  # for B * K rows of one token
    fork: Any

    def states(self, site: Site) -> Tensor:
        """``[B, K, H]``"""
        return hidden(self.outputs[site]).reshape(*self.ids.shape, -1)

    def find(self, tokens: Tensor, parents: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Whether each of ``tokens [n, m]`` was tried on its parent row, and as which row of the forward."""
        device = self.ids.device
        parents = torch.arange(len(tokens), device=device) if parents is None else parents.to(device)
        found, slots = (tokens.to(device)[:, :, None] == self.ids[parents][:, None, :]).max(dim=-1)
        return found, slots + parents[:, None] * self.ids.shape[1]


class Prefix:
    """A model with a filled cache, ready for one more token in each row."""

    def __init__(self, stack: TextStack, cache: Any, fast: bool = True) -> None:
        """``fast`` is False where the caller has installed `fast_linears` for all steps."""
        self.stack = stack
        self.cache = ForkableCache(cache)
        self.linears = fast_linears(stack.model) if fast else []
        self.inputs: dict[str, Any] = {}  # the forward's arguments for the next token
        self.tried: Branches | None = None  # this step's forward, for `advance` and for other values

    def expect(self, input_ids: Tensor, kwargs: Mapping[str, Any]) -> bool:
        """Start a step, given the tokens so far and generate's ``model_kwargs`` for the next one.

        False if the model will not use this cache for it, as when it changes its rotary scale.
        """
        model, self.tried = self.stack.model, None
        with_next = torch.nn.functional.pad(input_ids, (0, 1))
        self.inputs = _prepare(model, with_next, next_sequence_length=1, **kwargs)
        return forkable_cache(self.inputs) is self.cache.cache and self.inputs["input_ids"].shape[1] == 1

    @contained
    def branch(self, ids: Tensor, sites: Collection[Site] = ()) -> Branches:
        """Run each of ``ids [B, K]`` as its row's next token. The cache keeps its contents."""
        batch, siblings = ids.shape
        parents = torch.arange(batch * siblings, device=ids.device) // siblings
        fork = self.cache.fork(parents, siblings)
        inputs = take_rows(self.inputs, parents, batch) if siblings > 1 else dict(self.inputs)
        inputs["input_ids"] = ids.reshape(-1, 1).to(self.inputs["input_ids"].device)
        inputs[cache_name(inputs) or ""] = fork
        with self.stack.running(self.linears):
            return Branches(ids, run_until(self.stack, {*sites, FINAL_NORM}, inputs), fork)

    def advance(
        self, tokens: Tensor, parents: Tensor | None = None, all_tried: bool | None = None
    ) -> tuple[Branches, Tensor]:
        """Continue rows ``parents`` (all by default) with ``tokens``. Gives the arguments of `head`.

        No forward runs if every token was tried. A caller who knows that saves a sync by ``all_tried``.
        """
        branches, self.tried = self.tried, None
        if parents is not None:
            self.cache.cache.reorder_cache(parents)
            self.inputs = take_rows(self.inputs, parents, len(self.inputs["input_ids"]))
        if branches is not None:
            found, chosen = branches.find(tokens[:, None], parents)
        if branches is None or not (found.all() if all_tried is None else all_tried):
            branches = self.branch(tokens[:, None])
            chosen = torch.arange(len(tokens), device=tokens.device)
        self.cache.keep(branches.fork, chosen.flatten())
        states = branches.states(FINAL_NORM).flatten(0, 1)
        last_states.note(self.cache.cache, states.index_select(0, chosen.flatten().to(states.device)))
        return branches, chosen.flatten()

    @contained
    def head(self, branches: Branches, chosen: Tensor, call: Any = None) -> Any:
        """The model's output for rows ``chosen``: its own forward, with the decoder's result filled in.

        So whatever a model does after its last norm, such as capping or scaling logits, is its own code.
        """
        output = branches.outputs[FINAL_NORM]
        states = hidden(output)
        cache = {name: self.cache.cache} if (name := cache_name(output)) else {}
        output = with_hidden(output, states.index_select(0, chosen.to(states.device)), **cache)
        tokens = branches.ids.reshape(-1, 1).index_select(0, chosen).to(self.inputs["input_ids"].device)
        after_decoder = [(module, run) for module, run in self.linears if module is self.stack.head]
        with self.stack.running([(self.stack.decoder, lambda *args, **kwargs: output), *after_decoder]):
            return (call or self.stack.model)(**{**self.inputs, "input_ids": tokens}, return_dict=True)


def _prepare(model: Any, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
    if isinstance(model, GenerationMixin):
        return dict(model.prepare_inputs_for_generation(input_ids, **kwargs))
    return dict(GenerationMixin.prepare_inputs_for_generation(model, input_ids, **kwargs))


def take_rows(kwargs: Mapping[str, Any], index: Tensor, batch: int) -> dict[str, Any]:
    """Rows ``index`` of every argument that has one entry for each of ``batch`` rows."""

    def take(name: str, value: Any) -> Any:
        if type(value) is dict:  # one mask for each kind of layer
            return take_rows(value, index, batch)
        if not isinstance(value, Tensor) or value.ndim == 0:
            return value
        axis = 1 if name == "position_ids" and value.ndim == 3 else 0  # multimodal rotary: [axes, B, T]
        return value.index_select(axis, index.to(value.device)) if value.shape[axis] == batch else value

    return {name: take(name, value) for name, value in kwargs.items()}


def text_kwargs(stack: TextStack, attention_mask: Tensor, cache: Any) -> dict[str, Any]:
    """``model_kwargs`` for plain text under ``attention_mask``, as generate would make them."""
    return {"use_cache": True, **stack.masked(attention_mask), cache_argument(stack) or "": cache}


@contained
def prefill(stack: TextStack, input_ids: Tensor, attention_mask: Tensor) -> Prefix:
    """Read left-padded texts into a new cache."""
    kwargs = text_kwargs(stack, attention_mask, new_cache(stack))
    inputs = _prepare(stack.model, input_ids, is_first_iteration=True, **kwargs)
    with stack.running(fast_linears(stack.model)):
        cache = forkable_cache(run_until(stack, [FINAL_NORM], inputs)[FINAL_NORM])
    if cache is None:
        raise ValueError("its forward returns no DynamicCache")
    return Prefix(stack, cache)


def expect_text(prefix: Prefix, input_ids: Tensor, attention_mask: Tensor) -> bool:
    """`Prefix.expect` for a prefix from `prefill`."""
    with_next = torch.nn.functional.pad(attention_mask, (0, 1), value=1)
    return prefix.expect(input_ids, text_kwargs(prefix.stack, with_next, prefix.cache.cache))
