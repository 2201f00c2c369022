"""A cap's thresholds, from how far ordinary text goes along a vector's directions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steerx._support.arguments import checked_number
from steerx.examples.encoding import Examples
from steerx.examples.reading import Reading
from steerx.hf.sites import Site
from steerx.vectors.formulas import unit_of


def thresholds(
    model: Any, tokenizer: Any, examples: Examples, directions: Mapping[int, Tensor], percentile: float
) -> dict[int, float]:
    """For each block, that percentile of ``h . unit`` over the tokens of the examples."""
    if not 0 <= (percentile := checked_number("percentile", percentile)) <= 100:
        raise ValueError(f"percentile must be from 0 to 100, got {percentile:g}")
    sites = [Site("block_output", block) for block in directions]
    units = torch.stack([unit_of(direction) for direction in directions.values()])[:, None]  # [sites, 1, H]
    texts = (example for example in examples.encode(model, tokenizer) if example.ids)
    batches = Reading(model, texts, sites, True, examples.batch_size).batches()
    along = [(batch.states * units.to(batch.states.device)).sum(dim=-1).cpu() for batch in batches]
    if not any(part.numel() for part in along):
        raise ValueError("texts must hold at least one text that is not blank")
    return dict(
        zip(directions, np.percentile(torch.cat(along, dim=1), percentile, axis=1).tolist(), strict=True)
    )
