"""What a sweep returns."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from steerx._support.terminal import table
from steerx.text.prompts import Prompt

Interval = tuple[float, float]


@dataclass(frozen=True)
class Sample:
    prompt: Prompt
    text: str
    score: float | None


@dataclass(frozen=True)
class SweepRow:
    """The texts at one strength. Intervals are 95%, and None if there was only one text."""

    strength: float | None  # None for the prompted reference
    score: float | None  # None without a scorer
    score_interval: Interval | None
    perplexity: float  # under the plain model, after the prompt without any instruction
    perplexity_interval: Interval | None
    kl: float  # nats a token
    repetition: float  # the share of token trigrams that occurred earlier in the same text
    tokens_per_second: float
    samples: tuple[Sample, ...] = field(repr=False)  # every text, in the order of the prompts


@dataclass(frozen=True)
class Sweep:
    """A row for each strength. It iterates and indexes as ``rows`` does, and prints as a table."""

    rows: tuple[SweepRow, ...]
    reference: SweepRow | None = None

    def __iter__(self) -> Iterator[SweepRow]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> SweepRow:
        return self.rows[index]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = [["strength", "score", "95% interval", "perplexity", "KL", "repetition", "tokens/s"]]
        lines += [_cells(row) for row in (*self.rows, self.reference) if row is not None]
        columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
        header, *rows = zip(*columns, strict=True)
        return table(rows, header, numbers_from=0)


def _cells(row: SweepRow) -> list[str]:
    return [
        "prompted" if row.strength is None else f"{row.strength:.4g}",
        "" if row.score is None else f"{row.score:.3f}",
        "{:.3f} to {:.3f}".format(*row.score_interval) if row.score_interval else "",
        f"{row.perplexity:.1f}",
        f"{row.kl:.3f}",
        f"{row.repetition:.2f}",
        f"{row.tokens_per_second:.1f}",
    ]
