"""From a prompt's token ids back to its conversation, for a scorer that has another template."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from steerx.text.chat import Chat, Message
from steerx.text.reasoning import shared_length
from steerx.text.replies import SYMBOL, Detokenizer, Splitter
from steerx.text.tokens import Tokens, tokens_of


def parse_prompt(tokenizer: Any, ids: Sequence[int]) -> list[Message]:
    """The messages that the chat template turned into ``ids``, under any options, without reasoning.

    A started answer is the last of them. Other text is one user turn.
    """
    tokens = tokens_of(tokenizer)
    found = (
        _conversation(Chat(tokens), Detokenizer(tokens).symbolised(ids, True))
        if tokens.has_template
        else None
    )
    return found or [{"role": "user", "content": tokens.decode(ids)}]


def _conversation(chat: Chat, text: str) -> list[Message] | None:
    tokens = chat.tokens
    frames = chat.frames(["user", "assistant", "user"])
    if frames is None:
        return None
    first, to_answer, to_user, to_reply = map(tokens.symbolised, frames)
    # Options change what comes before the first user turn, and what comes after the assistant's header.
    header = _before_markers(tokens, to_answer)
    header = header[: shared_length(header, _before_markers(tokens, to_reply) or to_answer)]
    opening = _opening(chat, text, first, to_user)
    if not header or not to_user or opening is None:
        return None
    system, text = opening
    messages = [{"role": "system", "content": system}] if system else []
    while match := _pattern(header).search(text):
        messages.append({"role": "user", "content": tokens.shown(text[: match.start()])})
        answer, *rest = _pattern(to_user).split(text[match.end() :], maxsplit=1)
        for frame in (to_answer, to_reply):
            answer = answer.removeprefix(_before_markers(tokens, frame).removeprefix(header))
        answer = Splitter(tokens).feed(answer, last=True).text
        if rest or answer.strip():
            messages.append({"role": "assistant", "content": answer})
        if not rest:
            return messages
        text = rest[0]
    return [*messages, {"role": "user", "content": tokens.shown(text.removesuffix(to_reply))}]


def _opening(chat: Chat, text: str, first: str, to_user: str) -> tuple[str, str] | None:
    """The system prompt, and the text from the first user message on."""
    tokens, frames = chat.tokens, chat.frames(["system", "user"])
    to_system, after_system = map(tokens.symbolised, frames[:2]) if frames else ("", "")
    text, first, to_system = (_without_bos(tokens, part) for part in (text, first, to_system))
    plain = _pattern(first).match(text)
    if frames and (start := _pattern(to_system).match(text)) and not (plain and plain.end() >= start.end()):
        system, *rest = _pattern(after_system).split(text[start.end() :], maxsplit=1)
        if rest and not SYMBOL.search(system):
            return system, rest[0]
    if plain:
        return "", text[plain.end() :]
    user = first[len(first) - shared_length(first[::-1], to_user[::-1]) :]
    # The last control token begins the user's header. Those before it may end a turn that is not there.
    user = user[max((found.start() for found in SYMBOL.finditer(user)), default=0) :]
    role = re.search(r"[\ud800-\udfff]user[\ud800-\udfff]\s*$", first)
    head, *rest = _pattern(role[0] if role else user).split(text, maxsplit=1)
    if not user or not rest:
        return None
    own = {line for frame in (first, to_system, after_system) for line in _lines(frame)}
    return "\n".join(line for line in _lines(head) if line not in own), rest[0]


def _lines(text: str) -> list[str]:
    return [line.strip() for line in SYMBOL.sub("\n", text).splitlines() if line.strip()]


def _before_markers(tokens: Tokens, frame: str) -> str:
    markers = tokens.markers
    for marker in (markers.opening, markers.direct or markers.closing) if markers else ():
        frame = frame.partition(tokens.symbolised(marker))[0]
    return frame


def _without_bos(tokens: Tokens, text: str) -> str:
    return re.sub(f"^(?:{re.escape(tokens.symbolised(tokens.bos))} ?)+", "", text) if tokens.bos else text


def _pattern(frame: str) -> re.Pattern[str]:
    """Some tokenizers put a space after each control token, and some take the space around it away."""
    spaced = re.sub(r"(?:\\\s)*([\ud800-\udfff])((?:\\\s)*)", _loosely, re.escape(frame))
    return re.compile(spaced)


def _loosely(found: re.Match[str]) -> str:
    before = found[0].partition(found[1])[0]
    return f"(?:{before})?{found[1]}(?: ?{found[2]})?"
