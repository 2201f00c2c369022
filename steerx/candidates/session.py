"""What processors share during one generation: the texts so far and each model's cache of them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from steerx._support.cleanup import Nested, contained, setting
from steerx.candidates.faults import Faults
from steerx.candidates.prefix import Prefix
from steerx.candidates.reader import Reader
from steerx.candidates.routes import Trial, recompute, trial
from steerx.hf.experts import copied_for_a_token
from steerx.hf.structure import Site, TextStack, evaluating, text_stack, unwrapped
from steerx.hooks.placement import Texts, placing

# Bounds on one forward over candidates. Past the first, a larger forward is no faster.
_MAX_ROWS = 2048
_MAX_COPIED_BYTES = 1 << 29
_MAX_RECOMPUTED_TOKENS = 8192

EARLIER_TEXT = "the text in the cache that was passed in"

driven: ContextVar[Session | None] = ContextVar("steerx_session", default=None)


class Session:
    """One generation, or one run of calls that each add a token to the last."""

    def __init__(self, prompt_length: int, processors: Sequence[Any] = (), model: Any = None) -> None:
        self.prompt_length = prompt_length
        self.processors = processors
        self.model = model  # the one that generates, if known
        self.prompts: int | None = None  # how many, if known; each has the same number of rows
        self.beyond_text: list[str] = []  # its inputs that token ids cannot reproduce, such as images
        self.generator: torch.Generator | None = None  # what tokens are sampled with; None is torch's own
        self.by_hand = False  # whether the caller's own code runs between steps, and may change a model
        self.in_graph = False  # in a CUDA graph: no host sync, and no shape that depends on data

        self.input_ids = self.attention_mask = torch.empty(0, 0)
        self.prefix: Prefix | None = None  # the generating model's own cache, where it can be used
        self.rows: Tensor | None = None  # the unfinished rows, once some have finished
        self.next_tokens: Tensor | None = None  # [B], where they are known before the processors run
        self.faults = Faults()
        self._guess_padding = False
        self._readers: dict[Any, Reader] = {}
        self._trials: dict[Any, Trial] = {}

    @property
    def shows_prompt(self) -> bool:
        """Whether ``input_ids`` hold the prompt's text."""
        return self.prompt_length > 0 and EARLIER_TEXT not in self.beyond_text

    def begin_step(self, input_ids: Tensor, attention_mask: Tensor | None) -> None:
        self.input_ids, self.faults = input_ids, Faults()
        self.attention_mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        self._guess_padding = attention_mask is None and self.model is None

    def driving(self) -> AbstractContextManager[Any]:
        """Processors called inside the block with this step's ``input_ids`` join this session."""
        texts = Texts(self.model and unwrapped(self.model), self.prompt_length)
        return Nested(setting(driven, self), placing(texts))

    def forwarding(self, model: Any, skipped: int | Tensor = 0) -> AbstractContextManager[Any]:
        """A block for forwards without dropout that hold the unfinished rows, less their first columns."""
        texts = placing(Texts(model, self.prompt_length, self.input_ids, self.rows, skipped, self.prompts))
        # generate's own forwards keep the mode that the user chose, and these stand in for them.
        borrowed = model is self.model and self.prefix is not None
        return texts if borrowed else Nested(texts, evaluating(model))

    def cacheable(self, stack: TextStack) -> bool:
        return self._trial(stack).route != "recomputed"

    def _trial(self, stack: TextStack) -> Trial:
        if stack.model not in self._trials:
            self._trials[stack.model] = trial(stack)
        return self._trials[stack.model]

    @contained
    def try_together(self, stack: TextStack, ids: Tensor, sites: Collection[Site]) -> None:
        """Run one forward over ``ids [B, K]`` from which several calls of `score` can be answered."""
        prefix = self._prefix_of(stack, *self._text(stack, False))
        if prefix is not None and prefix.tried is None and ids.shape[1] <= self._chunk_size(prefix):
            with self.forwarding(stack.model):
                self._try(prefix, self.live(ids), sites)

    @contained
    def score(
        self,
        stack: TextStack,
        ids: Tensor,
        site: Site,
        read: Callable[[Tensor], Tensor],
        chunk_size: int | None = None,
        truncate: bool = False,
    ) -> Tensor:
        """``read(states)`` as ``[B, K]``, for the states at ``site`` of each text + each of ``ids [B, K]``.

        ``truncate`` drops the oldest tokens of a text that is too long for the model.
        """
        if not self.in_graph:
            top = ids.max()
            self.faults.refuse(
                top >= stack.vocabulary,
                lambda: f"candidate {int(top)} is from another vocabulary than the model's",
            )
            ids = ids if ids.is_cpu else ids.clamp(max=stack.vocabulary - 1)
        text, mask = self._text(stack, truncate)
        prefix = self._prefix_of(stack, text, mask)
        live, cut = self.live(ids), self.input_ids.shape[1] - text.shape[1]
        if prefix is None:
            chunks = live.to(text.device).split(
                chunk_size or max(1, _MAX_RECOMPUTED_TOKENS // text.numel()), 1
            )
            with self.forwarding(stack.model, cut + (mask == 0).sum(dim=1)):  # it reads no padding
                parts = [read(recompute(stack, text, mask, chunk, site)) for chunk in chunks]
        else:
            chunks = live.split(min(chunk_size or self._chunk_size(prefix), live.shape[1]), dim=1)
            with self.forwarding(stack.model, cut):
                parts = [self._score_chunk(prefix, chunk, site, read) for chunk in chunks]
        return self.spread((parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)).to(ids.device))

    def _score_chunk(
        self, prefix: Prefix, ids: Tensor, site: Site, read: Callable[[Tensor], Tensor]
    ) -> Tensor:
        fresh = prefix.tried is None
        if fresh:
            self._try(prefix, ids, [site])
        tried = prefix.tried
        if tried is not None and site in tried.outputs:
            found, rows = tried.find(ids)
            if fresh or self.in_graph or found.all():
                values = read(tried.states(site))
                return values.flatten()[rows.to(values.device)]
        return read(prefix.branch(ids, [site]).states(site))

    def _chunk_size(self, prefix: Prefix) -> int:
        if self.in_graph:  # whether a later chunk was tried already would depend on the data
            return sys.maxsize
        rows, stack = len(prefix.inputs["input_ids"]), prefix.stack
        copied = prefix.cache.copied_bytes(self._trial(stack).unpacks) + rows * copied_for_a_token(stack)
        return max(1, min(_MAX_ROWS // rows, _MAX_COPIED_BYTES // max(1, copied)))

    def _try(self, prefix: Prefix, ids: Tensor, sites: Collection[Site]) -> None:
        if self.next_tokens is not None:
            ids = torch.cat([ids, self.live(self.next_tokens)[:, None]], dim=1)
        prefix.tried = prefix.branch(ids, sites)

    def live(self, tensor: Tensor) -> Tensor:
        """The unfinished rows of ``tensor``."""
        return tensor if self.rows is None else tensor[self.rows]

    def spread(self, live: Tensor) -> Tensor:
        """The inverse of `live`, with zeros for finished rows."""
        if self.rows is None:
            return live
        return live.new_zeros(len(self.input_ids), *live.shape[1:]).index_copy_(0, self.rows, live)

    def _text(self, stack: TextStack, truncate: bool) -> tuple[Tensor, Tensor]:
        text, mask = self.live(self.input_ids), self.live(self.attention_mask)
        if self._guess_padding:
            mask = stack.mask_of(text)
        limit = stack.max_positions
        if limit is not None and text.shape[1] >= limit and not self.in_graph:
            if truncate:
                text, mask = text[:, 1 - limit :], mask[:, 1 - limit :]
            elif not stack.extrapolates and mask.sum(dim=1).max() >= limit:
                raise ValueError(f"the text fills all {limit} positions of the model, so no candidate fits")
        return text.to(stack.device), mask.to(stack.device)

    def _prefix_of(self, stack: TextStack, text: Tensor, mask: Tensor) -> Prefix | None:
        cacheable = self.cacheable(stack)
        if stack.model is self.model:
            if cacheable and self.prefix is not None:
                return self.prefix
            if self.beyond_text:
                raise ValueError(
                    f"candidates cannot see {', '.join(self.beyond_text)} here. That needs greedy, "
                    "sampled or beam decoding with generate's default cache, "
                    "on a model whose route is not 'recomputed'"
                )
        if text.shape[1] == 0 or ((text < 0) | (text >= stack.vocabulary)).any():
            raise ValueError(f"input_ids must hold at least one token, with ids below {stack.vocabulary}")
        if not cacheable:
            return None
        if stack.model not in self._readers:
            self._readers[stack.model] = Reader(text_stack(stack.model), self.by_hand)
        with self.forwarding(stack.model, self.input_ids.shape[1] - text.shape[1]):
            return self._readers[stack.model].follow(text, mask)
