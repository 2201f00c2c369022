"""What an SAE does to each token before it encodes it."""

import math

import torch
from torch import Tensor

NORMALIZATIONS = ("none", "constant_norm_rescale", "layer_norm")
_LAYER_NORM_EPSILON = 1e-5


def normalize_input(x: Tensor, normalize: str, center: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The normalised `x`, and the float32 scale and shift [..., 1] that undo it, where they are needed."""
    scale = shift = None
    if center or normalize == "layer_norm":
        shift = x.float().mean(-1, keepdim=True)
        x = x.float() - shift
    if normalize == "layer_norm":
        # As in SAELens, the epsilon is not part of the way back.
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True) / math.sqrt(x.shape[-1] - 1)
        x = x / (scale + _LAYER_NORM_EPSILON)
    elif normalize == "constant_norm_rescale":
        scale = torch.linalg.vector_norm(x.float(), dim=-1, keepdim=True) / math.sqrt(x.shape[-1])
        scale = scale.masked_fill(scale == 0, 1.0)
        x = x.float() / scale
    return x, scale, shift
