"""From conversations to token ids, such that every message is there, and in its role."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from steerx.text.replies import Splitter
from steerx.text.tokens import REASONING_KEYS, SLOT, check_text, tokens_of

Message = dict[str, Any]
TemplateOptions = Mapping[str, Any] | None

_SYSTEM_ROLES = ("system", "developer")


class Chat:
    """A tokenizer's chat template with its options, such as ``{"enable_thinking": False}``.

    The name of a control token inside a message stays text. Where a template has no place for a system
    message, it joins the first one, or else the first user message. Any other message that the template
    would leave out is an error. Whether the reasoning of earlier answers is read is up to the template.
    """

    def __init__(self, tokenizer: Any, options: TemplateOptions = None) -> None:
        self.tokens = tokens_of(tokenizer)
        if not self.tokens.has_template:
            raise ValueError("a conversation or template_options needs a tokenizer with a chat template")
        if not isinstance(options, Mapping | None):
            raise TypeError(f"template_options must be a dict, got {type(options).__name__}")
        self._options = dict(options or {})
        for name in self._options.keys() & self.tokens.not_options:
            raise ValueError(f"template_options holds variables of the chat template; {name!r} is not one")
        self._refusals: dict[tuple[Any, ...], str | None] = {}
        # The templates of some multimodal models read content only as a list of parts.
        self._in_parts = False
        self._in_parts = self._refusal(["user"], True) is not None and self._reads_parts()

    def encode(self, messages: Sequence[Message], finished: bool = False) -> list[int]:
        return self.tokens.encode([self.render(messages, finished)])[0]

    def render(self, messages: Sequence[Message], finished: bool = False) -> str:
        """The text for `Tokens.encode` after which the model answers, or goes on with a started answer.

        With ``finished``, every turn is closed and none is opened, as a reward model reads them.
        """
        started = not finished and len(messages) > 1 and messages[-1]["role"] == "assistant"
        turns = self._arranged([self._guarded(message) for message in messages], not (finished or started))
        written = [*map(self._inline, turns)]
        return self._started(written[:-1], turns[-1]) if started else self._write(written, not finished)

    def opening(self, messages: Sequence[Message]) -> str:
        """What `render` writes before the last message's own words."""
        *earlier, last = messages
        if last["role"] == "assistant":
            last = self._reasoning_apart(last)
        return self.render([*earlier, {**last, "content": SLOT}]).partition(SLOT)[0]

    def frames(self, roles: Sequence[str], prompt: bool = True) -> list[str] | None:
        """What the template writes around and between messages in these roles, or None if it refuses."""
        if self._refusal(roles, prompt):
            return None
        frames = self._write([{"role": role, "content": SLOT} for role in roles], prompt).split(SLOT)
        return frames if len(frames) == len(roles) + 1 else None

    def _write(self, turns: Sequence[Message], prompt: bool) -> str:
        if self._in_parts:
            turns = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        try:
            return self.tokens.render(turns, add_generation_prompt=prompt, **self._options)
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses this conversation: {error}") from error

    def _reads_parts(self) -> bool:
        self._in_parts = True
        return self._refusal(["user"], True) is None

    def _refusal(self, roles: Sequence[str], prompt: bool) -> str | None:
        """Why the template cannot write messages in these roles, if it cannot."""
        key = (*roles, prompt, self._in_parts)
        if key not in self._refusals:
            try:
                self._refusals[key] = self._lost([{"role": role} for role in roles], prompt)
            except ValueError as error:
                self._refusals[key] = str(error)
        return self._refusals[key]

    def _lost(self, turns: Sequence[Message], prompt: bool) -> str | None:
        slots = [{**turn, "content": f"{SLOT}{at}{SLOT}"} for at, turn in enumerate(turns)]
        text = self._write(slots, prompt)
        for at, turn in enumerate(slots):
            role = turn["role"]
            if turn["content"] not in text and not turn.get("tool_calls"):
                return f"the chat template leaves out message {at}, whose role is {role!r}"
            if role not in ("user", "assistant") and text == self._as_answer(slots, at, prompt):
                return f"the chat template has no role {role!r}, and would make message {at} the assistant's"
        return None

    def _as_answer(self, turns: Sequence[Message], at: int, prompt: bool) -> str | None:
        try:
            return self._write([*turns[:at], {**turns[at], "role": "assistant"}, *turns[at + 1 :]], prompt)
        except ValueError:
            return None

    def _arranged(self, turns: list[Message], prompt: bool) -> list[Message]:
        def refusal(turns: Sequence[Message]) -> str | None:
            if any("tool_calls" in turn for turn in turns):  # the roles alone do not say what is written
                return self._lost(turns, prompt)
            return self._refusal([turn["role"] for turn in turns], prompt)

        system = "\n\n".join(turn["content"] for turn in turns if turn["role"] in _SYSTEM_ROLES)
        rest = [turn for turn in turns if turn["role"] not in _SYSTEM_ROLES]
        choices = [turns]
        if len(rest) < len(turns):
            choices.append([{"role": "system", "content": system}, *rest])
            if rest and rest[0]["role"] == "user":
                choices.append([{**rest[0], "content": f"{system}\n\n{rest[0]['content']}"}, *rest[1:]])
        for choice in choices:
            if refusal(choice) is None:
                return choice
        raise ValueError(refusal(turns))

    def _guarded(self, message: Message) -> Message:
        if message["role"] == "assistant":
            message = self._reasoning_apart(message)
        turn = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        turn["content"] = self.tokens.guarded(message["content"])
        if reasoning := _reasoning_of(message):
            turn.update(dict.fromkeys(REASONING_KEYS, self.tokens.guarded(reasoning)))
        return turn

    def _inline(self, turn: Message) -> Message:
        """A template that reads no reasoning from a message's keys may find it in the content."""
        markers, reasoning = self.tokens.markers, _reasoning_of(turn)
        if markers is None or markers.direct or self.tokens.writes_reasoning or not reasoning:
            return turn
        return {**turn, "content": f"{markers.opening}{reasoning}{markers.closing}{turn['content']}"}

    def _reasoning_apart(self, answer: Message) -> Message:
        """An answer may begin with its reasoning, between the model's own markers."""
        markers, content = self.tokens.markers, answer["content"].lstrip()
        if markers is None or not content.startswith(markers.opening) or _reasoning_of(answer):
            return answer
        reasoning, _, text = content.removeprefix(markers.opening).partition(markers.closing)
        return {**answer, "reasoning": reasoning.strip(), "content": text.lstrip()}

    def _started(self, earlier: list[Message], answer: Message) -> str:
        asked, reasoning, content = self._write(earlier, True), _reasoning_of(answer), answer["content"]
        opening = self._write([*earlier, {**answer, "content": SLOT}], False).partition(SLOT)[0]
        reader, markers = Splitter(self.tokens), self.tokens.markers
        reader.resume(self.tokens.symbolised(asked))
        if not reasoning:
            # A generation prompt may hold an empty reasoning that earlier answers lack.
            return (
                asked if markers and reader.part == "answer" and asked.startswith(opening) else opening
            ) + content
        if content and reasoning.strip() in opening:
            return opening + content
        if markers is None:
            raise ValueError("the chat template has no place for the last answer's reasoning")
        if reader.part == "answer":
            asked = asked[: max(asked.rfind(markers.opening), 0) or asked.rfind(markers.closing)]
        lead = "" if reader.part == "reasoning" else markers.opening
        return f"{asked}{lead}{reasoning}{markers.closing if content else ''}{content}"


