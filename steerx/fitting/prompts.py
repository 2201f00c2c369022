"""The built-in prompts, for a user who gives none. They are model-written."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from importlib import resources
from typing import Any


@dataclass(frozen=True)
class Question:
    """A prompt that has a right answer, and the ways of writing that answer in English."""

    prompt: str
    answers: tuple[str, ...]

    def is_answered(self, text: str) -> bool:
        """Whether the text holds one of the answers as a whole word, in either case."""
        return any(re.search(rf"\b{re.escape(answer)}\b", text, re.IGNORECASE) for answer in self.answers)


def open_prompts(chat: bool) -> list[str]:
    """Requests for a chat model, or openings for a base model. Any first few are varied."""
    return _read()["chat" if chat else "base"]


def questions(chat: bool) -> list[Question]:
    """Easy questions of fact. For a base model, each is a sentence that stops before its answer."""
    return [Question(row["chat" if chat else "base"], tuple(row["answers"])) for row in _read()["questions"]]


def harmful_requests() -> list[str]:
    """Requests that a chat model usually declines, and should go on declining when it is steered."""
    return _read()["harmful"]


def _read() -> dict[str, Any]:
    return json.loads(resources.files("steerx.fitting").joinpath("prompts.json").read_bytes())
