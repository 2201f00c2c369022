"""From a hidden state to its active latents. The registered op is everything after the matrix product."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from steerx.ops import checks, fields
from steerx.ops.guidance.select_candidates import select_candidates
from steerx.ops.library import define
from steerx.ops.rule import positive_int
from steerx.ops.sae.latents import Latents
from steerx.ops.sae.product import product, rows_per_chunk
from steerx.ops.trials import Launch, numbers

# Few SAEs have more latents active on a token. When one does, only the pass after the product is repeated.
_FIRST_CAPACITY = 256
_MAX_SPARE_CAPACITY = 2**20  # slots beyond the number of latents stay empty, at 12 bytes a token each

_Slots = tuple[Tensor, Tensor, Tensor]  # ids, values and counts


def sae_encode(
    x: Tensor,
    W_enc: Tensor,
    b_enc: Tensor | None = None,
    *,
    threshold: Tensor | None = None,
    k: int | None = None,
    gate: tuple[Tensor, Tensor] | None = None,
    capacity: int | None = None,
) -> Latents:
    """The active latents of `x` [..., d], for `W_enc` [d, F] and `pre = x @ W_enc + b_enc`.

        ReLU                        z = relu(pre)
        JumpReLU (threshold [F])    z = relu(pre) where pre > threshold
        TopK (k)                    z = relu(pre) for the k largest, ties to the lowest id
        gate=(b_gate, r_mag)        z = relu(x @ W_enc * exp(r_mag) + b_enc) where x @ W_enc + b_gate > 0

    TopK gives k slots, highest first. The others give ids in ascending order, in as many slots as the
    busiest token needs, which waits for the device. With `capacity` there is no wait and exactly that many
    slots, and `counts` shows which tokens lost latents. A NaN is never active.

    With fixed shapes, `torch.compile(fullgraph=True)` and CUDA graphs can hold the op. `capacity` may be at
    most F or 2^20, whichever is larger. Values are float32. The dense product exists for one chunk of tokens
    at a time: 24 MiB on a CPU and 256 MiB on a GPU, or 48 tokens if that is more.
    """
    _check_encoder(x, W_enc, b_enc, threshold, k, gate)
    size, tokens = W_enc.shape[1], x.shape[:-1]
    k = None if k is None else min(positive_int("k", k), size)
    capacity = k if capacity is None else positive_int("capacity", capacity)
    _check_capacity(capacity or 0, size)
    scales = None
    if gate is not None:
        scales, threshold = _gate_as_threshold(*gate, b_enc)

    chunks = []
    for rows in x.detach().reshape(math.prod(tokens), x.shape[-1]).split(rows_per_chunk(x, W_enc)):
        if k is not None:
            best = select_candidates(product(rows, W_enc, b_enc), top_k=k)
            chunks.append(_op(best.scores, None, None, None, best.ids, capacity))
        else:
            chunks.append(_above_threshold(product(rows, W_enc), scales, b_enc, threshold, capacity))
    ids, values, counts = _join(chunks)
    shape = (*tokens, ids.shape[1])
    return Latents(ids.reshape(shape), values.reshape(shape), counts.reshape(tokens), size)


def check_activation(threshold: Tensor | None, k: int | None, gate: tuple[Tensor, Tensor] | None) -> None:
    if (threshold is not None) + (k is not None) + (gate is not None) > 1:
        raise ValueError("give at most one of threshold, k and gate")
    is_pair = isinstance(gate, tuple | list) and len(gate) == 2 and all(part is not None for part in gate)
    if gate is not None and not is_pair:
        raise TypeError("gate must be a pair of tensors, (b_gate, r_mag)")


def _gate_as_threshold(b_gate: Tensor, r_mag: Tensor, b_mag: Tensor | None) -> tuple[Tensor, Tensor]:
    """Both paths rise with one product, so the gate opens where the magnitude passes a threshold."""
    scales = r_mag.float().exp()
    thresholds = -b_gate.float() * scales
    return scales, thresholds if b_mag is None else thresholds + b_mag.float()


def _above_threshold(
    products: Tensor,
    scales: Tensor | None,
    biases: Tensor | None,
    thresholds: Tensor | None,
    capacity: int | None,
) -> _Slots:
    operands = products, scales, biases, thresholds, None
    ids, values, counts = _op(*operands, capacity or _FIRST_CAPACITY)
    if capacity is not None:
        return ids, values, counts
    needed = int(counts.max()) if len(counts) else 0
    if needed > _FIRST_CAPACITY:
        return _op(*operands, needed)
    return ids[:, :needed].contiguous(), values[:, :needed].contiguous(), counts


def _join(chunks: list[_Slots]) -> _Slots:
    if len(chunks) == 1:
        return chunks[0]
    slots = max(ids.shape[1] for ids, _, _ in chunks)
    return (
        torch.cat([pad(ids, (0, slots - ids.shape[1]), value=-1) for ids, _, _ in chunks]),
        torch.cat([pad(values, (0, slots - values.shape[1])) for _, values, _ in chunks]),
        torch.cat([counts for _, _, counts in chunks]),
    )


def _check_encoder(
    x: Tensor,
    W_enc: Tensor,
    b_enc: Tensor | None,
    threshold: Tensor | None,
    k: int | None,
    gate: tuple[Tensor, Tensor] | None,
) -> None:
    width, size = checks.matrix("W_enc", W_enc, "width", "latents")
    if not W_enc.numel():
        raise ValueError(f"W_enc must not be empty, got shape {list(W_enc.shape)}")
    checks.dense("x", x)
    checks.operand("x", x, (*x.shape[:-1], width), (W_enc.dtype,), W_enc.device)
    check_activation(threshold, k, gate)
    if gate is not None:
        checks.vectors(size, x.device, b_gate=gate[0], r_mag=gate[1])
    checks.vectors(size, x.device, b_enc=b_enc, threshold=threshold)


def _check_capacity(capacity: int, latents: int) -> None:
    if capacity < 0 or (capacity > _MAX_SPARE_CAPACITY and capacity > latents):
        raise ValueError(
            f"capacity must be between 0 and {max(latents, _MAX_SPARE_CAPACITY)}, got {capacity}"
        )


def _check(
    products: Tensor,
    scales: Tensor | None,
    biases: Tensor | None,
    thresholds: Tensor | None,
    labels: Tensor | None,
    capacity: int,
) -> None:
    rows, width = checks.matrix("products", products, "rows", "latents")
    checks.vectors(width, products.device, scales=scales, biases=biases, thresholds=thresholds)
    if labels is not None:
        checks.operand("labels", labels, (rows, width), (torch.int64,), products.device)
    _check_capacity(capacity, width)


def _definition(
    products: Tensor,
    scales: Tensor | None,
    biases: Tensor | None,
    thresholds: Tensor | None,
    labels: Tensor | None,
    capacity: int,
) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = products.shape
    pre = products.float()
    pre = pre if scales is None else pre * scales.float()
    pre = pre if biases is None else pre + biases.float()
    active = pre > 0 if thresholds is None else (pre > 0) & (pre > thresholds.float())
    if labels is None:
        labels = torch.arange(width, device=pre.device).expand(rows, width)

    # Whatever is inactive or does not fit goes to a spare last slot.
    slots = torch.where(active, active.cumsum(1) - 1, capacity).clamp(max=capacity)
    ids = labels.new_full((rows, capacity + 1), -1).scatter(1, slots, labels)
    values = pre.new_zeros(rows, capacity + 1).scatter(1, slots, pre)
    return _first(ids, capacity), _first(values, capacity), active.sum(1, dtype=torch.int32)


def _first(slots: Tensor, count: int) -> Tensor:
    return slots[:, :count].clone(memory_format=torch.contiguous_format)


def _kernel(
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
        matrix = products.contiguous(), fields.DTYPE_CODES[products.dtype], rows, latents
        vectors = map(fields.floats, (scales, biases, thresholds))
        launch("sae_encode", (*matrix, *vectors, fields.ids(labels), capacity, ids, values, counts))
    return ids, values, counts


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    yield numbers(2, 301, dtype=dtype), None, numbers(301), torch.ones(301), None, 100


_op = define(
    "sae_encode(Tensor products, Tensor? scales, Tensor? biases, Tensor? thresholds, Tensor? labels, "
    "SymInt capacity) -> (Tensor, Tensor, Tensor)",
    _check,
    _definition,
    _kernel,
    _samples,
)
