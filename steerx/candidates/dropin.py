"""Giving a processor its session, whoever calls it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from steerx.candidates.caller import Caller, find_caller
from steerx.candidates.current import give_states
from steerx.candidates.prefix import Prefix
from steerx.candidates.rows import find_rows
from steerx.candidates.session import EARLIER_TEXT, Session, driven
from steerx.hf import last_states
from steerx.hf.caches import forkable_cache
from steerx.hf.intercept import Handler, Interception
from steerx.hf.parallel import sample_in_step
from steerx.hf.staleness import block_hooks
from steerx.hf.structure import TextStack, text_stack

_calls: dict[int, _GenerateSession] = {}  # by the id of the call's own generation config
_alone = threading.local()  # .sessions: {processor: Session}


def session_for(processor: Any, input_ids: Tensor) -> Session:
    """The session of the generation that ``input_ids`` belongs to, moved on to this step."""
    session = driven.get()
    if session is not None and _same(session.input_ids, input_ids):
        return session
    caller = find_caller()
    if caller is None:
        return session_alone(processor, input_ids, None)
    if caller.model.config.is_encoder_decoder:  # a decoder's ids are not padded
        return session_alone(processor, input_ids, torch.ones_like(input_ids), by_hand=False)
    config = caller.config
    if id(config) not in _calls:
        _calls[id(config)] = _GenerateSession(caller)
        # generate copies its config, so the copy lives as long as the call does.
        weakref.finalize(config, _end, id(config))
    call = _calls[id(config)]
    return (
        call
        if call.join(caller, input_ids)
        else session_alone(processor, input_ids, call.masks_of(input_ids), by_hand=False)
    )


def session_alone(
    processor: Any, input_ids: Tensor, attention_mask: Tensor | None, by_hand: bool = True
) -> Session:
    """The session of a processor called by hand. It lasts while each call repeats or extends the last."""
    sessions = vars(_alone).setdefault("sessions", weakref.WeakKeyDictionary())
    session: Session | None = sessions.get(processor)
    if session is None or not _extends(input_ids, session.input_ids):
        session = sessions[processor] = Session(input_ids.shape[1])
    elif input_ids.shape[1] == session.input_ids.shape[1]:  # asked again, perhaps of a changed model
        session = sessions[processor] = Session(session.prompt_length)
    session.by_hand = by_hand
    session.begin_step(input_ids.clone(), attention_mask)
    return session


def _end(key: int) -> None:
    _calls.pop(key).withdraw()


def _same(known: Any, input_ids: Tensor) -> bool:
    return known is input_ids or (
        known is not None and known.device == input_ids.device and known.equal(input_ids)
    )


def _matches(rows: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each row begins with some row of ``known``, and with which."""
    return find_rows(rows[:, : known.shape[1]], known)


def _extends(input_ids: Tensor, last: Tensor) -> bool:
    return input_ids.shape[1] - last.shape[1] in (0, 1) and bool(_matches(input_ids, last)[0].all())


def beyond_text(kwargs: Mapping[str, Any], prompt: Tensor, config: Any) -> list[str]:
    """The inputs in generate's ``model_kwargs`` that a reading of the token ids would miss."""
    names = [
        name
        for name, value in kwargs.items()
        if isinstance(value, Tensor | Mapping)
        and len(value)
        and name not in ("attention_mask", "position_ids")
    ]
    mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
    if mask is None:  # generate drops a mask of ones, and keeps its length
        mask = prompt.new_ones(len(prompt), getattr(config, "_mask_length", prompt.shape[1]))
    if mask.shape != prompt.shape:
        return names or [EARLIER_TEXT]
    if positions is not None:
        usual = mask.to(positions.device).cumsum(dim=1) - 1
        if positions.shape[-1] != usual.shape[1] or ((positions != usual) & (mask.to(usual) != 0)).any():
            names.append("position_ids")
    return names


def prompt_count(rows: Tensor, config: Any) -> int:
    """How many prompts generate has expanded into these rows."""
    return len(rows) // int(max(config.num_beams or 1, config.num_return_sequences or 1))


def text_mask(kwargs: Mapping[str, Any], input_ids: Tensor) -> Tensor | None:
    """The part of a loop's mask that covers ``input_ids``. Its last column is the next token's."""
    mask = kwargs.get("attention_mask")
    return None if mask is None else mask[:, mask.shape[1] - 1 - input_ids.shape[1] : -1]


