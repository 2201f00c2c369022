"""How well a fit tells apart texts that it has not seen."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from steerx.examples.encoding import Examples
from steerx.examples.reading import Batch, Reading
from steerx.hf.structure import Site
from steerx.probe import Probe
from steerx.tables import Contrast
from steerx.vectors import SteeringVector

# In each class. They keep the trial fit a small part of a large job.
MOST_HELD, MOST_FITTED = 1000, 4000
_THRESHOLD_TEXTS = 250  # enough for a class's mean along one direction
_MAX_LENGTH = 1024  # as in the fits


def split(data: Contrast) -> tuple[Contrast, Contrast] | None:
    """Texts to fit on, and a fifth to test on, none of them in both. None if there are too few."""
    classes = data.whole(data.positives), data.whole(data.negatives)
    # Classes of one size get one order, so texts that were written as pairs stay together in any layout.
    orders = [random.Random(0).sample(range(len(texts)), len(texts)) for texts in classes]
    held = [order[: min(max(len(order) // 5, 1), MOST_HELD)] for order in orders]
    seen = {texts[place].casefold() for texts, places in zip(classes, held, strict=True) for place in places}
    rest = [
        [p for p in order if all(t[p].casefold() not in seen for t in (classes if data.paired else [texts]))]
        for texts, order in zip(classes, orders, strict=True)
    ]
    if min(map(len, rest)) < 2:
        return None
    return _subset(data, [places[:MOST_FITTED] for places in rest]), _subset(data, held)


def accuracy(
    model: Any,
    tokenizer: Any,
    trial: Probe | SteeringVector,
    fitted: Contrast,
    held: Contrast,
    **reading: Any,
) -> dict[str, Any]:
    """Each class counts for half, so that guessing the commoner one scores 0.5."""
    if isinstance(trial, Probe):
        found = trial.evaluate(
            model, tokenizer, held.positives, held.negatives, prompts=held.prompts, **reading
        )
        positive, negative = found.positive_scores, found.negative_scores
    else:
        sample = _subset(
            fitted, [range(len(t))[:_THRESHOLD_TEXTS] for t in (fitted.positives, fitted.negatives)]
        )
        midpoint = sum(side.mean() for side in _projections(model, tokenizer, trial, sample, reading)) / 2
        positive, negative = (
            side - midpoint for side in _projections(model, tokenizer, trial, held, reading)
        )
    right = int((positive >= 0).sum()), int((negative < 0).sum())
    return {
        "accuracy": (right[0] / len(positive) + right[1] / len(negative)) / 2,
        "positives": len(positive),
        "positives_right": right[0],
        "negatives": len(negative),
        "negatives_right": right[1],
        "fitted_on": len(fitted.positives) + len(fitted.negatives),
    }


def _subset(data: Contrast, places: list[Any]) -> Contrast:
    return replace(
        data,
        positives=[data.positives[place] for place in places[0]],
        negatives=[data.negatives[place] for place in places[1]],
        prompts=data.prompts and [data.prompts[place] for place in places[0]],
    )


def _projections(
    model: Any, tokenizer: Any, vector: SteeringVector, data: Contrast, reading: dict[str, Any]
) -> list[Tensor]:
    """For each class, its texts' mean states along the vector's directions."""
    examples = Examples(
        data.positives, data.negatives, data.prompts, max_examples=None, max_length=_MAX_LENGTH, **reading
    )
    sites = [Site("block_output", block) for block in vector.directions]
    directions = torch.stack([*vector.directions.values()])[:, None]  # [sites, 1, H]

    def summarise(batches: Iterator[Batch]) -> tuple[list[float], ...]:
        found: tuple[list[float], ...] = [], []
        for batch in batches:
            along, owners = (batch.states.cpu() * directions).sum(dim=(0, 2)), batch.owners.cpu()
            for example, mean in zip(batch.examples, owners.bincount(along) / owners.bincount(), strict=True):
                found[example.label].append(float(mean))
        return found

    states = Reading(model, examples.encode(model, tokenizer), sites, True, examples.batch_size)
    return [torch.tensor(side) for side in states.total(summarise, examples.group)]
