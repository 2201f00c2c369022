"""Steering with one latent of an SAE."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor

from steerx.sae import SAE
from steerx.saelogits.checks import checked_latents, steered_block
from steerx.vectors import Edit, apply_edits
from steerx.vectors.formulas import add
from steerx.vectors.hooks import Strength


def add_latent(
    model: Any, sae: SAE, latent: int, strength: Strength, *, allow_transfer: bool = False, **options: Any
) -> AbstractContextManager[None]:
    """Inside the block, add ``strength`` times the latent's decoder row at the SAE's layer.

    ``strength`` and the options ``positions``, ``prompt_length`` and ``this_thread`` are those of
    `SteeringVector.apply`.
    """
    block = steered_block(model, sae, allow_transfer)
    return apply_edits(model, [Edit(block, add, (_row(sae, latent),), additive=True)], strength, **options)


def clamp_latent(
    model: Any, sae: SAE, latent: int, strength: Strength, *, allow_transfer: bool = False, **options: Any
) -> AbstractContextManager[None]:
    """Inside the block, set the latent's activation to ``strength``; 0 switches it off.

    The state moves by ``(strength - activation) * W_dec[latent]``, so what the SAE fails to reconstruct
    stays. Each forward runs the encoder. The options are those of `add_latent`.

    A CUDA graph does not capture it.
    """
    block = steered_block(model, sae, allow_transfer)
    # Not replayable: encoding may wait for the device, and the SAE may live on another.
    edit = Edit(block, partial(_clamp, sae, latent), (_row(sae, latent),), replayable=False)
    return apply_edits(model, [edit], strength, **options)


def _row(sae: SAE, latent: int) -> Tensor:
    return sae.W_dec[checked_latents(sae, [latent])].float()[0]


def _clamp(sae: SAE, latent: int, states: Tensor, target: Tensor, row: Tensor) -> Tensor:
    latents = sae.encode(states)
    activation = latents.values.where(latents.ids == latent, 0.0).sum(dim=-1, keepdim=True)
    if not activation.isfinite().all():
        raise ValueError(f"the SAE overflowed in {sae.W_dec.dtype}; use sae.to(torch.float32)")
    gap = target - activation.to(states.device)
    return add(states, gap if latents.scale is None else gap * latents.scale.to(states.device), row)
