"""One pass over the examples, into the moments that a fit needs."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steerx._support.limits import MAX_PROBE_WIDTH, check_limit
from steerx.examples.encoding import CLASSES, Example, Examples
from steerx.examples.reading import Batch, Reading
from steerx.hf.structure import Site, text_stack
from steerx.probe.moments import Moments

_ROUNDING = 1e-6  # class means this close, relative to their length, are equal
_SLOTS = 1 << 20


def collect_folds(
    model: Any, tokenizer: Any, examples: Examples, site: Site, every_prefix: bool, distinct: bool = True
) -> tuple[Moments, Moments]:
    """The moments of the even and of the odd examples. Both texts of a pair are in one fold.

    With ``distinct``, a repeated text counts once: in both folds, it would pass for a held-out text.
    """
    folds = empty_folds(model)

    def summarise(batches: Iterator[Batch]) -> tuple[Moments, Moments]:
        for batch in batches:
            add_to_folds(folds, batch)
        return folds

    even, odd = fitting_pass(model, tokenizer, examples, [site], every_prefix, distinct).total(
        summarise, examples.group
    )
    total = even + odd
    check_gap(total.gap, total.midpoint, site)
    return even, odd


def empty_folds(model: Any) -> tuple[Moments, Moments]:
    stack = text_stack(model)
    check_limit("for a probe's covariance, the model's width", stack.width, MAX_PROBE_WIDTH)
    device = stack.device if stack.device.type == "cuda" else torch.device("cpu")  # MPS has no float64
    return Moments.empty(stack.width, device), Moments.empty(stack.width, device)


def add_to_folds(folds: Sequence[Moments], batch: Batch) -> None:
    """Take in the batch's states at its last site."""
    for fold, label in product(range(2), repeat=2):
        texts, states = batch.select(label, fold)
        if len(states[-1]):
            folds[fold].add(label, texts, states[-1])


def fitting_pass(
    model: Any,
    tokenizer: Any,
    examples: Examples,
    sites: Sequence[Site],
    every_token: bool,
    distinct: bool = False,
) -> Reading:
    usable = _usable(examples.encode(model, tokenizer), distinct)
    return Reading(model, usable, sites, every_token, examples.batch_size)


def check_gap(gap: Tensor, midpoint: Tensor, site: Site) -> None:
    if not gap.isfinite().all():
        raise ValueError(f"one class has no state at {site} that is not an attention sink")
    if gap.norm() <= _ROUNDING * midpoint.norm():
        raise ValueError(f"positives and negatives have the same mean state at {site}")


def _usable(examples: Iterable[Example], distinct: bool) -> Iterator[Example]:
    """Deal the examples that are not blank into folds. At the end, raise unless they can be fitted."""
    counts, digests, blank = [0, 0], [0, 0], 0
    # Each digest has one slot, so memory stays fixed; a repeat is missed only if another text took its slot.
    seen = np.zeros((2, _SLOTS if distinct else 0), dtype=np.uint64)
    repeated: dict[int, Example] = {}
    for example in examples:
        if not example.ids:
            blank += 1
            continue
        if distinct:
            slot = example.label, example.digest % _SLOTS
            if int(seen[slot]) == example.digest:
                repeated[example.label] = example
                continue
            seen[slot] = example.digest
        yield replace(example, fold=counts[example.label] % 2)
        counts[example.label] += 1
        digests[example.label] += hash(example.ids)
    for label, example in repeated.items():
        if counts[label] == 1:  # the class is one text over and over, and each fold needs one
            yield replace(example, fold=1)
            counts[label], digests[label] = 2, 2 * digests[label]
    for name, count in zip(CLASSES, counts, strict=True):
        if count < 2:
            raise ValueError(f"{name} must hold at least 2 texts that are not blank, got {count}")
    # Compared by tokens, since in half precision the states of one text vary with its batch.
    if digests[0] * counts[1] == digests[1] * counts[0]:
        raise ValueError("positives and negatives are identical: they hold the same texts")
    if blank:
        warnings.warn(f"{blank} blank texts were skipped", stacklevel=2)
