"""How models mark their reasoning."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq


@dataclass(frozen=True)
class Markers:
    sign: str  # a tokenizer that has this in its template, or as a token, uses these markers
    opening: str
    closing: str  # all that stands between the reasoning and the answer
    direct: str = ""  # begins an answer that has no reasoning

    @property
    def all(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opening, self.closing, self.direct)))


_FINAL = "<|channel|>final<|message|>"

# Many templates never write reasoning, so `markers_in` cannot learn these from them.
KNOWN_MARKERS = (
    Markers("<|channel|>", "<|channel|>analysis<|message|>", f"<|end|><|start|>assistant{_FINAL}", _FINAL),
    Markers("<channel|>", "<|channel>thought", "<channel|>"),
    Markers("</seed:think>", "<seed:think>", "</seed:think>"),
    Markers("<|END_THINKING|>", "<|START_THINKING|>", "<|END_THINKING|>"),
    Markers("[/THINK]", "[THINK]", "[/THINK]"),
    Markers("</think>", "<think>", "</think>"),
)


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How far two texts, or lists of ids, begin alike."""
    return sum(takewhile(bool, map(eq, first, second)))


def markers_in(asked: str, plain: str, reasoned: str, reasoning: str, answer: str) -> Markers | None:
    """The markers of a template that wrote a generation prompt, an ``answer``, and one with ``reasoning``."""
    before, found, after = reasoned.partition(reasoning)
    if not found or answer not in after or answer not in plain:
        return None
    header = shared_length(asked, before)
    # Where the generation prompt opens the reasoning, the marker is its last word in brackets.
    opening = before[header:].strip() or before[max(before.rfind("<"), before.rfind("[")) :].strip()
    closing, direct = after.partition(answer)[0].strip(), plain.partition(answer)[0][header:].strip()
    return Markers(closing, opening, closing, "" if opening in direct else direct) if closing else None
