"""Following a generation with a cache of one's own, from nothing but the token ids of each step."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from steerx.candidates.prefix import Prefix, expect_text, prefill
from steerx.candidates.rows import find_rows
from steerx.hf.staleness import block_hooks, stamp
from steerx.hf.structure import TextStack
from steerx.hooks.edits import applied, row_groups


class Reader:
    """For side models, and for calls that come from no loop whose cache can be borrowed.

    Rows may be reordered, repeated or dropped between steps. Anything but one more token on rows
    already read starts afresh.
    """

    def __init__(self, stack: TextStack, by_hand: bool = False) -> None:
        self.stack, self._by_hand = stack, by_hand
        self._prefix: Prefix | None = None
        self._read = torch.empty(0, 0)  # each row's group, then its ids in the cache, with -1 for padding
        self._model_state: Any = None

    def follow(self, input_ids: Tensor, attention_mask: Tensor) -> Prefix | None:
        """A prefix that has read these rows, or None if the model cannot use a cache for the next token."""
        groups = row_groups(self.stack, len(input_ids)).to(input_ids)
        text = torch.cat([groups[:, None], input_ids.masked_fill(attention_mask == 0, -1)], dim=1)
        # Within one call of generate, the model's own cache takes the weights to be fixed too.
        changes = stamp(self.stack.model, "weights") if self._by_hand else block_hooks(self.stack.blocks)
        model_state = changes, applied(self.stack)
        prefix, self._prefix = self._prefix, None  # a failure below must not leave half a step
        if prefix is not None and model_state == self._model_state:
            if torch.equal(text, self._read):
                self._prefix = prefix
                return prefix
            prefix = self._extended(prefix, text)
        else:
            prefix = None
        prefix = prefix or prefill(self.stack, input_ids, attention_mask)
        if expect_text(prefix, input_ids, attention_mask):
            self._prefix, self._read, self._model_state = prefix, text, model_state
        return self._prefix

    def _extended(self, prefix: Prefix, text: Tensor) -> Prefix | None:
        before, tokens = text[:, :-1], text[:, -1]
        if before.shape[1] != self._read.shape[1] or (tokens < 0).any():
            return None
        parents = None
        if not torch.equal(before, self._read):
            found, parents = find_rows(before, self._read)
            if not found.all():
                return None
        prefix.advance(tokens, parents)
        return prefix
