"""The states, after the final norm, that gave a step's logits."""

from __future__ import annotations

import weakref

from torch import Tensor

from steerx._support.cleanup import contained
from steerx.candidates.session import Session
from steerx.hf import last_states
from steerx.hf.states import FINAL_NORM, read_states
from steerx.hf.structure import TextStack

_given: weakref.WeakKeyDictionary[Session, tuple[Tensor, Tensor | None]] = weakref.WeakKeyDictionary()


def give_states(session: Session, states: Tensor | None) -> None:
    """For a loop that has the generating model's states ``[B, H]``. They hold until its next step."""
    _given[session] = session.input_ids, states


@contained
def current_states(session: Session, stack: TextStack) -> Tensor:
    """``[B, H]``, at each text's last token. The text is read again only if no loop has kept them."""
    if stack.model is session.model:
        step, states = _given.get(session, (None, None))
        if step is session.input_ids and states is not None:
            return states
        if session.prefix and (states := last_states.recall(session.prefix.cache.cache)) is not None:
            return session.spread(states.to(session.input_ids.device))
    text, mask = session._text(stack, False)
    prefix = session._prefix_of(stack, text, mask)
    states = last_states.recall(prefix.cache.cache) if prefix else None
    if states is None:
        with session.forwarding(stack.model, (mask == 0).sum(dim=1)):  # it reads no padding
            states = read_states(stack.model, text, mask, FINAL_NORM)[:, -1]
    return session.spread(states.to(session.input_ids.device))
