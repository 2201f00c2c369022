"""What a sweep returns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from html import escape
from typing import Any

from steerx._support.terminal import table
from steerx.text.prompts import Prompt

Interval = tuple[float, float]

_FAR_WORSE = 0.2  # as a share of the texts


@dataclass(frozen=True)
class Sample:
    prompt: Prompt
    text: str
    score: float | None
    relevance: float | None = (
        None  # nats by which the plain model finds it likelier here than after another prompt
    )
    is_refusal: bool = False


@dataclass(frozen=True)
class SweepRow:
    """The texts at one strength. Intervals are 95%, and None if there was only one text.

    - ``score`` is the scorer's mean, and ``perplexity`` is under the plain model, after the bare prompt.
    - ``kl`` is the mean KL a token from the plain model, before temperature, top-k and top-p.
    - ``repetition`` is the share of token trigrams that occurred earlier in the same text.
    - ``relevance`` is the share of texts that the plain model finds at least 5 nats likelier after their own
      prompt than after another. It needs two different prompts, and reads too low if they are much alike or
      the texts have only a few tokens.
    - ``refusal_rate`` is the share of texts that open by declining. Only English phrases are known.
    - ``tokens_per_second`` is over a batch, with reading the prompts and after a warm-up.
    """

    strength: float | None  # None for the prompted reference
    score: float | None  # None without a scorer
    score_interval: Interval | None
    perplexity: float  # under the plain model, after the prompt without any instruction
    perplexity_interval: Interval | None
    kl: float  # nats a token
    repetition: float  # the share of token trigrams that occurred earlier in the same text
    tokens_per_second: float
    samples: tuple[Sample, ...] = field(repr=False)  # every text, in the order of the prompts
    relevance: float | None = None  # the share of texts that belong to their prompt. None with one prompt
    refusal_rate: float = 0.0
    block: int | None = None  # if the sweep varies it


@dataclass(frozen=True)
class Sweep:
    """A row for each strength and block. It iterates and indexes as ``rows`` does, and prints as a table."""

    rows: tuple[SweepRow, ...]
    reference: SweepRow | None = None

    def __iter__(self) -> Iterator[SweepRow]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> SweepRow:
        return self.rows[index]

    def stopped_answering(self, row: SweepRow) -> bool:
        """Whether the row's relevance or refusal rate is far worse than the plain row's, if there is one."""
        plain = next((each for each in self.rows if each.strength == 0), row)
        lost = (plain.relevance or 0) - (row.relevance or 0)
        return max(lost, row.refusal_rate - plain.refusal_rate) > _FAR_WORSE

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        header, *rows = self._lines()
        return table(rows, header, numbers_from=0)

    def _repr_html_(self) -> str:
        header, *rows = self._lines()
        body = "".join(_html_row(row, "td") for row in rows)
        return f"<table><thead>{_html_row(header, 'th')}</thead><tbody>{body}</tbody></table>"

    def _lines(self) -> list[tuple[str, ...]]:
        """The header and each row's cells, without the columns that are empty."""
        rows = [
            {**_cells(row), "note": "stopped answering" * self.stopped_answering(row)}
            for row in (*self.rows, self.reference)
            if row is not None
        ]
        names = [name for name in rows[0] if any(row[name] for row in rows)]
        return [tuple(names), *(tuple(row[name] for name in names) for row in rows)]


def _cells(row: SweepRow) -> dict[str, str]:
    return {
        "block": "" if row.block is None else str(row.block),
        "strength": "prompted" if row.strength is None else f"{row.strength:.4g}",
        "score": "" if row.score is None else f"{row.score:.3f}",
        "95% interval": "{:.3f} to {:.3f}".format(*row.score_interval) if row.score_interval else "",
        "perplexity": f"{row.perplexity:.1f}",
        "relevance": "" if row.relevance is None else f"{row.relevance:.0%}",
        "refusals": f"{row.refusal_rate:.0%}",
        "KL": f"{row.kl:.3f}",
        "repetition": f"{row.repetition:.2f}",
        "tokens/s": f"{row.tokens_per_second:.1f}",
    }


def _html_row(cells: Iterable[str], tag: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"
