"""Carrying a conversation from one chat template to another."""

from __future__ import annotations

import re
from itertools import count
from typing import Any

from jinja2 import TemplateError

Message = dict[str, str]

_SLOT = "\ue000steerx\ue000"  # private-use characters, which stand for a message's content


def split_template(tokenizer: Any, roles: list[str], add_generation_prompt: bool) -> list[str] | None:
    """What the template writes around and between messages in these roles, or None if it refuses them."""
    messages = [{"role": role, "content": _SLOT} for role in roles]
    try:
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=add_generation_prompt
        )
    except TemplateError:
        return None
    parts: list[str] = text.split(_SLOT)
    return parts if len(parts) == len(roles) + 1 else None


def parse_prompt(tokenizer: Any, ids: list[int]) -> list[Message]:
    """The messages that ``tokenizer``'s chat template turned into ``ids``. Other text is one user turn."""
    messages = [{"role": "user", "content": tokenizer.decode(ids, skip_special_tokens=True)}]
    if not tokenizer.chat_template:
        return messages
    text = _without_bos(tokenizer, tokenizer.decode(ids, clean_up_tokenization_spaces=False))
    # A pattern also matches longer conversations, so the last that matches is the right one.
    for turns in count():
        roles = ["user", *["assistant", "user"] * turns]
        found = _match(tokenizer, text, roles) or _match(tokenizer, text, ["system", *roles])
        if found is None:
            break
        messages = found
    return messages


def _match(tokenizer: Any, text: str, roles: list[str]) -> list[Message] | None:
    parts = split_template(tokenizer, roles, add_generation_prompt=True)
    if parts is None or not all(parts[1:-1]):
        return None
    first, *middle, last = [_without_bos(tokenizer, parts[0]), *parts[1:]]
    if not text.startswith(first) or not text.endswith(last):
        return None
    rest, contents = text.removeprefix(first).removesuffix(last), []
    for separator in middle:
        content, found, rest = rest.partition(separator)
        if not found:
            return None
        contents.append(content)
    return [
        {"role": role, "content": content} for role, content in zip(roles, [*contents, rest], strict=True)
    ]


def _without_bos(tokenizer: Any, text: str) -> str:
    return re.sub(rf"^(?:{re.escape(tokenizer.bos_token)} ?)+", "", text) if tokenizer.bos_token else text


def encode_chat(tokenizer: Any, messages: list[Message], add_generation_prompt: bool = False) -> list[int]:
    """Ids of a conversation. A special token's name inside a message stays text."""
    parts = split_template(tokenizer, [message["role"] for message in messages], add_generation_prompt)
    if parts is None and messages[0]["role"] == "system":  # the template has no such role
        system, user, *rest = messages
        merged = {**user, "content": f"{system['content']}\n\n{user['content']}"}
        return encode_chat(tokenizer, [merged, *rest], add_generation_prompt)
    contents = [message["content"] for message in messages]
    specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    options = {"add_special_tokens": False, "verbose": False}
    if parts is None or not any(special in content for content in contents for special in specials):
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=add_generation_prompt
        )
        return list(tokenizer.encode(text, **options))
    ids = list(tokenizer.encode(parts[0], **options))
    for content, part in zip(contents, parts[1:], strict=True):
        ids += tokenizer.encode(content, split_special_tokens=True, **options) + tokenizer.encode(
            part, **options
        )
    return ids
