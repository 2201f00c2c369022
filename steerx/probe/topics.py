"""The recipe "topic": a read-out whose highest value along a text says whether the text touches a topic.

A topic shows in a few tokens, anywhere in the text. Their spread is what Fisher's discriminant would
suppress, so the direction is the standardised difference of the texts' mean states.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from steerx._support.limits import check_limit
from steerx.examples.encoding import CLASSES, Example, Examples
from steerx.examples.reading import Reading
from steerx.hf.structure import Site, text_stack
from steerx.probe.fisher import MARGIN_SCALE, Discriminant
from steerx.probe.fitting import check_gap, fitting_pass

_BLOCKS = 6  # that are tried. Early ones suit a topic that has its own words, and later ones any other
_MAX_TEXTS = 10_000  # each text's mean state is held
_LEAST_TEXTS = 3  # in a class: one to leave out, and two for a spread


def topic_discriminant(
    model: Any, tokenizer: Any, examples: Examples, site: Site | None
) -> tuple[Site, Discriminant]:
    """The site and threshold that best separate the texts' peaks, each text being left out of its own fit."""
    if examples.group is not None:
        raise ValueError("recipe 'topic' reads few texts, in one process; leave out group")
    depth = len(text_stack(model).blocks)
    blocks = sorted({depth * step // (_BLOCKS + 1) for step in range(1, _BLOCKS + 1)})
    sites = [site] if site else [Site("block_output", block) for block in blocks]
    reading = fitting_pass(model, tokenizer, examples, sites, every_token=True, distinct=True)
    texts: list[Example] = []
    for example in reading.examples:
        texts.append(example)
        check_limit("for recipe 'topic', the number of texts", len(texts), _MAX_TEXTS)
    reading = replace(reading, examples=texts)

    means = {example: states.mean(dim=1) for example, states in _states(reading)}  # each [sites, H]
    classes = [[mean for example, mean in means.items() if example.label == label] for label in range(2)]
    for name, members in zip(CLASSES, classes, strict=True):
        if len(members) < _LEAST_TEXTS:
            raise ValueError(f"recipe 'topic' needs {_LEAST_TEXTS} different {name}, got {len(members)}")
    centres = [torch.stack(members).mean(dim=0) for members in classes]
    variances = torch.stack([*means.values()]).var(dim=0)
    variances = variances.clamp_min(variances.mean(dim=1, keepdim=True) * 1e-3)
    for each, positive, negative in zip(sites, *centres, strict=True):
        check_gap(positive - negative, positive, each)

    peaks: tuple[list[Tensor], list[Tensor]] = [], []
    for example, states in _states(reading):
        own, others = example.label, [*centres]
        others[own] = centres[own] + (centres[own] - means[example]) / (len(classes[own]) - 1)
        weight, bias = _direction(others[0], others[1], variances)
        peaks[own].append((states * weight[:, None]).sum(dim=2).amax(dim=1) + bias)
    (high_spread, high), (low_spread, low) = (torch.std_mean(torch.stack(found), dim=0) for found in peaks)
    spread = (high_spread + low_spread).clamp_min(1e-6)
    best = int(((high - low) / spread).argmax())
    threshold = (
        low + (high - low) * low_spread / spread
    )  # as many deviations from one class as from the other
    weight, bias = _direction(centres[0], centres[1], variances)
    # As for two normal classes of one variance. Peaks that do not differ give odds near even.
    scale = ((high - low) / (spread / 2) ** 2).clamp_min(1e-3)
    return sites[best], Discriminant(weight[best], float((bias - threshold)[best]), float(scale[best]))


def _states(reading: Reading) -> Iterator[tuple[Example, Tensor]]:
    """Each example with its states ``[sites, T, H]``. One that has only attention sinks is left out."""
    for batch in reading.batches():
        for at, example in enumerate(batch.examples):
            states = batch.states[:, batch.owners == at]
            if states.shape[1]:
                yield example, states.float().cpu()


def _direction(positive: Tensor, negative: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    deviations = variances.sqrt()
    weight = (
        MARGIN_SCALE * torch.nn.functional.normalize((positive - negative) / deviations, dim=1) / deviations
    )
    return weight, -(weight * (positive + negative)).sum(dim=1) / 2
