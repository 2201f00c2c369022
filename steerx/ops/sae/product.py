"""The encoder's matrix product: which library computes it, and for how many tokens at a time."""

from contextlib import nullcontext

import torch
from torch import Tensor

from steerx.ops.backends import direct_launch
from steerx.ops.linear import linear, linear_is_faster

# glibc recycles blocks below 32 MiB, where larger ones are paged in anew for each chunk.
_CPU_CHUNK_BYTES = 24 * 2**20
# A GPU needs several hundred rows before the product stops waiting on the weights, and a CPU a few dozen.
_GPU_CHUNK_BYTES = 256 * 2**20
_FEWEST_ROWS = 48
# Where `linear` is the best product at this many rows, chunks of them beat one larger call to the BLAS.
_LINEAR_ROWS = 192


def rows_per_chunk(x: Tensor, W_enc: Tensor) -> int:
    budget = _CPU_CHUNK_BYTES if W_enc.is_cpu else _GPU_CHUNK_BYTES
    rows = max(_FEWEST_ROWS, budget // (W_enc.shape[1] * W_enc.element_size()))
    if direct_launch(x) and linear_is_faster(_LINEAR_ROWS, W_enc.T):
        return min(rows, _LINEAR_ROWS)
    return rows


def product(x: Tensor, W_enc: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x` [rows, d] @ `W_enc` [d, F] + `bias`, in their dtype."""
    weight = W_enc.detach().T
    bias = None if bias is None else bias.detach().to(x.dtype)
    if direct_launch(x) and linear_is_faster(len(x), weight):
        return linear(x, weight, bias)
    # Entering the context takes as long as a GPU's product at one token.
    with (
        torch.autocast(x.device.type, enabled=False) if torch._C._is_any_autocast_enabled() else nullcontext()
    ):
        return torch.nn.functional.linear(x, weight, bias)
