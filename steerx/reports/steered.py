"""A text with what steering did to each of its tokens."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from steerx._support.terminal import table
from steerx.reports.rendering import macros


@dataclass(frozen=True)
class SteeredToken:
    """A trace has no probabilities for a token that was not a candidate, but it does give their ratio.

    ``before`` and ``after`` are its probability over the whole vocabulary, without and with steering, and
    ``ratio`` is after / before. ``values`` holds what each processor's value gave it before normalisation, or
    None if it was no candidate. FUDGE, ARGS and RAD ban all but their candidates, which itself raises
    ``after``.
    """

    id: int
    text: str  # what it completes: empty for the first bytes of a character
    before: float | None
    values: tuple[float | None, ...]  # one for each processor; None where the token was not its candidate
    after: float | None
    ratio: float  # after / before


@dataclass(frozen=True)
class Span:
    """Tokens that are read together, since only the last completes a character."""

    tokens: tuple[SteeredToken, ...]

    @property
    def text(self) -> str:
        return self.tokens[-1].text

    @property
    def ratio(self) -> float:
        ratios = [token.ratio for token in self.tokens]
        return math.prod(ratios) if all(ratios) else 0.0

    def rows(self) -> Iterator[list[str]]:
        for place, token in enumerate(self.tokens, 1):
            name = repr(self.text) + (f" {place}/{len(self.tokens)}" if len(self.tokens) > 1 else "")
            values = ("-" if value is None else f"{value:+.3f}" for value in token.values)
            yield [name, _probability(token.before), *values, _probability(token.after)]


@dataclass(frozen=True, repr=False)
class SteeredText:
    """It prints as a table, and shows in colour in a notebook and in `steerx.report`."""

    prompt: str
    tokens: tuple[SteeredToken, ...]

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @property
    def header(self) -> list[str]:
        count = len(self.tokens[0].values) if self.tokens else 0
        values = ["value"] if count == 1 else [f"value {n}" for n in range(1, count + 1)]
        return ["token", "before", *values, "after"]

    def spans(self) -> Iterator[Span]:
        start = 0
        for end, token in enumerate(self.tokens, 1):
            if token.text or end == len(self.tokens):
                yield Span(self.tokens[start:end])
                start = end

    def __repr__(self) -> str:
        return table((row for span in self.spans() for row in span.rows()), self.header, numbers_from=1)

    def _repr_html_(self) -> str:
        return str(macros().notebook(self))


def _probability(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1e}" if 0 < value < 0.001 else f"{value:.4f}"
