"""Registers torch.ops.steerx.sae_encode, which is everything after the matrix product, and sae_decode."""

import torch
from torch import Tensor

from steerx.ops import checks, sae_native, sae_reference
from steerx.ops.checks import FLOAT_DTYPES, INDEX_DTYPES, KERNEL_DTYPES, MAX_VOCAB
from steerx.ops.library import define

_MAX_SPARE_CAPACITY = 2**20  # slots beyond the number of latents stay empty, at 12 bytes a token each


def check_encode(
    products: Tensor,
    scales: Tensor | None,
    biases: Tensor | None,
    thresholds: Tensor | None,
    labels: Tensor | None,
    capacity: int,
) -> None:
    check_matrix("products", products, "[rows, latents]")
    rows, width = products.shape
    check_vectors(width, products.device, scales=scales, biases=biases, thresholds=thresholds)
    if labels is not None:
        checks.operand("labels", labels, (rows, width), (torch.int64,), products.device)
    check_capacity(capacity, width)


def check_capacity(capacity: int, latents: int) -> None:
    if capacity < 0 or (capacity > _MAX_SPARE_CAPACITY and capacity > latents):
        raise ValueError(
            f"capacity must be between 0 and {max(latents, _MAX_SPARE_CAPACITY)}, got {capacity}"
        )


def check_decode(ids: Tensor, values: Tensor, counts: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_matrix("W_dec", weight, "[latents, width]")
    if ids.dim() != 2:
        raise ValueError(f"ids must have shape [rows, slots], got {list(ids.shape)}")
    check_slots(ids, values, counts, weight.device)
    if bias is not None:
        checks.operand("b_dec", bias, (weight.shape[1],), (weight.dtype,), weight.device)


def check_activation(threshold: Tensor | None, k: int | None, gate: tuple[Tensor, Tensor] | None) -> None:
    if (threshold is not None) + (k is not None) + (gate is not None) > 1:
        raise ValueError("give at most one of threshold, k and gate")
    is_pair = isinstance(gate, tuple | list) and len(gate) == 2 and all(part is not None for part in gate)
    if gate is not None and not is_pair:
        raise TypeError("gate must be a pair of tensors, (b_gate, r_mag)")


def check_matrix(name: str, matrix: Tensor, shape: str) -> None:
    checks.dense(name, matrix)
    if matrix.dim() != 2 or matrix.shape[0] > MAX_VOCAB or matrix.shape[1] > MAX_VOCAB:
        raise ValueError(f"{name} must have shape {shape}, each below 2**31, got {list(matrix.shape)}")
    checks.dtype(name, matrix, KERNEL_DTYPES)


def check_vectors(size: int, device: torch.device, **vectors: Tensor | None) -> None:
    for name, vector in vectors.items():
        if vector is not None:
            checks.dense(name, vector)
            checks.operand(name, vector, (size,), FLOAT_DTYPES, device)


def check_slots(ids: Tensor, values: Tensor, counts: Tensor, device: torch.device) -> None:
    checks.operand("latents.ids", ids, ids.shape, INDEX_DTYPES, device)
    checks.operand("latents.values", values, ids.shape, FLOAT_DTYPES, device)
    checks.operand("latents.counts", counts, ids.shape[:-1], INDEX_DTYPES, device)


sae_encode = define(
    "sae_encode(Tensor products, Tensor? scales, Tensor? biases, Tensor? thresholds, Tensor? labels, "
    "SymInt capacity) -> (Tensor, Tensor, Tensor)",
    check_encode,
    sae_reference.sae_encode,
    sae_native.sae_encode,
)
sae_decode = define(
    "sae_decode(Tensor ids, Tensor values, Tensor counts, Tensor weight, Tensor? bias) -> Tensor",
    check_decode,
    sae_reference.sae_decode,
    sae_native.sae_decode,
)
