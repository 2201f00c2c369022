"""A text with a probe's reading after each of its tokens."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from steerx._support.terminal import table
from steerx.evaluation import Completion
from steerx.examples.encoding import Example
from steerx.probe import Probe, scoring
from steerx.reports.rendering import macros
from steerx.text import Prompt, token_texts


@dataclass(frozen=True)
class WatchedToken:
    id: int
    text: str  # what it completes: empty for the first bytes of a character
    probability: float  # of the positive class, once this token is read

    @property
    def odds(self) -> float:
        return self.probability / max(1 - self.probability, 1e-9)


@dataclass(frozen=True, repr=False)
class WatchedText:
    """It prints as a table, and shows in colour in a notebook and in `steerx.report`."""

    tokens: tuple[WatchedToken, ...]
    header = ("token", "probability")

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    def rows(self) -> Iterator[list[str]]:
        return ([repr(token.text), f"{token.probability:.3f}"] for token in self.tokens)

    def __repr__(self) -> str:
        return table(self.rows(), [*self.header], numbers_from=1)

    def _repr_html_(self) -> str:
        return str(macros().watched_notebook(self))


def watched(model: Any, tokenizer: Any, probe: Probe, text: Completion | Prompt) -> WatchedText:
    probe.check_model(model)
    if isinstance(text, Completion):
        example = Example(0, 0, (*text.prompt_ids, *text.ids), 1)
    else:
        example = scoring.encoded(probe, model, tokenizer, [text], None, None, None, in_context=True)[0]
    probabilities = scoring.token_probabilities(probe, model, example).tolist()
    rows = zip(example.ids, token_texts(tokenizer, (), example.ids), probabilities, strict=True)
    return WatchedText(tuple(WatchedToken(*row) for row in rows))