def _reasoning_of(message: Message) -> str:
    return next((message[key] for key in REASONING_KEYS if message.get(key)), "")


def checked_conversation(name: str, conversation: object) -> list[Message]:
    """The messages, each with one text as its content. A list of text parts is joined."""
    wrong = TypeError(f"{name} must be a str, or a list of messages with a role and a text as content")
    if not isinstance(conversation, list) or not conversation:
        raise wrong
    messages = []
    for message in conversation:
        if not isinstance(message, Mapping):
            raise wrong
        content = message.get("content")
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
        elif content is None and (message.get("tool_calls") or _reasoning_of({**message})):
            content = ""
        if not all(
            isinstance(text, str) for text in (message.get("role"), content, _reasoning_of({**message}))
        ):
            raise wrong
        messages.append({**message, "content": content})
    check_text(name, "".join(f"{each['role']}{each['content']}{_reasoning_of(each)}" for each in messages))
    for message in messages:
        if not message["role"].isidentifier():  # many templates write a role as it is
            raise ValueError(
                f"{name} has the role {message['role']!r:.80}; a role is one word, such as 'user'"
            )
    return messages


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """``system`` comes first, and before any system message that the conversation has."""
    if not system:
        return messages
    first, *rest = messages
    if first["role"] in _SYSTEM_ROLES:
        return [{**first, "content": f"{system}\n\n{first['content']}"}, *rest]
    return [{"role": "system", "content": system}, *messages]


def check_optional_text(name: str, text: object) -> None:
    if not isinstance(text, str | None):
        raise TypeError(f"{name} must be a str, got {type(text).__name__}")
    check_text(name, text or "")
