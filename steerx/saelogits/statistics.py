"""Stage 2: how often and how strongly each latent fires in each class."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from steerx.examples.encoding import CLASSES
from steerx.examples.reading import Reading
from steerx.ops import checks
from steerx.sae import SAE
from steerx.saelogits.checks import check_sae
from steerx.saelogits.extraction import by_class

# Tokens x latents encoded at a time. It bounds the memory even for an SAE whose every latent fires.
_CHUNK_SLOTS = 2**24


@dataclass(frozen=True, eq=False)
class Firing:
    """One class's totals for every latent, on the CPU."""

    tokens: int
    counts: Tensor = field(repr=False)  # int64 [F]: the tokens on which the latent is active
    sums: Tensor = field(repr=False)  # float64 [F]

    @property
    def frequency(self) -> Tensor:
        """f: the share of tokens on which a latent fires."""
        return self.counts.double() / self.tokens

    @property
    def mean(self) -> Tensor:
        """mu: the mean activation, zeros included."""
        return self.sums / self.tokens

    @property
    def active_mean(self) -> Tensor:
        """c: the mean activation when active, and 0 for a latent that never is."""
        return self.sums / self.counts.clamp_min(1)


@dataclass(frozen=True, eq=False)
class Statistics:
    positive: Firing
    negative: Firing
    spread: float | None = None  # the states' root mean square distance from their mean


def latent_statistics(sae: SAE, batches: Iterable[tuple[Tensor, Tensor]]) -> Statistics:
    """Encode pairs of positive and negative states ``[..., H]``, in memory that does not grow with them."""
    check_sae(sae)
    return _statistics(sae, *_totals(sae, batches))


def read_statistics(sae: SAE, reading: Reading, group: Any) -> Statistics:
    """`latent_statistics` of a pass over examples that the ranks of ``group`` share."""
    totals, spreads = reading.total_and_spread(lambda batches: _totals(sae, map(by_class, batches)), group)
    return replace(_statistics(sae, *totals), spread=float(spreads[0]))


def _totals(sae: SAE, batches: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of `Firing`, with a row for each class."""
    tokens = torch.zeros(2, dtype=torch.int64, device="cpu")
    counts = torch.zeros(2, sae.size, dtype=torch.int64, device="cpu")
    sums = torch.zeros(2, sae.size, dtype=torch.float64, device="cpu")
    for batch in batches:
        if not isinstance(batch, tuple | list) or len(batch) != len(CLASSES):
            raise TypeError("batches must hold pairs of positive states and negative states")
        for label, states in enumerate(batch):
            for rows in _chunks(sae, states):
                ids, values = _active(sae, rows)
                tokens[label] += len(rows)
                counts[label].index_add_(0, ids, torch.ones_like(ids))
                sums[label].index_add_(0, ids, values)
    return tokens, counts, sums


def _statistics(sae: SAE, tokens: Tensor, counts: Tensor, sums: Tensor) -> Statistics:
    for name, count in zip(CLASSES, tokens, strict=True):
        if not count:
            raise ValueError(f"batches hold no states of the {name}")
    if not sums.isfinite().all():
        raise ValueError(f"sae gave infinite activations in {sae.W_enc.dtype}; use sae.to(torch.float32)")
    positive, negative = map(Firing, tokens.tolist(), counts, sums)
    return Statistics(positive, negative)


def check_statistics(statistics: object, sae: SAE | None = None) -> None:
    if not isinstance(statistics, Statistics):
        raise TypeError(f"statistics must come from latent_statistics, got {type(statistics).__name__}")
    size = len(statistics.positive.counts)
    if sae is not None and size != sae.size:
        raise ValueError(f"statistics are of {size} latents, but the SAE has {sae.size}")


def _chunks(sae: SAE, states: Tensor) -> tuple[Tensor, ...]:
    checks.dense("states", states)
    checks.operand("states", states, (*states.shape[:-1], sae.width), checks.FLOAT_DTYPES, states.device)
    if not states.isfinite().all():
        raise ValueError("states hold NaN or infinite values")
    rows = states.reshape(-1, sae.width)
    return rows.split(max(1, _CHUNK_SLOTS // sae.size)) if len(rows) else ()


def _active(sae: SAE, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Every firing's latent and value. They are summed on the CPU, in a fixed order and in float64."""
    latents = sae.encode(rows)
    used = latents.ids >= 0
    return latents.ids[used].cpu(), latents.values[used].cpu().double()
