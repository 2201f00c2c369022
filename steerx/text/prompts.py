"""From prompts to token ids. All are checked before any is answered."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steerx._support.arguments import check_count, check_known_ids, is_text_list
from steerx._support.limits import MAX_NEW_TOKENS, MAX_TEXTS
from steerx.hf.structure import text_stack
from steerx.ops import checks
from steerx.text.chat import (
    Chat,
    Message,
    TemplateOptions,
    check_optional_text,
    checked_conversation,
    with_system,
)
from steerx.text.tokens import Tokens, check_text, tokens_of

Prompt = str | list[Message]


@dataclass(frozen=True)
class Encoded:
    prompt: Prompt
    ids: tuple[int, ...]


def listed_prompts(prompts: Iterable[Prompt], name: str = "prompts") -> list[Prompt]:
    if not (isinstance(prompts, str) or is_text_list(prompts)):
        raise TypeError(f"{name} must be a list of texts, got {type(prompts).__name__}")
    found: list[Prompt] = [prompts] if isinstance(prompts, str) else list(islice(prompts, MAX_TEXTS + 1))
    if found and isinstance(found[0], dict):
        raise TypeError(
            f"{name}[0] must be a str, or a list of messages; put a single conversation in a list"
        )
    if len(found) > MAX_TEXTS:
        raise ValueError(f"{name} must hold at most {MAX_TEXTS:,} prompts; split them over several calls")
    if not found:
        raise ValueError(f"{name} must hold at least one {name[:-1]}")
    return found


def encode_prompts(
    model: Any,
    tokenizer: Any,
    prompts: Iterable[Prompt],
    chat: bool | None,
    max_new_tokens: int,
    instruction: str | None = None,
    *,
    system: str | None = None,
    template_options: TemplateOptions = None,
) -> list[Encoded]:
    """The ids that ``model`` is to go on from. `steerx.complete` describes the arguments."""
    tokens = tokens_of(tokenizer)
    check_count("max_new_tokens", max_new_tokens, 1, MAX_NEW_TOKENS)
    check_optional_text("an instruction", instruction)
    check_optional_text("system", system)
    template = _template(tokens, chat, template_options)
    stack, encoded = text_stack(model), []
    limit, vocabulary = stack.max_positions, stack.vocabulary
    for index, prompt in enumerate(listed_prompts(prompts)):
        messages = _messages(f"prompts[{index}]", prompt, template is not None)
        messages = with_system(_instructed(messages, instruction), system)
        if template is None:
            ids = tokens.encode_raw(["\n\n".join(message["content"] for message in messages)])[0]
        else:
            ids = template.encode(messages)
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


def _template(tokens: Tokens, chat: bool | None, options: TemplateOptions) -> Chat | None:
    chat = tokens.has_template if chat is None else chat
    checks.flag("chat", chat)
    if chat and not tokens.has_template:
        raise ValueError("chat=True needs a tokenizer with a chat template")
    if options and not chat:
        raise ValueError("template_options are for a chat template, and none is in use")
    return Chat(tokens, options) if chat else None


def _messages(name: str, prompt: Prompt, chat: bool) -> list[Message]:
    if isinstance(prompt, str):
        if not prompt.strip():
            raise ValueError(f"{name} is blank")
        check_text(name, prompt)
        return [{"role": "user", "content": prompt}]
    messages = checked_conversation(name, prompt)
    if not chat:
        raise ValueError(f"{name} is a conversation, which needs a chat template")
    return messages


def _instructed(messages: list[Message], instruction: str | None) -> list[Message]:
    """Before the last user message, and not as a system message, which some models do not have."""
    if not instruction:
        return messages
    at = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)
    asked = {**messages[at], "content": f"{instruction}\n\n{messages[at]['content']}"}
    return [*messages[:at], asked, *messages[at + 1 :]]
