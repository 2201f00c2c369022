"""From a reply's token ids to its answer and its reasoning, all at once or as they come."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple

from steerx.text.tokens import Tokens, tokens_of

Part = Literal["reasoning", "answer"]

SYMBOL = re.compile("[\ud800-\udfff]")


class Reply(NamedTuple):
    text: str  # the answer
    reasoning: str = ""


class Detokenizer:
    """The text that each further token completes: none while a character lacks some of its bytes."""

    def __init__(self, tokens: Tokens, context: Sequence[int] = (), special: bool = False) -> None:
        self._tokens, self._special = tokens, special
        self._context = tuple(context)  # decoded alone, a token can lose the space that it begins with
        self._held: tuple[int, ...] = ()

    def feed(self, ids: Iterable[int], last: bool = False) -> str:
        self._held += tuple(ids)
        if not self._held:
            return ""
        known, text = (self._tokens.decode(self._context + more, self._special) for more in ((), self._held))
        if len(text) <= len(known) or (text.endswith("\N{REPLACEMENT CHARACTER}") and not last):
            return ""
        self._context, self._held = self._held, ()
        return text[len(known) :]

    def symbolised(self, ids: Iterable[int], last: bool = False) -> str:
        """`feed`, with `Tokens.symbols` for the control tokens."""
        symbols, text = self._tokens.symbols, ""
        for symbol, run in groupby(ids, symbols.get):
            found = list(run)
            text += self.feed((), True) + symbol * len(found) if symbol else self.feed(found)
        return text + self.feed((), last) if last else text


class Splitter:
    """Sorts the symbolised text of a reply into reasoning and answer. Reasoning can only come first."""

    def __init__(self, tokens: Tokens, part: Part | None = None) -> None:
        self._tokens, markers = tokens, tokens.markers
        self.part = part if markers else "answer"  # None until the reply's beginning shows which it is
        self._held, self._trims = "", False
        self._leads: dict[str, Part] = {}
        if markers:
            self._closing = tokens.symbolised(markers.closing)
            self._leads = dict.fromkeys(map(tokens.symbolised, markers.all), "answer")
            self._leads[tokens.symbolised(markers.opening)] = "reasoning"

    def resume(self, prompt: str) -> None:
        """Go on from the end of a prompt, which may have opened the reasoning, or closed it."""
        ends = {prompt.rfind(lead) + len(lead): part for lead, part in self._leads.items() if lead in prompt}
        # After a control token, such as the end of a turn, that marker is history.
        if ends and not SYMBOL.search(prompt, max(ends)):
            self.part, self._trims = ends[max(ends)], not prompt[max(ends) :].strip()

    def feed(self, text: str, last: bool = False) -> Reply:
        self._held += text
        if self.part is None:
            self._begin(last)
        reasoning = self._reason(last) if self.part == "reasoning" else ""
        answer = self._take(len(self._held)) if self.part == "answer" else ""
        return Reply(answer, reasoning)

    def _begin(self, last: bool) -> None:
        text = self._held.lstrip()
        lead = next((lead for lead in self._leads if text.startswith(lead)), None)
        if lead is not None:
            self.part, self._held, self._trims = self._leads[lead], text[len(lead) :], True
        elif not any(lead.startswith(text) for lead in self._leads) or (last and not SYMBOL.match(text)):
            self.part = "answer"

    def _reason(self, last: bool) -> str:
        held, closing = self._held, self._closing
        end = held.find(closing)
        if end >= 0:
            reasoning = self._take(end).rstrip()
            self.part, self._held, self._trims = "answer", held[end + len(closing) :], True
            return reasoning
        starts = range(max(len(held) - len(closing), 0), len(held) + 1)
        end = next(at for at in starts if closing.startswith(held[at:]))
        if last and not SYMBOL.match(held, end):
            end = len(held)
        return self._take(len(held[:end].rstrip()))

    def _take(self, count: int) -> str:
        text, self._held = self._tokens.shown(self._held[:count]), self._held[count:]
        if self._trims:
            text = text.lstrip()
            self._trims = not text
        return text


class ReplyDecoder:
    """Turns one reply's tokens into text as they come. The pieces add up to what `decode_reply` gives.

    Special tokens have no text. Space around the reasoning is dropped.
    """

    def __init__(self, tokenizer: Any, prompt_ids: Sequence[int] = ()) -> None:
        self._tokens = tokens = tokens_of(tokenizer)
        self._text, self._splitter = Detokenizer(tokens, prompt_ids), Splitter(tokens)
        if tokens.markers:
            self._splitter.resume(Detokenizer(tokens).symbolised(prompt_ids, True))

    @property
    def part(self) -> Part | None:
        """What the next token belongs to. None while a reasoning model has begun neither."""
        return self._splitter.part or (None if self._tokens.may_reason else "answer")

    def feed(self, ids: Iterable[int], last: bool = False) -> Reply:
        """What these tokens add. Text that may turn out otherwise is held back, unless they are the last."""
        return self._splitter.feed(self._text.symbolised(ids, last), last)

    def finish(self) -> Reply:
        """What was held back."""
        return self.feed((), last=True)

    def fork(self) -> ReplyDecoder:
        other = copy.copy(self)
        other._text, other._splitter = copy.copy(self._text), copy.copy(self._splitter)
        return other


def decode_reply(tokenizer: Any, prompt_ids: Sequence[int], ids: Iterable[int]) -> Reply:
    return ReplyDecoder(tokenizer, prompt_ids).feed(ids, last=True)


def token_texts(tokenizer: Any, prompt_ids: Sequence[int], ids: Sequence[int]) -> Iterator[str]:
    """The text that each token completes, special tokens included."""
    text = Detokenizer(tokens_of(tokenizer), prompt_ids, special=True)
    return (text.feed([token], count == len(ids)) for count, token in enumerate(ids, 1))
