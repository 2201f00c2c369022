"""Logits at each position of a known text, from one forward."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from steerx._support.cleanup import contained
from steerx.hf.linears import fast_linears
from steerx.hf.states import FINAL_NORM, hidden, run_until, with_hidden
from steerx.hf.structure import TextStack, evaluating

_MAX_ROWS = 512  # of logits at a time: all of them would take batch x length x vocabulary floats


def forced_logits(
    stack: TextStack, input_ids: Tensor, attention_mask: Tensor, count: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Logits ``[B, V]`` and final states ``[B, H]`` after the last ``count`` columns of left-padded texts."""
    limit, longest = stack.max_positions, int(attention_mask.sum(dim=1).max())
    if limit and not stack.extrapolates and longest > limit:
        raise ValueError(f"the text is longer than the model's {limit} positions")
    rescaled = longest - (stack.rescales_after or longest)
    if 0 < rescaled < count:  # generation reads the earlier columns before the change
        yield from forced_logits(
            stack, input_ids[:, :-rescaled], attention_mask[:, :-rescaled], count - rescaled
        )
        count = rescaled
    inputs = {"input_ids": input_ids, "use_cache": False, **stack.masked(attention_mask)}
    linears = fast_linears(stack.model)

    @contained
    def final_output() -> Any:
        with evaluating(stack.model), stack.running(linears):
            return run_until(stack, [FINAL_NORM], inputs)[FINAL_NORM]

    @contained
    def logits_of(states: Tensor) -> Tensor:
        part = with_hidden(output, states)
        with stack.running([(stack.decoder, lambda *args, **kwargs: part), *linears]):
            return stack.model(input_ids=input_ids[:, -states.shape[1] :], return_dict=True).logits

    output = final_output()
    for states in hidden(output)[:, -count:].split(max(1, _MAX_ROWS // len(input_ids)), dim=1):
        yield from zip(logits_of(states).unbind(dim=1), states.unbind(dim=1), strict=True)