class _GenerateSession(Session):
    """A session in one of transformers' own loops, on that loop's cache."""

    def __init__(self, caller: Caller) -> None:
        self._prompt, self._prompt_mask = caller.prompt, caller.kwargs.get("attention_mask")
        super().__init__(self._prompt.shape[1], caller.processors, caller.model)
        config, self.prompts = caller.config, prompt_count(caller.prompt, caller.config)
        self.beyond_text = beyond_text(caller.kwargs, self._prompt, config)
        self._key = id(config)
        if config.do_sample:
            sample_in_step(self.model)
        # Beams reorder the cache behind our back, and the candidates' forward records no layer outputs.
        self._hands_over = (config.num_beams or 1) == 1 and not (
            config.output_attentions or config.output_hidden_states
        )
        self._loop_kwargs: Mapping[str, Any] | None = None
        self._borrowed: Prefix | None = None
        self._interception = Interception(shared=True)  # its handler knows the call by its cache

    def withdraw(self) -> None:
        self._interception.remove()

    def join(self, caller: Caller, input_ids: Tensor) -> bool:
        """Move to the step of ``input_ids``. False if they are not this call's rows."""
        if caller.loop_kwargs is not None and _same(caller.loop_ids, input_ids):
            if self.input_ids is not caller.loop_ids:  # not a second processor in the same step
                self.begin_step(caller.loop_ids, text_mask(caller.loop_kwargs, input_ids))
                self._loop_kwargs, self.prefix = caller.loop_kwargs, None
                give_states(self, last_states.recall(forkable_cache(caller.loop_kwargs)))
            return True
        if not _same(self._prompt, input_ids[:, : self.prompt_length]):
            return False
        self.begin_step(input_ids, self._padded(self._prompt_mask, input_ids))
        self._loop_kwargs = self.prefix = None
        return True

    def masks_of(self, input_ids: Tensor) -> Tensor | None:
        """The padding of rows that come in another order or number, as from a wrapping processor."""
        if self.beyond_text or input_ids.shape[1] < self.prompt_length:
            return None
        found, index = _matches(input_ids, self._prompt)
        mask = torch.ones_like(self._prompt) if self._prompt_mask is None else self._prompt_mask
        return self._padded(mask.to(index.device)[index], input_ids) if found.all() else None

    def _padded(self, mask: Tensor | None, input_ids: Tensor) -> Tensor | None:
        if mask is None:
            return None
        mask = mask[:, mask.shape[1] - self.prompt_length :]
        return torch.nn.functional.pad(mask, (0, input_ids.shape[1] - self.prompt_length), value=1)

    def _prefix_of(self, stack: TextStack, text: Tensor, mask: Tensor) -> Prefix | None:
        # Borrowed only now, so that a value which never asks for states costs the loop nothing.
        if stack.model is self.model and self._loop_kwargs is not None and self.cacheable(stack):
            kwargs, self._loop_kwargs = self._loop_kwargs, None
            self._borrow(kwargs)
        return super()._prefix_of(stack, text, mask)

    def _borrow(self, kwargs: Mapping[str, Any]) -> None:
        self.withdraw()
        cache = forkable_cache(kwargs) if kwargs.get("use_cache") else None
        if cache is None:
            return
        if self._borrowed is None or self._borrowed.cache.cache is not cache:
            self._borrowed = Prefix(text_stack(self.model), cache)
        if self._borrowed.expect(self.input_ids, kwargs):
            self.prefix = self._borrowed
            if self._hands_over:
                _hand_over(self.prefix, self._key, self._interception)


def _hand_over(prefix: Prefix, key: int, interception: Interception) -> None:
    """Answer the loop's next forward from the candidates' one, which has already computed its token."""
    hooks = block_hooks(prefix.stack.blocks)

    def forward(proceed: Handler, /, *args: Any, **kwargs: Any) -> Any:
        if forkable_cache(kwargs) is not prefix.cache.cache:  # a fork, or someone else's call
            if key not in _calls:  # the call's own end was interrupted
                interception.remove()
            return proceed(*args, **kwargs)
        interception.remove()
        caller = find_caller()  # a traceback can keep this handler alive into another call
        same_call = caller is not None and id(caller.config) == key
        if args or not same_call or kwargs.keys() != {*prefix.inputs, "return_dict"}:
            return proceed(*args, **kwargs)
        if block_hooks(prefix.stack.blocks) != hooks:
            prefix.tried = None
        prefix.inputs = {name: kwargs[name] for name in prefix.inputs}
        return prefix.head(*prefix.advance(kwargs["input_ids"][:, 0]), call=proceed)

    interception.add([(prefix.stack.model, forward)])
