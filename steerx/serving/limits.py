"""The most that a server takes on. A request past any of these is refused before it costs a forward."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass

from steerx.serving.errors import RequestError


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 1 << 20
    prompt_tokens: int = 4096
    new_tokens: int = 2048  # also what a request gets if it names no number
    strength: float = 4.0  # as a multiple of a control's saved strength, of either sign
    stack: int = 4  # controls in one request
    batch: int = 32  # texts that are written at once
    queue: int = 128  # texts that wait for a place among those

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not 0 <= value < math.inf or (value == 0 and name != "queue"):
                raise ValueError(f"the limit on {name.replace('_', ' ')} must be above 0, got {value}")

    def allowance(self, prompt_tokens: int, wanted: int | None, positions: int | None) -> int:
        """How many tokens may follow a prompt, on a model that has so many ``positions``."""
        longest = min(self.prompt_tokens, positions - 1) if positions else self.prompt_tokens
        if prompt_tokens > longest:
            raise _too_long(f"the prompt has {prompt_tokens:,} tokens, and the most is {longest:,}", None)
        room = positions - prompt_tokens if positions else self.new_tokens
        if wanted is None:
            return min(room, self.new_tokens)
        if wanted > self.new_tokens:
            raise RequestError(f"max_tokens must be at most {self.new_tokens:,}", "max_tokens")
        if wanted > room:
            raise _too_long(
                f"the prompt's {prompt_tokens:,} tokens and {wanted:,} new ones "
                f"are more than the model's {positions:,} positions",
                "max_tokens",
            )
        return wanted


def _too_long(message: str, param: str | None) -> RequestError:
    return RequestError(message, param, code="context_length_exceeded")
