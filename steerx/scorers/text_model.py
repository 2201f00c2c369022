"""A scoring model together with the tokenizer that feeds it."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from steerx._support.arguments import check_tokenizer
from steerx._support.limits import check_length
from steerx.scorers.classifiers import CausalHead, classify, head_outputs, ignores_padding, token_limit
from steerx.text import Chat, Message, tokens_of

SAMPLE = "Two Cafés,  12 tables.\n"
_tokenizing = threading.Lock()  # a call sets the tokenizer's truncation and special-token state


class TextModel:
    """Outputs ``[N, C]`` for texts or conversations. Past the model's limit, the oldest tokens go."""

    def __init__(self, model: Any, tokenizer: Any, head: CausalHead | None) -> None:
        check_tokenizer(tokenizer, "the scorer's tokenizer")
        self.model, self.head = model, head
        name = model.name_or_path
        # A folder is pinned now, since the working directory may have changed by the time of a save.
        self.name: str | None = os.path.realpath(name) if os.path.isdir(name) else name or None
        self.tokenizer = copy.deepcopy(tokenizer)  # the caller's keeps its settings
        self.tokenizer.truncation_side = "left"
        self._lead: int = self.tokenizer.bos_token_id or self.tokenizer.eos_token_id or 0
        self.limit = token_limit(model, tokenizer)
        self._pads = head is None and ignores_padding(model, self.tokenizer.encode(SAMPLE)[: self.limit])

    def reads_ids_of(self, tokenizer: Any) -> bool:
        """Whether that tokenizer's ids are what ours would make of the same text, with nothing after them."""
        ours, bare = (self.tokenizer.encode(SAMPLE, add_special_tokens=special) for special in (True, False))
        same_text = [ours] == tokens_of(tokenizer).encode_raw([SAMPLE]) and ours[-len(bare) :] == bare
        return bool(same_text and self.tokenizer.get_vocab() == tokenizer.get_vocab())

    def count_tokens(self, text: str) -> int:
        with _tokenizing:
            return len(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def read_texts(self, texts: Sequence[str]) -> Tensor:
        for text in texts:
            check_length("a text to score", text)
        options = {
            "truncation": self.limit is not None,
            "max_length": self.limit,
            "split_special_tokens": True,
        }
        with _tokenizing:
            ids = self.tokenizer(list(texts), return_attention_mask=False, **options)["input_ids"]
        return self.read_ids(ids)

    def read_chats(self, chats: Sequence[list[Message]]) -> Tensor:
        return self.read_ids([self._chat.encode(chat, finished=True) for chat in chats])

    @cached_property
    def _chat(self) -> Chat:
        with _tokenizing:
            return Chat(self.tokenizer)

    def read_ids(self, texts: Sequence[Sequence[int]]) -> Tensor:
        blank = [self._lead]  # a model needs one token
        texts = [ids[-(self.limit or len(ids)) :] or blank for ids in texts]
        if self.head is not None:
            return head_outputs(self.head, texts)
        return classify(self.model, texts, self._pads)
