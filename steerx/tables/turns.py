"""A cell as a text or a conversation, and the columns that say what a text answers."""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steerx.tables.documents import is_conversation
from steerx.tables.rows import Row, Table
from steerx.tables.text import cell_text, listing, name_key

Conversation = list[dict[str, str]]
Prompt = str | Conversation

QUESTIONS = ("prompt", "question", "instruction", "query")
_ADDITIONS = ("input", "context")  # they follow the question in the user's turn, as in Alpaca and Dolly
_SYSTEMS = ("system", "system_prompt")
PROMPT_COLUMNS = (*QUESTIONS, *_ADDITIONS, *_SYSTEMS)

_ROLES = {"human": "user", "gpt": "assistant"}  # as ShareGPT names them
_WRITTEN_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:.*\]""", re.DOTALL)


@dataclass(frozen=True)
class PromptColumns:
    user: tuple[str, ...] = ()  # the first must be filled
    system: tuple[str, ...] = ()

    def __iter__(self) -> Any:
        return iter(self.user + self.system)

    def read(self, row: Row, where: str) -> Prompt:
        """A row's prompt, which is "" if it has none."""
        prompt, *more = (text_or_conversation(row.get(name), where) for name in self.user)
        added = {
            name: text for name, part in zip(self.user[1:], more, strict=True) if (text := flat(part).strip())
        }
        if isinstance(prompt, str):
            if not prompt.strip():
                return ""
            prompt = "\n\n".join([prompt, *added.values()])
        elif unplaced := [name for name, text in added.items() if text not in flat(prompt)]:
            raise ValueError(
                f"{where}: {self.user[0]!r} is a conversation, so it is not clear where {unplaced[0]!r} "
                "belongs. Put it into a message, or remove that column"
            )
        system = "\n\n".join(
            text for name in self.system if (text := cell_text(row.get(name), where).strip())
        )
        if system and as_conversation(prompt, "user")[0]["role"] != "system":
            return [{"role": "system", "content": system}, *as_conversation(prompt, "user")]
        return prompt


def prompt_columns(path: Path, table: Table, question: str | None, taken: Collection[str]) -> PromptColumns:
    """The columns that make a row's prompt: ``question`` or the one with a usual name, and its companions."""
    present = [name for name in PROMPT_COLUMNS if name not in (*taken, question) and table.filled(name)]
    questions = [question] if question else [name for name in present if name in QUESTIONS]
    if any(row.get(name) != row.get(questions[0]) for name in questions[1:] for _, row in table.rows):
        raise ValueError(
            f"{path}: {listing(map(repr, questions))} may each hold the prompts. Choose with --prompt-column"
        )
    user = (*questions[:1], *(name for name in present if name in _ADDITIONS))
    return PromptColumns(user, tuple(name for name in present if user and name in _SYSTEMS))


def warn_of_unread(path: Path, names: Collection[str]) -> None:
    if names:
        warnings.warn(
            f"{path}: nothing is read from {listing(map(repr, names))}. If the texts answer one of these "
            "columns, name it with --prompt-column",
            stacklevel=3,
        )


def text_or_conversation(value: Any, where: str) -> Prompt:
    """What is missing is ""."""
    if isinstance(value, str) and _WRITTEN_MESSAGES.fullmatch(value):
        value = _parsed(value, where)
    if not (isinstance(value, list) and all(isinstance(message, dict) for message in value)):
        return cell_text(value, where)
    return [_message(message, where) for message in value] or ""


def as_conversation(text: Prompt, role: str) -> Conversation:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def answered(prompt: Prompt, answer: Prompt) -> Conversation:
    """Some preference sets repeat the prompt in each answer's messages, and others leave it out."""
    opening, turns = as_conversation(prompt, "user"), as_conversation(answer, "assistant")
    if turns[0]["role"] == "assistant":
        return opening + turns
    return [message for message in opening if message["role"] == "system" != turns[0]["role"]] + turns


def flat(text: Prompt) -> str:
    return text if isinstance(text, str) else "\n".join(message["content"] for message in text)


def _parsed(cell: str, where: str) -> Any:
    """Messages in a CSV's cell are JSON, or Python's spelling where pandas wrote them."""
    try:
        return json.loads(cell) if cell.lstrip("[{ \n").startswith('"') else ast.literal_eval(cell)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(f"{where}: this cell begins as a list of messages, but is none") from error


def _message(message: dict[str, Any], where: str) -> dict[str, str]:
    if "role" not in message and is_conversation([message]):
        message = {"role": message["from"], "content": message["value"]}
    role = name_key(message["role"]) if isinstance(message.get("role"), str) else ""
    content = message.get("content")
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        content = "".join(part["text"] for part in content)
    if not (role and isinstance(content, str)):
        raise ValueError(f'{where}: each message needs a "role" and a "content" that are texts')
    # Parquet gives every message the fields of all the others, as nulls.
    given = {key: value for key, value in message.items() if value is not None}
    return {**given, "role": _ROLES.get(role, role), "content": cell_text(content, where)}
