"""Sparse autoencoders of the residual stream."""

from steerx.ops import Latents
from steerx.sae.sae import SAE

__all__ = ["SAE", "Latents"]
