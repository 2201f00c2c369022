"""Which prompt each row of a forward belongs to, and where in the forward that prompt ends."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from steerx.hf.caches import cache_name
from steerx.hf.caller import Caller, find_caller

_FAR = sys.maxsize // 2  # the length of a cache that is only known not to be empty


@dataclass(frozen=True, eq=False)
class Texts:
    """The texts behind the forwards of ``model`` (of any, if None) that steerx is about to run."""

    model: Any
    prompt_length: int
    size: int | None = None  # rows, finished ones included. None: the forwards may be anyone's
    live: Tensor | None = None  # the rows that the forwards hold, each any number of times in turn
    skipped: int | Tensor = 0  # how many columns they leave out at the start of each


_batch: ContextVar[tuple[Texts, int | None] | None] = ContextVar("steerx_batch", default=None)


@contextmanager
def placing(batch: Texts) -> Iterator[None]:
    """Forwards in the block are of ``batch``, except those of a generate call that begins in it."""
    token = _batch.set((batch, _call_id(find_caller())))
    try:
        yield
    finally:
        _batch.reset(token)


def _call_id(caller: Caller | None) -> int | None:
    return None if caller is None else id(caller.call["generation_config"])


@dataclass(frozen=True, eq=False)
class Forward:
    """What a call of a model's decoder reads."""

    rows: int
    tokens: int
    cache: Any
    past: int  # columns in the cache
    mask: Tensor | None  # [rows, tokens]


class ForwardReader:
    """Makes a `Forward` of each call's arguments. It counts for caches that do not know their length."""

    def __init__(self) -> None:
        self._lengths: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def read(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Forward:
        if kwargs.get("cu_seq_lens_q") is not None:
            raise ValueError(
                "packed sequences, as in continuous batching, have no rows or prompts to tell apart"
            )
        given = (kwargs.get("inputs_embeds"), kwargs.get("input_ids"), *args[:1])
        rows, tokens = next((tensor.shape[:2] for tensor in given if tensor is not None), (0, 0))
        cache, mask = kwargs.get(cache_name(kwargs) or ""), kwargs.get("attention_mask")
        if not isinstance(mask, Tensor) or mask.shape != (rows, tokens):
            mask = None
        return Forward(rows, tokens, cache, 0 if cache is None else self._length(cache, tokens), mask)

    def _length(self, cache: Any, tokens: int) -> int:
        if not cache.layers or any(isinstance(layer, CacheLayerMixin) for layer in cache.layers):
            return int(cache.get_seq_length())
        past = self._lengths.get(cache, _FAR) if cache.has_previous_state() else 0
        self._lengths[cache] = past + tokens
        return past


class Placement:
    """What this thread is doing with ``model``: steerx's own forwards, generate's, or plain ones."""

    def __init__(self, model: Any) -> None:
        caller, placed = find_caller(), _batch.get()
        batch = placed[0] if placed is not None and placed[1] == _call_id(caller) else None
        self._batch = batch if batch is not None and batch.model in (None, model) else None
        self._own = self._batch if self._batch is not None and self._batch.size is not None else None
        ours = caller is not None and caller.prepared and (self._own or caller.call["self"] is model)
        self._caller = caller if ours else None

    def for_rows(self, name: str, values: Tensor, rows: int) -> Tensor:
        """``values``, of which there is one for each prompt, as one for each of a forward's ``rows``."""
        own = self._own
        size = rows if own is None else own.size or 0
        prompts = size if self._caller is None else self._caller.call["batch_size"]
        if len(values) != prompts:
            raise ValueError(f"{name} has {len(values)} entries, for {prompts} prompts")
        if size % prompts:
            raise ValueError(
                f"{name} has one entry for each of {prompts} prompts, but a forward has {size} rows"
            )
        values = _stretch(values, size)
        if own is not None and own.live is not None:
            values = values[own.live.to(values.device)]
        return _stretch(values, rows)

    def prompt_end(self, forward: Forward, given: Sequence[int] = ()) -> int | Tensor:
        """The index in the forward of the first token after the prompt, for all rows or for each.

        It is negative or past the forward's end when that token is read by another forward.
        ``given`` is the caller's own word on the prompts' lengths.
        """
        known = self._known_length(forward)
        if not given:
            end = _plain_end(forward) if known is None else known - forward.past
        elif self._caller is not None and known is not None and max(given) > known > 0:
            raise ValueError(f"prompt_length is {max(given)}, but generate's prompt has {known} tokens")
        elif len(given) == 1:
            end = given[0] - forward.past
        else:
            end = self.for_rows("prompt_length", torch.tensor(given), forward.rows) - forward.past
        skipped = 0 if self._own is None else self._own.skipped
        return end - (_stretch(skipped.cpu(), forward.rows) if isinstance(skipped, Tensor) else skipped)

    def _known_length(self, forward: Forward) -> int | None:
        if self._own is not None:
            return self._own.prompt_length
        if self._caller is None:
            return None if self._batch is None else self._batch.prompt_length
        kwargs = self._caller.call["model_kwargs"]
        if forward.cache is not None:
            # Another cache is another text, such as the negative prompt of classifier-free guidance.
            own_cache = forward.cache is kwargs.get(cache_name(kwargs) or "")
            return _prompt_columns(self._caller.call) if own_cache else None
        length = _prompt_columns(self._caller.call) if self._batch is None else self._batch.prompt_length
        so_far = self._caller.loop_ids
        if forward.tokens == 1 and so_far is not None and so_far.shape[1] > length:
            return 0  # a new token, of a model whose state is not a Cache
        return length if forward.tokens >= length else None


def _prompt_columns(call: Mapping[str, Any]) -> int:
    """The length of generate's prompt, with any part that came as embeddings or in a cache."""
    kwargs = call["model_kwargs"]
    tensors = (call["input_ids"], kwargs.get("inputs_embeds"), kwargs.get("attention_mask"))
    dropped_mask = getattr(call["generation_config"], "_mask_length", None) or 0  # a mask of ones
    return int(max(dropped_mask, *(tensor.shape[1] for tensor in tensors if tensor is not None)))


def _plain_end(forward: Forward) -> int | Tensor:
    """A plain forward reads a prompt, up to any padding on its right, or continues one that is cached."""
    if forward.past or forward.mask is None:
        return 0 if forward.past else forward.tokens
    return (forward.mask != 0).flip(1).cummax(dim=1).values.sum(dim=1)


def _stretch(values: Tensor, rows: int) -> Tensor:
    return values[:, None].expand(-1, rows // len(values)).flatten()
