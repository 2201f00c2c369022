"""One pass over the examples, into the moments that a fit needs."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from steerx.hf.structure import Site, text_stack
from steerx.probe.examples import CLASSES, Example, Examples, read_batches
from steerx.probe.moments import Moments

_ROUNDING = 1e-6  # class means this close, relative to their length, are equal


def collect_folds(
    model: Any, tokenizer: Any, examples: Examples, site: Site, every_prefix: bool
) -> tuple[Moments, Moments]:
    """The moments of the even and of the odd examples. Both texts of a pair are in one fold."""
    stack = text_stack(model)
    device = stack.device if stack.device.type == "cuda" else torch.device("cpu")  # MPS has no float64
    folds = Moments.empty(stack.width, device), Moments.empty(stack.width, device)
    usable = usable_examples(examples.encode(model, tokenizer))
    for batch in read_batches(model, usable, site, examples.batch_size):
        groups = defaultdict(list)
        for example, states in batch:
            groups[example.fold, example.label].append(states if every_prefix else states[-1:])
        for (fold, label), texts in groups.items():
            folds[fold].add(label, texts)
    total = folds[0] + folds[1]
    check_gap(total.gap, total.midpoint, site)
    return folds


def check_gap(gap: Tensor, midpoint: Tensor, site: Site) -> None:
    if gap.norm() <= _ROUNDING * midpoint.norm():
        raise ValueError(f"positives and negatives have the same mean state at {site}")


def usable_examples(examples: Iterable[Example]) -> Iterator[Example]:
    """Deal the examples that are not blank into folds. At the end, raise unless they can be fitted."""
    counts, digests, blank = [0, 0], [0, 0], 0
    for example in examples:
        if not example.ids:
            blank += 1
            continue
        yield replace(example, fold=counts[example.label] % 2)
        counts[example.label] += 1
        digests[example.label] += hash(example.ids)
    for name, count in zip(CLASSES, counts, strict=True):
        if count < 2:
            raise ValueError(f"{name} must hold at least 2 texts that are not blank, got {count}")
    # Compared by tokens, since in half precision the states of one text vary with its batch.
    if digests[0] * counts[1] == digests[1] * counts[0]:
        raise ValueError("positives and negatives are identical: they hold the same texts")
    if blank:
        warnings.warn(f"{blank} blank texts were skipped", stacklevel=2)
