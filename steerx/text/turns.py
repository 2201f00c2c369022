"""Finding the user's last message in a prompt's ids, with no tokenizer at hand."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from steerx.text.chat import Chat
from steerx.text.reasoning import shared_length
from steerx.text.tokens import tokens_of

Ids = tuple[int, ...]


@dataclass(frozen=True)
class UserTurn:
    """The ids that a chat template puts around a user's message, and a tokenizer around a raw text."""

    header: Ids
    space: Ids  # between the header and the message, unless it merges with the message's first token
    footer: Ids
    before: Ids
    after: Ids

    def __post_init__(self) -> None:
        for name, ids in vars(self).items():
            if not all(type(token) is int and token >= 0 for token in ids):
                raise ValueError(f"{name} must hold token ids, got {ids!r:.80}")
            vars(self)[name] = tuple(ids)

    def alone(self, ids: Sequence[int]) -> list[int]:
        """The last user message as a raw text. Ids that hold none are given back."""
        row = tuple(ids)
        starts = [at + len(self.header) for at in _places(row, self.header)]
        spans = ((start, _places(row[start:], self.footer)) for start in reversed(starts))
        message = next((row[start : start + ends[0]] for start, ends in spans if ends), ())
        message = message[len(self.space) :] if message[: len(self.space)] == self.space else message
        return [*self.before, *message, *self.after] if message else list(ids)


def _places(row: Ids, part: Ids) -> list[int]:
    return [at for at, token in enumerate(row) if token == part[0] and row[at : at + len(part)] == part]


def user_turn(tokenizer: Any) -> UserTurn | None:
    """None without a chat template, or with one that does not mark the user's messages."""
    tokens = tokens_of(tokenizer)
    chat = Chat(tokens) if tokens.has_template else None
    frames = chat and chat.frames(["user", "assistant", "user"])
    if chat is None or not frames:
        return None
    with_system = chat.frames(["system", "user"])
    written = [frames[0], frames[2], *(with_system[1:2] if with_system else ())]
    openings = tokens.encode(frame.rstrip() for frame in written)
    # A template that puts the system prompt inside the user's turn has no header after it.
    header = _ending(openings) or _ending(openings[:2])
    spaced, answered, asked, bare = tokens.encode([frames[2], frames[1].lstrip(), frames[3].lstrip(), "a"])
    footer = answered[: shared_length(answered, asked)]
    if not header or not footer:
        return None
    # What follows the token that ends the turn may depend on the template's options.
    footer = footer[:1] if footer[0] in tokens.symbols else footer
    raw = tokens.encode_raw(["a"])[0]
    at = next(iter(_places(tuple(raw), tuple(bare))), 0)
    space = spaced[len(openings[1]) :]
    return UserTurn(*(tuple(ids) for ids in (header, space, footer, raw[:at], raw[at + len(bare) :])))


def _ending(rows: Sequence[list[int]]) -> list[int]:
    return reduce(lambda a, b: a[len(a) - shared_length(a[::-1], b[::-1]) :], rows)
