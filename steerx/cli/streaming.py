"""Printing a text as it is written."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from steerx._support.terminal import harmless
from steerx.cli import console
from steerx.text import Reply, ReplyDecoder, tokens_of


class Printer:
    """A streamer for one prompt. Reasoning goes to standard error, so that a pipe gets the answer alone."""

    def __init__(self, tokenizer: Any, echoes: bool) -> None:
        self._tokens, self._echoes = tokens_of(tokenizer), echoes
        self._decoder: ReplyDecoder | None = None
        self._reasoning = False

    def put(self, value: Tensor) -> None:
        ids = value.flatten().tolist()
        if self._decoder is not None:
            return self._show(self._decoder.feed(ids))
        self._decoder = ReplyDecoder(self._tokens, ids)  # generate hands over the prompt first
        if self._echoes:
            console.show_written(self._tokens.decode(ids))

    def end(self) -> None:
        text, reasoning = self._decoder.finish() if self._decoder else Reply("")
        self._show(Reply(f"{text}\n", reasoning))

    def _show(self, reply: Reply) -> None:
        self._reasoning |= bool(reply.reasoning)
        ends = self._reasoning and bool(reply.text)
        print(harmless(reply.reasoning), end="\n\n" * ends, file=sys.stderr, flush=True)
        self._reasoning &= not ends
        console.show_written(reply.text)
