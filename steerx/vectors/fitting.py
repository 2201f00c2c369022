"""Difference in means, at any number of blocks in one pass over the examples."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from steerx.arguments import check_count
from steerx.hf.structure import Site, text_stack
from steerx.probe.examples import Examples, read_site_batches
from steerx.probe.fitting import check_gap, usable_examples

Layers = int | Iterable[int] | Literal["all"] | None


def resolve_layers(model: Any, layers: Any) -> list[int]:
    """The blocks that ``layers`` names, from zero and in order."""
    depth = len(text_stack(model).blocks)
    if layers is None:
        return [depth // 2]
    if isinstance(layers, str):
        if layers != "all":
            raise ValueError(f"layers must be a block, a list of blocks or 'all', got {layers!r}")
        return list(range(depth))
    layers = layers.tolist() if hasattr(layers, "tolist") else layers
    blocks = list(layers) if isinstance(layers, Iterable) else [layers]
    if not blocks:
        raise ValueError("layers must name at least one block")
    for block in blocks:
        check_count("layers", block, -depth)
        if block >= depth:
            raise ValueError(f"layers: block {block} does not exist; the model has blocks 0 to {depth - 1}")
    return sorted({int(block) % depth for block in blocks})


def difference_in_means(
    model: Any, tokenizer: Any, examples: Examples, blocks: Sequence[int], every_token: bool
) -> dict[int, Tensor]:
    """DiffMean: ``mean(positives) - mean(negatives)`` at unit length, for each block."""
    sites = [Site("block_output", block) for block in blocks]
    sums = torch.zeros(2, len(sites), text_stack(model).width, dtype=torch.float64, device="cpu")
    counts = [0, 0]
    usable = usable_examples(examples.encode(model, tokenizer))
    for batch in read_site_batches(model, usable, sites, examples.batch_size):
        for example, states in batch:
            states = states if every_token else states[:, -1:]  # [sites, N, H]
            sums[example.label] += states.float().sum(dim=1).cpu()
            counts[example.label] += states.shape[1]
    positive, negative = sums[0] / counts[0], sums[1] / counts[1]
    gaps = positive - negative
    for site, gap, midpoint in zip(sites, gaps, (positive + negative) / 2, strict=True):
        check_gap(gap, midpoint, site)
    return dict(zip(blocks, gaps / gaps.norm(dim=1, keepdim=True), strict=True))
