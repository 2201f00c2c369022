"""Which prompt each row of a forward belongs to, and where in the forward that prompt ends."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from steerx._support.cleanup import setting
from steerx.hf.caches import cache_name, cached_length
from steerx.hooks.overflow import Overflow
from steerx.hooks.steering import Steering

_FAR = sys.maxsize // 2  # the length of a cache that is only known not to be empty


@dataclass(frozen=True, eq=False)
class Texts:
    """The texts behind the forwards of ``model`` (of any, if None) that steerx is about to run."""

    model: Any
    prompt_length: int
    ids: Tensor | None = None  # [rows, T], finished rows included. None: the forwards may be anyone's
    live: Tensor | None = None  # the rows that the forwards hold, each any number of times in turn
    skipped: int | Tensor = 0  # how many columns they leave out at the start of each
    prompts: int | None = None  # how many, if several rows may share one


_texts: ContextVar[Texts | None] = ContextVar("steerx_texts", default=None)


def placing(texts: Texts | None) -> AbstractContextManager[None]:
    """A block whose forwards are of ``texts``."""
    return setting(_texts, texts)


def placed(model: Any) -> Texts | None:
    texts = _texts.get()
    return texts if texts is not None and texts.model in (None, model) else None


@dataclass(frozen=True, eq=False)
class Forward:
    """What a call of a model's decoder reads."""

    rows: int
    tokens: int
    cache: Any
    past: int  # columns in the cache
    mask: Tensor | None  # [rows, past + tokens]
    ids: Tensor | None  # [rows, tokens]


class ForwardReader:
    """Makes a `Forward` of each call's arguments. It counts for caches that do not know their length."""

    def __init__(self) -> None:
        self._lengths: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def read(self, inputs: Mapping[str, Any], outer: Mapping[str, Any]) -> Forward:
        """``outer`` are the whole model's inputs, whose ids and mask may not reach the decoder as such."""
        if inputs.get("cu_seq_lens_q") is not None:
            raise ValueError(
                "packed sequences, as in continuous batching, have no rows or prompts to tell apart"
            )
        given = (inputs.get("inputs_embeds"), inputs.get("input_ids"))
        rows, tokens = next((tensor.shape[:2] for tensor in given if tensor is not None), (0, 0))
        cache = inputs.get(cache_name(inputs) or "")
        mask, ids = (_matrix(inputs.get(name), outer.get(name)) for name in ("attention_mask", "input_ids"))
        return Forward(rows, tokens, cache, 0 if cache is None else self._length(cache, tokens), mask, ids)

    def _length(self, cache: Any, tokens: int) -> int:
        past = cached_length(cache)
        if past is None:
            past = self._lengths.get(cache, _FAR) if cache.has_previous_state() else 0
            self._lengths[cache] = past + tokens
        return past


def named_inputs(args: Sequence[Any], kwargs: Mapping[str, Any], first: str = "input_ids") -> dict[str, Any]:
    return {**kwargs, first: args[0]} if args else dict(kwargs)


