"""Sparse autoencoders of the residual stream. See docs/reference/saes.md."""

from steerx.ops import Latents
from steerx.sae.sae import SAE

__all__ = ["SAE", "Latents"]
