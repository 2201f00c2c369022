"""The weighted sum of the chosen latents' decoder rows."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from steerx.hf.identity import identify
from steerx.sae import SAE
from steerx.saelogits.candidates import Candidate, checked_candidates
from steerx.saelogits.checks import checked_latents, steered_block
from steerx.vectors import Component, Dropped, SteeringVector


def latent_weights(activations: Tensor, top_logits: Tensor) -> Tensor:
    """``w_j = max over i >= j of (c+_i * t_i) / t_j``: no latent pushes its token less than a later one."""
    return (activations * top_logits).flip(0).cummax(dim=0).values.flip(0) / top_logits


def compose(
    model: Any,
    sae: SAE,
    candidates: Iterable[Candidate],
    dropped: Iterable[Dropped] = (),
    *,
    allow_transfer: bool = False,
) -> SteeringVector:
    """The unit vector of ``candidates``, best first. It is the sum of each ``weight * W_dec[latent]``."""
    block = steered_block(model, sae, allow_transfer)
    kept = checked_candidates(candidates)
    if not kept:
        raise ValueError("candidates must hold at least one latent")
    for row in kept:
        if not (row.top_logit > 0 and row.activation > 0):
            raise ValueError(f"latent {row.latent} has no weight: it promotes no token or never fired")
    rows = sae.W_dec[checked_latents(sae, [row.latent for row in kept])].cpu().double()
    weights = latent_weights(
        *torch.tensor([(row.activation, row.top_logit) for row in kept], device="cpu").double().T
    )
    length = (weights @ rows).norm()
    if length <= 1e-6 * weights @ rows.norm(dim=1):
        raise ValueError("the candidates' decoder rows cancel out")
    weights = weights / length
    composition = [
        Component(row.latent, weight, row.score, row.purity, row.tokens)
        for row, weight in zip(kept, weights.tolist(), strict=True)
    ]
    return SteeringVector({block: (weights @ rows).float()}, identify(model), composition, tuple(dropped))
