"""Fitting a head to a teacher's shifts. No gradient passes through the model."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding

from steerx._support.progress import progress_bar
from steerx.distilling.collecting import Lessons
from steerx.heads.head import Head, Rule

# Chosen on SASA and GPT-2. The table needs some hundreds of steps to reach a teacher's values.
_BATCH, _EPOCHS, _FEWEST_STEPS, _WARM_UP = 256, 8, 500, 20
_RATE, _WEIGHT_RATE, _DECAY = 1e-2, 3e-2, 2.0


def train(
    lessons: Lessons, unembedding: Tensor, rule: Rule, rank: int, seed: int, progress: bool | None = None
) -> Head:
    """The head whose values differ, within each state, as the teacher's shifts do, by least squares."""
    device = unembedding.device
    tokens, slots = lessons.ids.to(device).unique(return_inverse=True)  # only these rows are ever read
    embeddings, _, embedding_scale = _standardised(unembedding[tokens])
    states, state_mean, state_scale = _standardised(lessons.states.to(device))
    # Halfway between the model's distribution and an even one, since steering lifts unlikely tokens.
    weights = (lessons.priors.to(device) / 2).softmax(dim=1)
    shifts = _centred(lessons.shifts.to(device), weights)
    unit = (weights * shifts**2).sum(dim=1).mean().sqrt().clamp(min=1e-12)

    generator, width = torch.Generator().manual_seed(seed), states.shape[1]
    table, weight, up = (states.new_zeros(shape) for shape in (len(tokens), width, (rank, width)))
    down = (0.3 * torch.randn(rank, width, generator=generator, device="cpu") / math.sqrt(width)).to(states)
    groups: list[dict[str, Any]] = [
        {"params": [table.requires_grad_()]},
        {"params": [weight.requires_grad_()], "lr": _WEIGHT_RATE},
        {"params": [down.requires_grad_(), up.requires_grad_()], "weight_decay": _DECAY},
    ]
    optimizer = torch.optim.AdamW(groups, _RATE, weight_decay=0.0)
    steps = max(_FEWEST_STEPS, _EPOCHS * len(lessons) // _BATCH)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda at: min((at + 1) / _WARM_UP, 1 - at / steps)
    )
    epochs = math.ceil(steps * _BATCH / len(lessons))
    order = torch.cat(
        [torch.randperm(len(lessons), generator=generator, device="cpu") for _ in range(epochs)]
    )
    with progress_bar("Training", steps, progress) as bar:
        bar.unit = "step"
        for rows in order.to(device).split(_BATCH)[:steps]:
            queries = (weight + states[rows] @ down.T @ up / math.sqrt(rank)) / math.sqrt(width)
            values = table[slots[rows]] + (embedding(slots[rows], embeddings) * queries[:, None]).sum(dim=2)
            errors = _centred(values, weights[rows]) - shifts[rows] / unit
            optimizer.zero_grad()
            (weights[rows] * errors**2).sum(dim=1).mean().backward()
            optimizer.step()
            schedule.step()
            bar.update()

    # Fold the scales in, so that the head reads raw states and embeddings. The embeddings' mean adds the
    # same to every candidate, and is left out.
    with torch.no_grad():
        down, per_query = down / state_scale, unit / embedding_scale / math.sqrt(width)
        whole_table = table.new_zeros(len(unembedding)).index_copy_(0, tokens, table * unit)
        factors = down, -down @ state_mean, up * per_query / math.sqrt(rank)
        return Head(whole_table, weight * per_query, *factors, rule).to("cpu")


def _standardised(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A float32 copy with each column's mean and scale taken out, and those."""
    rows = rows.to(torch.float32, copy=True)
    scale, mean = torch.std_mean(rows, dim=0, correction=0)
    scale = scale.clamp(min=0.01 * scale.mean().item() or 1.0)  # a constant column must not be magnified
    return rows.sub_(mean).div_(scale), mean, scale


def _centred(values: Tensor, weights: Tensor) -> Tensor:
    return values - (weights * values).sum(dim=1, keepdim=True)