class Run:
    """One call of ``generate``, followed through the inputs that its loop prepares for each forward."""

    def __init__(self, arguments: Mapping[str, Any] | None) -> None:
        """``arguments`` are None for a call that began out of sight. Its first step then shows the prompt."""
        self.seen_whole = arguments is not None
        self.own_loop = arguments is not None and callable(arguments.get("custom_generate"))
        self.prompts: int | None = None
        self.columns = 0  # of the prompt, with any part that came as embeddings or in a cache
        self.prompt_ids = 0  # how many of them the loop holds as token ids
        self.ids: Tensor | None = None  # the loop's texts so far
        self.mask: Tensor | None = None
        self.cache: Any = None
        self.due: int | None = None  # the tokens of a forward that has been prepared, and not yet run
        self.overflow: Overflow | None = None
        self._in_prompt = False
        if arguments is not None:
            self.prompts = self._measure(arguments)
            if arguments.get("token_healing"):  # it tokenises the prompt anew
                self.columns = 0

    def _measure(self, inputs: Mapping[str, Any]) -> int | None:
        ids = _matrix(inputs.get("input_ids"), inputs.get("inputs"))
        parts = (ids, inputs.get("inputs_embeds"), inputs.get("attention_mask"))
        shapes = [part.shape for part in parts if isinstance(part, Tensor) and part.ndim > 1]
        self.columns = max((shape[1] for shape in shapes), default=0)
        self.prompt_ids = 0 if ids is None else ids.shape[1]
        return shapes[0][0] if shapes else None

    def continues(self, inputs: Mapping[str, Any]) -> bool:
        """Whether these arguments of ``prepare_inputs_for_generation`` are a further chunk of the prompt."""
        same_cache = self.cache is not None and self.cache is inputs.get(cache_name(inputs) or "")
        if self.seen_whole:
            return same_cache and self.ids is not None and self.ids.shape[1] < self.prompt_ids
        return self._in_prompt and same_cache and bool(inputs.get("is_first_iteration"))

    def step(self, inputs: Mapping[str, Any], prepared: Mapping[str, Any]) -> None:
        """Note the arguments and the result of ``prepare_inputs_for_generation``."""
        ids, chunk = inputs["input_ids"], self.continues(inputs)
        if not self.columns:
            self._measure(inputs)
        elif self.ids is not None:
            if not self.seen_whole and (chunk or ids.shape[1] - self.ids.shape[1] not in (0, 1)):
                raise ValueError(
                    "the prompt's end is unknown: model.generate was looked up before the with block began. "
                    "Call it inside the block, or use steerx.generate(model, ..., control=vector)"
                )
            ids = torch.cat([self.ids, ids], dim=1) if chunk else ids
        self.ids, self.mask = ids, _matrix(inputs.get("attention_mask"))
        self.cache = prepared.get(cache_name(prepared) or "")
        read = (prepared.get("inputs_embeds"), prepared.get("input_ids"))
        self.due = next((tensor.shape[1] for tensor in read if tensor is not None), None)
        self._in_prompt = bool(inputs.get("is_first_iteration"))

    def made(self, forward: Forward) -> bool:
        """Whether the forward is the loop's. Another is of another text, such as a negative prompt."""
        if self.cache is not None:
            return forward.cache is self.cache
        return forward.tokens == self.due


