"""The encoder's matrix product: which library computes it, and for how many tokens at a time."""

import torch
from torch import Tensor

from steerx.ops.linear import linear, linear_is_faster

# glibc recycles blocks below 32 MiB, where larger ones are paged in anew for each chunk.
_CPU_CHUNK_BYTES = 24 * 2**20
# A GPU needs several hundred rows before the product stops waiting on the weights.
_GPU_CHUNK_BYTES = 256 * 2**20


def rows_per_chunk(W_enc: Tensor) -> int:
    budget = _CPU_CHUNK_BYTES if W_enc.is_cpu else _GPU_CHUNK_BYTES
    return max(1, budget // (W_enc.shape[1] * W_enc.element_size()))


def product(x: Tensor, W_enc: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x` [rows, d] @ `W_enc` [d, F] + `bias`, in their dtype."""
    weight = W_enc.detach().T
    bias = None if bias is None else bias.detach().to(x.dtype)
    if not torch.compiler.is_compiling() and linear_is_faster(len(x), weight):
        return linear(x, weight, bias)
    return torch.nn.functional.linear(x, weight, bias)
