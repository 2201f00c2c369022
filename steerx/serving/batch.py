"""Rows that share one forward a token."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from steerx._support.cleanup import contained
from steerx.candidates.prefix import Prefix, expect_text, text_kwargs
from steerx.candidates.routes import Trial
from steerx.candidates.session import Session
from steerx.decoding.sampling import apply
from steerx.hf.caches import forkable_cache, new_cache
from steerx.hf.intercept import Handler
from steerx.hf.linears import fast_linears
from steerx.hf.states import FINAL_NORM, hidden
from steerx.hf.structure import TextStack
from steerx.serving import caches
from steerx.serving.mixing import MixedEdits, mixed_processors
from steerx.serving.row import Row


class RowBatch:
    """Its cache holds each row's tokens but the last, padded on the left."""

    def __init__(
        self,
        stack: TextStack,
        trial: Trial,
        rows: Sequence[Row],
        prefix: Prefix | None = None,
        edits: MixedEdits | None = None,
    ) -> None:
        self.stack, self.rows, self._prefix = stack, list(rows), prefix
        self._trial, self._edits = trial, edits
        self._processors = mixed_processors(self.rows)

    @property
    def live(self) -> list[Row]:
        return [row for row in self.rows if not row.done]

    @property
    def lane(self) -> Hashable | None:
        """Equal for batches that can be joined. None if this one cannot."""
        return None if self._prefix is None else self.rows[0].lane

    @classmethod
    def of(cls, batches: Sequence[RowBatch]) -> RowBatch:
        """One batch of their rows that are not done. They cannot be used afterwards."""
        kept = [
            caches.compacted([at for at, row in enumerate(each.rows) if not row.done]) for each in batches
        ]
        stack, rows = (
            batches[0].stack,
            [each.rows[at] for each, some in zip(batches, kept, strict=True) for at in some],
        )
        ids, mask = _padded([row.ids[0, :-1] for row in rows])
        sources = [each._prefix for each in batches if each._prefix]
        cache = caches.joined([source.cache for source in sources], kept, ids.shape[1])
        prefix = Prefix(stack, cache.cache, fast=False)
        prefix.cache, prefix.linears = cache, sources[0].linears
        edits = MixedEdits(stack, rows, batches[0]._edits)
        return cls(stack, batches[0]._trial, rows, prefix if expect_text(prefix, ids, mask) else None, edits)

    @contained
    def step(self) -> None:
        """Write one token in each row. If this raises, no row has changed, but the cache may have."""
        first, alone = self.rows[0], len(self.rows) == 1
        ids, mask = _padded([row.ids[0] for row in self.rows])
        session = first.session if alone else Session(ids.shape[1], (), self.stack.model)
        session.prefix = self._prefix
        session.begin_step(ids, mask)
        with self._editing():
            with session.forwarding(self.stack.model):
                logits, states = self._read() if self._prefix is None else self._advance(self._prefix)
            if self._prefix is not None and not expect_text(self._prefix, ids, mask):
                self._prefix = None
            session.prefix = self._prefix
            scores = self._processed(session, logits[:, -1].to(ids.device, torch.float32, copy=True), states)
        own = self._prefix if alone else None
        if own is not None and own.tried is not None:
            first.needs_candidates()
        for at, row in enumerate(self.rows):
            row.write(scores[at : at + 1], states[at : at + 1], own)

    def _editing(self) -> AbstractContextManager[None]:
        first = self.rows[0]
        if len(self.rows) == 1 and (self._prefix is None or not first.is_steady):
            return first.call.editing()
        self._edits = self._edits or MixedEdits(self.stack, self.rows)
        return self._edits.editing()

    def _processed(self, session: Session, scores: Tensor, states: Tensor) -> Tensor:
        for at, row in enumerate(self.rows):
            if row.penalties:
                scores[at : at + 1] = apply(row.penalties, row.ids, scores[at : at + 1])
        with session.driving():
            for processor in self._processors:
                scores = processor(scores, states)
        return scores

    def _advance(self, prefix: Prefix) -> tuple[Tensor, Tensor]:
        branches, chosen = prefix.advance(torch.cat([row.ids[0, -1:] for row in self.rows]))
        states = branches.states(FINAL_NORM).flatten(0, 1)
        return prefix.head(branches, chosen).logits, states[chosen.to(states.device)]

    def _read(self) -> tuple[Tensor, Tensor]:
        """Read one row's whole text: its prompt, or at every step if the model can use no cache."""
        stack, (row,), seen = self.stack, self.rows, []

        def record(proceed: Handler, /, *args: Any, **kwargs: Any) -> Any:
            seen.append(proceed(*args, **kwargs))
            return seen[-1]

        options: dict[str, Any] = {"use_cache": False}
        if self._trial.route != "recomputed":
            options = text_kwargs(stack, torch.ones_like(row.ids), new_cache(stack))
        if stack.accepts("logits_to_keep"):
            options["logits_to_keep"] = 1
        with stack.running([*fast_linears(stack.model), (stack.decoder, record)]):
            logits = stack.model(input_ids=row.ids, return_dict=True, **options).logits
        if (cache := forkable_cache(options)) is not None:
            self._prefix = Prefix(stack, cache)
            if not (self._trial.pads_exactly and caches.can_join(cache)):
                row.lane = None
        return logits, hidden(seen[-1])[:, -1]


def _padded(rows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    ids = torch.nn.utils.rnn.pad_sequence(list(rows), True, -1, "left")
    return ids.clamp(min=0), (ids >= 0).long()
