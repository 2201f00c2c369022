"""Checks of the arguments that several stages take."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from torch import nn

from steerx._support.arguments import check_count, check_tokenizer
from steerx.sae import SAE


def check_sae(sae: object) -> None:
    if not isinstance(sae, SAE):
        raise TypeError(f"sae must be a steerx.SAE, got {type(sae).__name__}; SAE.load reads one")


def steered_block(model: Any, sae: SAE, allow_transfer: bool) -> int:
    """The block whose output the SAE reads, if the SAE suits the model."""
    check_sae(sae)
    sae.check_model(model, allow_transfer)
    if sae.site.kind != "block_output" or sae.site.block is None:
        raise ValueError(f"sae reads {sae.site}, but only a block's output can be steered")
    return sae.site.block


def checked_latents(sae: SAE, latents: Iterable[int]) -> list[int]:
    ids = latents.tolist() if hasattr(latents, "tolist") else latents
    if not isinstance(ids, Iterable):
        raise TypeError(f"latents must be a list of ids, got {latents!r}")
    ids = list(ids)
    for latent in ids:
        check_count("latent", latent, 0)
        if latent >= sae.size:
            raise ValueError(f"latent {latent} does not exist: the SAE has {sae.size}")
    return [int(latent) for latent in ids]


def is_model_name(model: Any, tokenizer: Any) -> bool:
    """Whether a judge's ``model`` is a hub id or a folder. Otherwise it must be loaded, with a tokenizer."""
    if isinstance(model, str | os.PathLike):
        if tokenizer is not None:
            raise ValueError("tokenizer goes with a loaded model; a hub id or a folder has its own")
        return True
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a hub id, a folder or a loaded model, got {type(model).__name__}")
    check_tokenizer(tokenizer)
    return False
