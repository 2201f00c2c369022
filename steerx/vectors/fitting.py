"""Difference in means, at any number of blocks in one pass over the examples."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from steerx._support.arguments import check_count
from steerx.examples.encoding import Examples
from steerx.examples.reading import Batch
from steerx.hf.structure import Site, text_stack
from steerx.probe.fitting import check_gap, fitting_pass

Layers = int | Iterable[int] | Literal["all"] | None

# A chat model stops answering at a shift that a base model takes well; see docs/results/fits.md.
_CHAT_SHARE, _BASE_SHARE = 0.3, 0.7


def resolve_layers(model: Any, layers: Any, name: str = "layers") -> list[int]:
    """The blocks that ``layers`` names, from zero and in order."""
    depth = len(text_stack(model).blocks)
    if layers is None:
        return [depth // 2]
    if isinstance(layers, str):
        if layers != "all":
            raise ValueError(f"{name} must be a block, a list of blocks or 'all', got {layers!r}")
        return list(range(depth))
    layers = layers.tolist() if hasattr(layers, "tolist") else layers
    blocks = list(layers) if isinstance(layers, Iterable) else [layers]
    if not blocks:
        raise ValueError(f"{name} must name at least one block")
    for block in blocks:
        check_count(name, block, -depth)
        if block >= depth:
            raise ValueError(f"{name}: block {block} does not exist; the model has blocks 0 to {depth - 1}")
    return sorted({int(block) % depth for block in blocks})


def difference_in_means(
    model: Any, tokenizer: Any, examples: Examples, blocks: Sequence[int], every_token: bool
) -> tuple[dict[int, Tensor], float]:
    """DiffMean: ``mean(positives) - mean(negatives)`` at unit length for each block, and a strength."""
    sites = [Site("block_output", block) for block in blocks]

    def summarise(batches: Iterator[Batch]) -> tuple[Tensor, Tensor]:
        sums = torch.zeros(2, len(sites), text_stack(model).width, dtype=torch.float64, device="cpu")
        counts = sums.new_zeros(2)
        for batch in batches:
            for label in range(2):
                _, states = batch.select(label)
                sums[label] += states.sum(dim=1, dtype=torch.float32).cpu()
                counts[label] += states.shape[1]
        return sums, counts

    reading = fitting_pass(model, tokenizer, examples, sites, every_token)
    (sums, counts), spreads = reading.total_and_spread(summarise, examples.group)
    positive, negative = sums[0] / counts[0], sums[1] / counts[1]
    gaps = positive - negative
    for site, gap, midpoint in zip(sites, gaps, (positive + negative) / 2, strict=True):
        check_gap(gap, midpoint, site)
    return dict(zip(blocks, gaps / gaps.norm(dim=1, keepdim=True), strict=True)), usual_strength(
        tokenizer, spreads
    )


def usual_strength(tokenizer: Any, spreads: Tensor) -> float:
    """A strength that steers, for unit directions at blocks whose states have these ``spreads [blocks]``.

    A shift counts by its length against its block's spread, and the shifts of several blocks add up.
    """
    share = _CHAT_SHARE if tokenizer.chat_template else _BASE_SHARE
    return float(f"{share / spreads.reciprocal().sum():.3g}") or 1.0