class Placement:
    """Where a forward of ``model`` stands: among steerx's own, in a call of generate, or alone."""

    def __init__(self, model: Any, run: Run | None, forward: Forward) -> None:
        self._forward, self._texts = forward, placed(model)
        self._own = self._texts if self._texts is not None and self._texts.ids is not None else None
        self._loop = run if run is not None and self._own is None and run.made(forward) else None
        self._run = run if run is not None and run.seen_whole else self._loop

    def chosen(self, steering: Steering) -> bool | Tensor:
        """Whether the forward's positions are edited: all, none, or each of ``[B or 1, T, 1]``."""
        chosen: bool | Tensor = True
        if steering.positions != "all":
            start = 0 if isinstance(steering.positions, str) or steering.replayable else self._start()
            chosen = steering.among(self._forward.tokens, self._prompt_end(steering.prompt_lengths), start)
        if steering.where is not None and chosen is not False:
            allowed = steering.where(self._whole_texts())[:, -self._forward.tokens :]
            chosen = allowed if chosen is True else allowed & chosen.to(allowed.device)
        return chosen[:, :, None] if isinstance(chosen, Tensor) else chosen

    def for_rows(self, name: str, values: Tensor) -> Tensor:
        """``values``, of which there is one for each prompt, as one for each of the forward's rows."""
        own, rows = self._own, self._forward.rows
        size = rows if own is None or own.ids is None else len(own.ids)
        prompts = (own and own.prompts) or (self._run and self._run.prompts) or size
        if self._run is not None and not self._run.seen_whole and own is None:
            prompts = len(values)  # beams have been made already
        if len(values) != prompts:
            raise ValueError(f"{name} has {len(values)} entries, for {prompts} prompts")
        if size % prompts:
            raise ValueError(
                f"{name} has one entry for each of {prompts} prompts, but a forward has {size} rows"
            )
        return self._live(_stretch(values, size))

    def _live(self, values: Tensor) -> Tensor:
        if self._own is not None and self._own.live is not None:
            values = values[self._own.live.to(values.device)]
        return _stretch(values, self._forward.rows)

    def _past(self) -> int:
        """How many columns of the text come before the forward."""
        loop = self._loop
        if loop is None or loop.cache is not None or loop.ids is None:
            return self._forward.past
        # The model reads the whole text again, or its state is not a Cache.
        return loop.columns + loop.ids.shape[1] - loop.prompt_ids - self._forward.tokens

    def _prompt_end(self, given: Sequence[int]) -> int | Tensor:
        """The index in the forward of the first token after the prompt, for all rows or for each.

        ``given`` is the caller's own word on the prompts' lengths.
        """
        known, past = self._known_length(), self._past()
        if not given:
            end = _plain_end(self._forward) if known is None else known - past
        elif self._loop is not None and max(given) > self._loop.columns:
            raise ValueError(f"prompt_length is {max(given)}, but generate's prompt has {known} tokens")
        elif len(given) == 1:
            end = given[0] - past
        else:
            end = self.for_rows("prompt_length", torch.tensor(given, device="cpu")) - past
        skipped = 0 if self._own is None else self._own.skipped
        return end - (_stretch(skipped.cpu(), self._forward.rows) if isinstance(skipped, Tensor) else skipped)

    def _known_length(self) -> int | None:
        if self._own is not None:
            return self._own.prompt_length
        if self._loop is not None:
            return self._loop.columns
        if self._run is None:
            return None if self._texts is None else self._texts.prompt_length
        # A processor may read the texts so far for itself.
        length = self._run.columns if self._texts is None else self._texts.prompt_length
        return length if self._forward.cache is None and self._forward.tokens >= length else None

    def _start(self) -> int | Tensor:
        """The index in the forward of each text's first token."""
        mask = self._forward.mask if self._loop is None else self._loop.mask
        return (0 if mask is None else (mask == 0).cumprod(dim=1).sum(dim=1)) - self._past()

    def _whole_texts(self) -> Tensor:
        """``[rows, past + tokens]``"""
        forward, past = self._forward, self._past()
        ids = forward.ids if self._loop is None else self._loop.ids
        if ids is not None and past and self._own is not None and self._own.ids is not None:
            before = self._live(self._own.ids)[:, int(self._own.skipped) :][:, :past]
            ids = torch.cat([before.to(ids.device), ids], dim=1)
        if ids is None or ids.shape[1] != past + forward.tokens:
            raise ValueError(
                "this control chooses its positions by the text, so it needs all of the text as input_ids, "
                "and not as embeddings or only in a cache"
            )
        return ids


def _plain_end(forward: Forward) -> int | Tensor:
    """A plain forward reads a prompt, up to any padding on its right, or continues one that is cached."""
    if forward.past or forward.mask is None or forward.mask.shape != (forward.rows, forward.tokens):
        return 0 if forward.past else forward.tokens
    return (forward.mask != 0).flip(1).cummax(dim=1).values.sum(dim=1)


def _matrix(*values: Any) -> Tensor | None:
    return next((value for value in values if isinstance(value, Tensor) and value.ndim == 2), None)


def _stretch(values: Tensor, rows: int) -> Tensor:
    return values[:, None].expand(-1, rows // len(values), *values.shape[1:]).flatten(0, 1)


def row_prompts(model: Any, prompts: int, rows: int) -> Tensor:
    """``[rows]``: the prompt of each row of one of steerx's own forwards."""
    forward = Forward(rows, 0, None, 0, None, None)
    return Placement(model, None, forward).for_rows("strength", torch.arange(prompts))
