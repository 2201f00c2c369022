"""Reading hidden states from a forward pass that stops as soon as it has them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from steerx._support.cleanup import contained
from steerx.hf.intercept import Handler
from steerx.hf.structure import Site, TextStack, evaluating, text_stack

FINAL_NORM = Site("final_norm")


class _EnoughError(Exception):
    """Unwinds a forward pass whose remainder nobody needs."""


@contained
def run_until(stack: TextStack, sites: Collection[Site], inputs: Mapping[str, Any]) -> dict[Site, Any]:
    """Run the model on ``inputs`` until every site is seen. `hidden` reads the results.

    The state of a block that carries several residual streams is their mean.
    """
    seen: dict[Site, Any] = {}

    def record(site: Site, value: Any) -> None:
        if isinstance(value, Tensor) and value.ndim == 4:
            value = value.mean(dim=stack.stream_axis)
        if hidden(value).ndim != 3:
            raise ValueError(
                f"model: its states at {site} have shape {list(hidden(value).shape)}, not [batch, tokens, "
                "hidden]"
            )
        seen[site] = value
        if len(seen) == len(sites):
            raise _EnoughError

    def watch(site: Site, proceed: Handler, /, *args: Any, **kwargs: Any) -> Any:
        if site.kind == "block_input":
            record(site, (args[0] if args else kwargs["hidden_states"]).clone())
            return proceed(*args, **kwargs)
        output = proceed(*args, **kwargs)
        # Later layers may add to a block's states in place.
        record(site, output if site.block is None else hidden(output).clone())
        return output

    with (
        stack.running((stack.module_at(site), partial(watch, site)) for site in sites),
        suppress(_EnoughError),
    ):
        stack.model(**inputs)
    if len(seen) < len(sites):
        raise ValueError(f"model: {type(stack.model).__name__} never ran {set(sites) - set(seen)}")
    return seen


def with_hidden(output: Any, states: Tensor, **fields: Any) -> Any:
    """A copy of a decoder's output with other hidden states, and other ``fields``."""
    return dataclasses.replace(output, **{dataclasses.fields(output)[0].name: states}, **fields)


def hidden(output: Any) -> Tensor:
    """The hidden states in a module's output, which is a tensor or begins with one."""
    return output if isinstance(output, Tensor) else output[0]


def read_states(model: Any, input_ids: Tensor, attention_mask: Tensor, site: Site) -> Tensor:
    """The states ``[B, T, H]`` that each row would have alone, wherever its padding is."""
    return read_sites(model, input_ids, attention_mask, [site])[0]


def read_sites(model: Any, input_ids: Tensor, attention_mask: Tensor, sites: Sequence[Site]) -> Tensor:
    """`read_states` at several sites in one forward: ``[sites, B, T, H]``, on the first site's device."""
    stack = text_stack(model)
    # With the padding moved to the end, a causal model needs neither a mask nor position ids.
    order = torch.argsort((attention_mask == 0).to(stack.device, torch.uint8), dim=1, stable=True)
    inputs = {"input_ids": input_ids.to(stack.device).gather(1, order), "use_cache": False}
    with evaluating(stack.model):
        seen = run_until(stack, sites, inputs)
    device = hidden(seen[sites[0]]).device
    rows, columns = torch.arange(len(order), device=device)[:, None], order.argsort(dim=1).to(device)
    return torch.stack([hidden(seen.pop(site)).to(device)[rows, columns] for site in sites])
