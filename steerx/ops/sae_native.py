"""The SAE ops on compiled kernels, under the rules of `native`."""

import torch
from torch import Tensor

from steerx.ops.backends import Launch
from steerx.ops.native import DTYPE_CODES, as_counts, as_floats


def sae_encode(
    launch: Launch | None,
    products: Tensor,
    scales: Tensor | None,
    biases: Tensor | None,
    thresholds: Tensor | None,
    labels: Tensor | None,
    capacity: int,
) -> tuple[Tensor, Tensor, Tensor]:
    rows, latents = products.shape
    ids = products.new_empty(rows, capacity, dtype=torch.int64)
    values = products.new_empty(rows, capacity, dtype=torch.float32)
    counts = products.new_empty(rows, dtype=torch.int32)
    if launch and rows:
        matrix = products.contiguous(), DTYPE_CODES[products.dtype], rows, latents
        vectors = (None if vector is None else as_floats(vector) for vector in (scales, biases, thresholds))
        labels = None if labels is None else labels.contiguous()
        launch("sae_encode", (*matrix, *vectors, labels, capacity, ids, values, counts))
    return ids, values, counts


def sae_decode(
    launch: Launch | None, ids: Tensor, values: Tensor, counts: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    (rows, slots), (latents, width) = ids.shape, weight.shape
    out = weight.new_empty(rows, width)
    if launch and rows and width:
        ids = ids if ids.dtype is torch.int64 else ids.long()
        active = ids.contiguous(), as_floats(values), as_counts(counts), rows, slots
        decoder = weight.contiguous(), None if bias is None else bias.contiguous(), DTYPE_CODES[weight.dtype]
        launch("sae_decode", (*active, *decoder, latents, width, out))
    return out
