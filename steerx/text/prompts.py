"""From prompts to token ids. All are checked before any is answered."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steerx._support.arguments import check_count, check_known_ids, check_tokenizer, is_text_list
from steerx._support.limits import MAX_NEW_TOKENS, MAX_TEXTS, check_length
from steerx.hf.structure import text_stack
from steerx.ops import checks
from steerx.text.chat import Message, encode_chat

Prompt = str | list[Message]


@dataclass(frozen=True)
class Encoded:
    prompt: Prompt
    ids: tuple[int, ...]


def listed_prompts(prompts: Iterable[Prompt]) -> list[Prompt]:
    if not (isinstance(prompts, str) or is_text_list(prompts)):
        raise TypeError(f"prompts must be a list of texts, got {type(prompts).__name__}")
    found: list[Prompt] = [prompts] if isinstance(prompts, str) else list(islice(prompts, MAX_TEXTS + 1))
    if len(found) > MAX_TEXTS:
        raise ValueError(f"prompts must hold at most {MAX_TEXTS:,} prompts; split them over several calls")
    if not found:
        raise ValueError("prompts must hold at least one prompt")
    return found


def encode_prompts(
    model: Any,
    tokenizer: Any,
    prompts: Iterable[Prompt],
    chat: bool | None,
    max_new_tokens: int,
    instruction: str | None = None,
) -> list[Encoded]:
    check_tokenizer(tokenizer)
    check_count("max_new_tokens", max_new_tokens, 1, MAX_NEW_TOKENS)
    if not isinstance(instruction, str | None):
        raise TypeError(f"an instruction must be a str, got {type(instruction).__name__}")
    _check_text("an instruction", instruction or "")
    chat = bool(tokenizer.chat_template) if chat is None else chat
    checks.flag("chat", chat)
    if chat and not tokenizer.chat_template:
        raise ValueError("chat=True needs a tokenizer with a chat template")
    stack, encoded = text_stack(model), []
    limit, vocabulary = stack.max_positions, stack.vocabulary
    for index, prompt in enumerate(listed_prompts(prompts)):
        messages = _messages(f"prompts[{index}]", prompt, chat)
        _check_text(f"prompts[{index}]", "".join(message["content"] for message in messages))
        ids = _encode(tokenizer, messages, chat, instruction)
        check_known_ids(ids, vocabulary)
        if limit and len(ids) + (0 if stack.extrapolates else max_new_tokens) > limit:
            raise ValueError(
                f"prompts[{index}] has {len(ids)} tokens; with {max_new_tokens} new ones, that is more than "
                f"the model's {limit} positions"
            )
        encoded.append(Encoded(prompt, tuple(ids)))
    return encoded


def padded(rows: Sequence[Sequence[int]], side: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids and their mask. A row is padded with its own first id, which a repetition penalty sees anyway."""
    ids = pad_sequence([torch.tensor(row) for row in rows], True, -1, side).to(device)
    first = torch.tensor([row[:1] for row in rows], device=device)
    return ids.where(ids >= 0, first), (ids >= 0).long()


def _check_text(name: str, text: str) -> None:
    check_length(name, text)
    try:
        text.encode()
    except UnicodeEncodeError as error:  # as from a terminal with another encoding
        raise ValueError(f"{name} is not valid Unicode: it holds {text[error.start]!r}") from None


def _messages(name: str, prompt: Prompt, chat: bool) -> list[Message]:
    if isinstance(prompt, str):
        if not prompt.strip():
            raise ValueError(f"{name} is blank")
        return [{"role": "user", "content": prompt}]
    if not (isinstance(prompt, list) and prompt and all(map(_is_message, prompt))):
        raise TypeError(f"{name} must be a str, or a list of messages with a role and a text as content")
    if not chat:
        raise ValueError(f"{name} is a conversation, which needs a chat template")
    return prompt


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _encode(tokenizer: Any, messages: list[Message], chat: bool, instruction: str | None) -> list[int]:
    *earlier, last = messages
    if instruction:  # not a system message, which base models and some chat models do not have
        last = {**last, "content": f"{instruction}\n\n{last['content']}"}
    if chat:
        return encode_chat(tokenizer, [*earlier, last], add_generation_prompt=True)
    ids = list(tokenizer.encode(last["content"], verbose=False))
    # A prompt that the caller templated has its own BOS, and a second one spoils the text.
    own_bos = tokenizer.bos_token and last["content"].startswith(tokenizer.bos_token)
    return ids[1:] if own_bos and tokenizer.encode("")[:1] == [tokenizer.bos_token_id] else ids
