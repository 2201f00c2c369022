"""Following replies from step to step, as a logits processor or a hook sees them: in any order, and again."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from steerx.text.replies import Part, ReplyDecoder
from steerx.text.tokens import tokens_of


class Progress(NamedTuple):
    decoder: ReplyDecoder  # shared, so fork it before feeding it
    answer: str
    parts: tuple[Part | None, ...]  # what each token of the reply belongs to, and then the next one

    def answer_with(self, token: int) -> str:
        return self.answer + self.decoder.fork().feed([token], last=True).text


class Follower:
    """Decodes only the tokens that are new since the last steps."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokens = tokens_of(tokenizer)
        self._known: dict[int, dict[tuple[tuple[int, ...], ...], Progress]] = {}  # by the reply's length

    def follow(self, prompts: Iterable[Sequence[int]], replies: Iterable[Sequence[int]]) -> list[Progress]:
        found = [self._progress(tuple(p), tuple(r)) for p, r in zip(prompts, replies, strict=True)]
        oldest = min((len(progress.parts) for progress in found), default=0) - 2
        self._known = {length: rows for length, rows in self._known.items() if length >= oldest}
        return found

    def _progress(self, prompt: tuple[int, ...], reply: tuple[int, ...]) -> Progress:
        lengths = sorted((length for length in self._known if length <= len(reply)), reverse=True)
        earlier = (self._known[length].get((prompt, reply[:length])) for length in lengths)
        start = next(filter(None, earlier), None)
        decoder = ReplyDecoder(self._tokens, prompt) if start is None else start.decoder.fork()
        answer, parts = ("", [decoder.part]) if start is None else (start.answer, [*start.parts])
        for token in reply[len(parts) - 1 :]:
            answer += decoder.feed([token]).text
            parts.append(decoder.part)
        progress = self._known.setdefault(len(reply), {})[prompt, reply] = Progress(
            decoder, answer, tuple(parts)
        )
        return progress
