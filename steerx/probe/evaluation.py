"""How well a probe tells two classes of texts apart."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from steerx.examples.encoding import CLASSES, Example, Examples
from steerx.examples.reading import Batch, Reading
from steerx.hf.structure import Site


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A text counts as positive when its score, its last margin or its highest, is at least 0."""

    accuracy: float
    f1: float  # of the positive class
    positive_scores: Tensor = field(repr=False)  # float32, in the order given
    negative_scores: Tensor = field(repr=False)


def evaluate(
    model: Any,
    tokenizer: Any,
    examples: Examples,
    site: Site,
    margins: Callable[[Tensor], Tensor],
    peaks: bool,
) -> Evaluation:
    def summarise(batches: Iterator[Batch]) -> tuple[list[tuple[int, float]], ...]:
        found: tuple[list[tuple[int, float]], ...] = [], []
        for batch in batches:
            values = margins(batch.states[0])
            highest = values.new_zeros(len(batch.examples)).scatter_reduce_(
                0, batch.owners, values, "amax", include_self=False
            )
            for example, score in zip(batch.examples, highest.tolist(), strict=True):
                found[example.label].append((example.index, score))
        return found

    reading = Reading(
        model,
        _no_blanks(examples.encode(model, tokenizer)),
        [site],
        peaks,
        examples.batch_size,
        keeps_sinks=not peaks,
    )
    scores = reading.total(summarise, examples.group)
    for name, found in zip(CLASSES, scores, strict=True):
        if not found:
            raise ValueError(f"{name} is empty")
    positive, negative = (
        torch.tensor([score for _, score in sorted(found)], dtype=torch.float32) for found in scores
    )
    hits = int((positive >= 0).sum())
    errors = len(positive) - hits + int((negative >= 0).sum())
    accuracy = 1 - errors / (len(positive) + len(negative))
    return Evaluation(accuracy, 2 * hits / (2 * hits + errors), positive, negative)


def _no_blanks(examples: Iterable[Example]) -> Iterator[Example]:
    for example in examples:
        if not example.ids:
            raise ValueError(f"{example} is blank, so it has no score")
        yield example
