"""The bodies of OpenAI's replies, whole or as server-sent events."""

from __future__ import annotations

import json
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from steerx.serving.errors import RequestError
from steerx.serving.jobs import Update

Updates = AsyncIterable[tuple[int, Update]]  # each with the index of its choice


@dataclass(frozen=True)
class Reply:
    model: str
    chat: bool
    prompt_tokens: int
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))

    async def whole(self, updates: Updates) -> dict[str, Any]:
        pieces: dict[int, list[Update]] = defaultdict(list)
        async for index, update in updates:
            pieces[index].append(update)
        texts = {index: _together(pieces[index]) for index in sorted(pieces)}
        choices = [self._choice(index, text, "message", True) for index, text in texts.items()]
        return self._body("chat.completion", choices, sum(text.tokens for text in texts.values()))

    async def events(self, updates: Updates, with_usage: bool) -> AsyncIterator[str]:
        tokens: dict[int, int] = {}
        try:
            async for index, update in updates:
                choice = self._choice(index, update, "delta", index not in tokens)
                tokens[index] = update.tokens
                yield _event(self._body("chat.completion.chunk", [choice]))
        except RequestError as error:  # too late for a status
            yield _event(error.body())
            return
        if with_usage:
            yield _event(self._body("chat.completion.chunk", [], sum(tokens.values())))
        yield "data: [DONE]\n\n"

    def _choice(self, index: int, update: Update, key: str, first: bool) -> dict[str, Any]:
        choice = {"index": index, "logprobs": None, "finish_reason": update.finish}
        if not self.chat:
            return {**choice, "text": update.text}
        role = {"role": "assistant"} if first else {}
        reasoning = {"reasoning_content": update.reasoning} if update.reasoning else {}
        return {**choice, key: {**role, "content": update.text, **reasoning}}

    def _body(self, chat_object: str, choices: list[Any], tokens: int | None = None) -> dict[str, Any]:
        usage = None
        if tokens is not None:
            counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": tokens}
            usage = {**counts, "total_tokens": sum(counts.values())}
        return {
            "id": f"{'chatcmpl' if self.chat else 'cmpl'}-{self.id}",
            "object": chat_object if self.chat else "text_completion",
            "created": self.created,
            "model": self.model,
            "choices": choices,
            "usage": usage,
        }


def _together(updates: list[Update]) -> Update:
    text, reasoning = ("".join(getattr(update, part) for update in updates) for part in ("text", "reasoning"))
    return Update(text, reasoning, updates[-1].tokens, updates[-1].finish)


def _event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body, separators=(',', ':'))}\n\n"
